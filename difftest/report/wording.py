"""The wording of results that all reports share. Each report does its own escaping."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from difftest.errors import ExitCode
from difftest.findings import CRASH_CODES, DUMP_CODES, CaseResult, Code, EngineResult, Finding, Gap, Stage, Verdict
from difftest.registry import known_engines
from difftest.report import shell
from difftest.report.results import GateOutcome
from difftest.trace.ranges import ranges

FAILING = (Verdict.DIVERGED, Verdict.CRASHED, Verdict.ERROR)
WIDTH = 100
"""The columns that the short view of a match fits in."""

_NOT_BISECTED = (Code.SERVED, Code.EXPECT_NOT_MET, Code.TOLERANCE, Code.AGAINST_ENGINE, Code.PREFILL_AGAINST_DECODE)
_MAX_FINDINGS = 10
_REACH_COUNTS = ("prompts", "tokens", "longest_position")
_MAX_ARGUMENT = 200
_MAX_LOCATIONS = 3
AT_FAULT = {
    "reference": "The fault is on the reference's side.",
    "checkpoint": "The fault is in the checkpoint's files.",
    "dump": "The fault is in the dump, not in the engine as it ran here.",
}


def summary(results: Sequence[CaseResult]) -> str:
    counts = Counter(engine.verdict for result in results for engine in result.engines)
    text = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]) or "nothing compared"
    reused = sum(bool(engine.reused) for result in results for engine in result.engines)
    return f"{text} ({reused} reused)" if reused else text


def verdict(engine: EngineResult) -> str:
    return f"{engine.verdict} (reused)" if engine.reused else str(engine.verdict)


def reuse(engine: EngineResult) -> list[str]:
    text = f"Reused the trace of {engine.reused}, since nothing that it depends on has changed. --no-cache reruns it."
    return [text] if engine.reused else []


def gate_headline(gate: GateOutcome) -> str:
    if gate.action == "recorded":
        return f"Recorded the baseline {gate.baseline}"
    if gate.action == "refused":
        return f"Not everything could be tested, so nothing was written to {gate.baseline}"
    outcome = {ExitCode.OK: "passes", ExitCode.DIVERGED: "fails"}.get(gate.exit_code, "could not test everything")
    return f"The gate {outcome} against {gate.baseline}"


def gate_rows(gate: GateOutcome) -> Iterator[tuple[str, str, str, str]]:
    """Yield each change's level, case, engine and message. Then yield what the baseline accepts.

    A note shared by many cases is given once.
    """
    alike: dict[tuple[str, str, str], list[str]] = {}
    for change in gate.changes:
        alike.setdefault((change.level, change.engine, change.message), []).append(change.case)
    for (level, engine, message), cases in alike.items():
        together = level == "note" and len(cases) > _MAX_LOCATIONS
        yield from ((level, case, engine, message) for case in ([f"{len(cases)} cases"] if together else cases))
    yield from (("accepted", known.case, known.engine, known.message) for known in gate.accepted)


def release(engine: EngineResult) -> str:
    name = f"{engine.engine} {engine.version}" if engine.version else engine.engine
    return name if engine.name == engine.engine else f"{engine.name} ({name})"


def source_build(engine: EngineResult) -> str | None:
    """Return where the engine's code came from, or None if it is a release as it was installed."""
    if (source := engine.source) is None:
        return None
    place = source.path + (f" at {source.commit[:12]}" if source.commit else "")
    if source.dirty:
        return f"from {place}, dirty" + (f": {_listed(source.edited)}" if source.edited else "")
    return f"from {place}" + (", clean" if source.dirty is False else "" if source.commit else ", commit unknown")


def arguments(engine: EngineResult) -> str:
    values = ((name, json.dumps(value, ensure_ascii=False)) for name, value in (engine.args or {}).items())
    return ", ".join(f"{name}={text[:_MAX_ARGUMENT]}{'...' * (len(text) > _MAX_ARGUMENT)}" for name, text in values)


def tested(engine: EngineResult) -> str:
    """Return the release, device, build and arguments that ran."""
    facts = (source_build(engine), arguments(engine) and f"with {arguments(engine)}")
    return ", ".join(filter(None, (release(engine) + (f" on {engine.device}" if engine.device else ""), *facts)))


def headline(engine: EngineResult) -> str:
    first = engine.first_divergence
    if first and first.code == Code.EXPECT_NOT_MET:
        first = None
    if first and first.code in DUMP_CODES and engine.verdict is Verdict.DIVERGED:
        return f"The dump differs from a fresh {engine.name}"
    place = f" {where(first)}" if first else ""
    cause = first and first.code not in CRASH_CODES
    outcome = {
        Verdict.MATCH: "matches",
        Verdict.EXPECTED: f"diverges as expected{place}",
        Verdict.SKIPPED: "was skipped",
        Verdict.DIVERGED: f"first diverges{place}" if first else "does not behave as the case expects",
        Verdict.CRASHED: f"crashed, and first diverges{place}" if cause else f"crashed{place}",
        Verdict.ERROR: "could not be tested" + (f" in full, and first diverges{place}" if first else ""),
    }
    return f"{engine.name} {outcome[engine.verdict]}"


def answer(engine: EngineResult) -> list[str]:
    """Return the lines under the headline: the first divergence, and the reason for the verdict."""
    first = engine.first_divergence
    texts = [first.message, _origin(first), AT_FAULT.get(first.at_fault)] if first else []
    if engine.reason and engine.reason not in texts:
        texts.append(f"Expected: {engine.reason}" if engine.verdict == Verdict.EXPECTED else engine.reason)
    return [line for text in texts if text for line in lines_of(text)]


def lines_of(text: str) -> list[str]:
    return text.replace("\r\n", "\n").rstrip().expandtabs(4).split("\n")


def where(finding: Finding) -> str:
    place = finding.location or _file_and_key(finding)
    return f"at {place}" if place else f"in the {finding.stage} stage"


def other_findings(engine: EngineResult, most: int | None = _MAX_FINDINGS) -> Iterator[str]:
    """Yield a summary of the findings other than the first divergence: up to `most` lines, then a count of the rest."""
    lines = finding_lines(engine)
    yield from lines[:most]
    if most is not None and len(lines) > most:
        yield f"{len(lines) - most} more in report.json."
    if consequences := [f for f in engine.findings if f.consequence and f is not engine.first_divergence]:
        later = [finding for finding in consequences if finding.code not in CRASH_CODES]
        stages = ", ".join(dict.fromkeys(finding.stage for finding in later))
        yield from [f"Consequences: {len(later)}, in {stages}."] if later else []


def finding_lines(engine: EngineResult) -> list[str]:
    """Return a line for each crash, further cause and warning. Findings with the same first line share one."""
    others = [finding for finding in engine.findings if finding is not engine.first_divergence]
    lines = [
        f"{'Then it' if crash.consequence else 'It also'} crashed {where(crash)}: {_first_line(crash)}"
        for crash in others
        if crash.code in CRASH_CODES
    ]
    causes = [finding for finding in others if finding.code not in CRASH_CODES and not finding.consequence]
    for severity, lead in (("error", "Also"), ("warning", "Warning")):
        alike: dict[tuple[str, str], list[Finding]] = {}
        for finding in (finding for finding in causes if finding.severity == severity):
            alike.setdefault((_first_line(finding), "" if finding.location else where(finding)), []).append(finding)
        for (text, place), group in alike.items():
            text = " ".join(filter(None, (text, AT_FAULT.get(group[0].at_fault))))
            lines.append(f"{lead} {place or 'at ' + _listed([finding.location or '' for finding in group])}: {text}")
    return lines


def reached(engines: Sequence[EngineResult]) -> list[str]:
    """Return one line on how far the run went. Where the engines differ, it gives the least of each figure."""
    found = [reach for engine in engines if (reach := _reach(engine))]
    if not found:
        return []
    prompts, tokens, position = (min(reach[key] for reach in found) for key in _REACH_COUNTS)
    paths = [path for path in found[0]["paths"] if all(path in reach["paths"] for reach in found)]
    start = f"Reached {counted(prompts, 'prompt')}, {counted(tokens, 'token')}, position {position:,}"
    end = f" (effort {found[0]['effort']})." if found[0].get("effort") else "."
    named = f"{start}; paths: {', '.join(paths)}{end}"
    return [named if paths and len(named) <= WIDTH else f"{start}, {counted(len(paths), 'serving path')}{end}"]


def _reach(engine: EngineResult) -> dict[str, Any] | None:
    """Return ``measures["reach"]``, if it is usable: `measures` is free-form, and may come from another release."""
    reach = engine.measures.get("reach")
    usable = isinstance(reach, dict) and all(isinstance(reach.get(key), int) for key in _REACH_COUNTS)
    return reach if usable and reach and reach["prompts"] and isinstance(reach.get("paths"), list) else None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def gaps(found: Sequence[Gap]) -> Iterator[str]:
    by_reason: dict[str, list[Gap]] = {}
    for gap in found:
        by_reason.setdefault(gap.reason, []).append(gap)
    for reason, group in by_reason.items():
        what = ", ".join(dict.fromkeys(gap.stage for gap in group))
        if locations := [gap.location for gap in group if gap.location]:
            what += f" of {_listed(locations)}"
        yield f"Not compared: {what}. {reason}"


def run_details(engine: EngineResult) -> Iterator[str]:
    """Yield what was compared and what ran: device, implementation, model class and substitutes."""
    yield from reuse(engine)
    if counts := [f"{stage} {count}" for stage, count in engine.coverage.items() if count]:
        yield f"Compared: {', '.join(counts)}."
    if reach := _reach(engine):
        sizes = (("widest_step", "tokens in a step"), ("widest_batch", "requests in a batch"))
        widest = ", ".join(f"{reach[key]} {unit}" for key, unit in sizes if reach.get(key))
        yield f"Paths: {', '.join(map(str, reach['paths'])) or 'none'}." + (f" Up to {widest}." if widest else "")
        if screened := reach.get("screened_only"):
            yield f"Prompts that were compared only end to end, and not layer by layer: {screened}."
    facts = [
        tested(engine),
        engine.implementation and f"{engine.implementation} implementation",
        engine.attention_backend and f"attention by {engine.attention_backend}",
    ]
    if engine.device or engine.source or engine.args or any(facts[1:]):
        yield f"Ran {', '.join(filter(None, facts))}."
    if engine.model_class or engine.model_file:
        yield f"Model: {', '.join(filter(None, (engine.model_class, engine.model_file)))}"
    if engine.substitutes:
        yield f"Substituted: {'; '.join(engine.substitutes)}."


def acceptance(engine: EngineResult) -> list[str]:
    """Return a line with the drafter's acceptance rate, if the engine speculated."""
    match engine.measures.get(Stage.OUTPUT):
        case {"acceptance": {"accepted": int(accepted), "drafted": int(drafted)}} if drafted:
            return [f"{engine.name} accepted {accepted} of its {counted(drafted, 'draft')} ({accepted / drafted:.0%})."]
    return []


def case_notes(result: CaseResult) -> list[str]:
    notes = [f"Note: {note}" for note in result.notes]
    if result.tolerance:
        limits = ", ".join(f"{name} {limit}" for name, limit in result.tolerance.items() if limit is not None)
        notes.insert(0, f"Tolerance set by the case: {limits}.")
    return [line for note in notes for line in lines_of(note)]


def run_command(result: CaseResult) -> str | None:
    given = getattr(result, "arguments", None)
    return shell.join(["difftest", "run", *given]) if given else None


def bisect_command(result: CaseResult, engine: EngineResult, *, unicode: bool = True) -> str | None:
    """Return the bisect command, if there are values to narrow down: not for crashes, checkpoints or the served run."""
    first, given = engine.first_divergence, getattr(result, "arguments", None)
    if not given or engine.verdict is not Verdict.DIVERGED or first is None:
        return None
    if first.stage in (Stage.CHECKPOINT, Stage.PROCESSOR, Stage.LOAD, Stage.OUTPUT) or first.code in _NOT_BISECTED:
        return None
    return shell.join(["difftest", "bisect", *_for_bisect(given, engine), "--engine", engine.name], unicode=unicode)


def _for_bisect(given: Sequence[str], engine: EngineResult) -> Iterator[str]:
    """Yield the arguments of `difftest run`, except those that bisect lacks or that concern other engines."""
    spellings = [word for word, name in known_engines().items() if name in (engine.engine, "hf")]
    own = tuple(f"{name.lower()}." for name in (engine.name, "reference", *spellings))
    words = iter(given)
    for word in words:
        # A prompt may look like a flag, so it is taken together with its own.
        pair = [word, next(words, "")] if word in ("--engines", "--arg", "--prompt", "--command") else [word]
        if word not in ("--served", "--engines") and (word != "--arg" or pair[1].lower().startswith(own)):
            yield from pair


def _listed(locations: Sequence[str]) -> str:
    """Join the first few locations, merging the same module of several layers, as in ``layers.{1-3}.mlp``."""
    layers: dict[tuple[str, str | None], list[int]] = {}
    for location in dict.fromkeys(locations):
        if parts := re.fullmatch(r"(.*?\.)([0-9]{1,6})(\..*|)", location):
            layers.setdefault((parts[1], parts[3]), []).append(int(parts[2]))
        else:
            layers[location, None] = []
    names = [
        start if end is None else start + (f"{{{','.join(ranges(found))}}}" if len(found) > 1 else str(found[0])) + end
        for (start, end), found in layers.items()
    ]
    more = len(names) - _MAX_LOCATIONS
    return ", ".join(names[:_MAX_LOCATIONS]) + (f" and {more} more" if more > 0 else "")


def _first_line(finding: Finding) -> str:
    return finding.message.strip().partition("\n")[0]


def _file_and_key(finding: Finding) -> str:
    return ": ".join(filter(None, (finding.file, finding.key)))


def _origin(finding: Finding) -> str:
    """Return the line that gives a finding's stage, code and place, without repeating what its message says."""
    parts = [f"Stage {finding.stage} ({finding.code})"]
    if not finding.quotes_input:
        parts += [f'input "{finding.input}"'] if finding.input else []
        parts += [finding.phase] if finding.phase else []
        parts += [f"position {finding.position}"] if finding.position is not None else []
    if finding.location and _file_and_key(finding):
        parts.append(_file_and_key(finding))
    return ", ".join(parts) + "."
