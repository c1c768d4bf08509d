"""The first stage: get a verdict on a type's default config, and find the base that its variations start from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from difftest.findings import CRASH_CODES, Code, Finding, Stage, Verdict
from difftest.hunt import triage
from difftest.hunt.comparison import LIMITS, Base, Gap
from difftest.hunt.pair import UNCHANGED, UNPLACED, Pair, fewest_requests, requests_for, without_paths
from difftest.hunt.trials import Judged, Reply, Requests
from difftest.registry import spec
from difftest.trace.capture import Crash
from difftest.trace.hunt import Sample, Variation
from difftest.trace.settings import Setting

DTYPES = ("float32", "float16", "bfloat16")
"""The most precise one that an engine takes is used."""
_OWN_PIXELS = "The engine's processor gives other pixels, so its model was compared on those."
_OWN_CODE = Variation(name="trust_remote_code", cause="", args={"trust_remote_code": True})
_LONGEST_REASON = 300


def explore(pair: Pair) -> None:
    """Fill in the row's verdict, and report what the default config shows."""
    row = pair.row
    if isinstance(sample := pair.sample(UNCHANGED), str):
        row.verdict, row.reason = Verdict.ERROR, _one_line(sample)
        return
    reply = _in_some_dtype(pair, sample)
    if reply.crash is not None:
        if (started := _repaired(pair, sample, reply)) is None:
            crash = (sample.has_own_code and pair.ask(_OWN_CODE, sample).crash) or reply.crash
            row.verdict = Verdict.ERROR if triage.is_ours(crash) else Verdict.CRASHED
            row.reason = _one_line(without_paths(triage.described(crash), sample))
            if row.verdict == Verdict.CRASHED and row.engine in pair.work.ran_before:
                _report_crash(pair, UNCHANGED, reply)  # an earlier release ran this very checkpoint
            return
        sample, reply = started
    judged = pair.judge(UNCHANGED, sample, Requests())
    for_images = dict(spec(row.engine).image_arguments)
    if any(found.code == Code.PLACEHOLDERS for found in judged.result.findings) and for_images.keys() - row.args:
        row.args, row.reason = row.args | for_images, f"It takes images only with {', '.join(for_images)}."
        explore(pair)
        return
    gap = Base(sample.answers, reply.answers, row.dtype or "").own_gap()
    faults = triage.faults(judged)
    row.unread, row.known = judged.unread, sorted({*row.known, *map(triage.signature, faults)})
    if (first := judged.result.first_divergence) and first.stage in (Stage.CHECKPOINT, Stage.PROCESSOR):
        # The two sides got other images, so only what the text shows is sure to come from the model's code.
        faults = [fault for fault in faults if fault.input == "text" and gap is not None and gap.request == "text"]
    row.verdict, reason = _verdict(judged, faults, gap)
    row.reason = _one_line(without_paths(reason, sample)) if reason else row.reason
    if gap is not None and judged.result.verdict is Verdict.MATCH and row.dtype == DTYPES[0]:
        row.verdict = Verdict.DIVERGED
        if error := _pixel_rounding(judged, gap):
            row.reason = f"{_OWN_PIXELS} They are off by {error:.2g}, which is within float16 rounding."
        else:
            row.reason = UNPLACED.message.partition("\n")[0]
            pair.report(UNCHANGED, sample, Requests(), UNPLACED, reply.model_file or "", gap).default = True
    elif gap is not None and faults and row.verdict == Verdict.DIVERGED:
        _report(pair, sample, judged, gap)


def _pixel_rounding(judged: Judged, gap: Gap) -> float | None:
    """Return the error of pixels that the judge accepts as rounded to float16, if that can explain the gap."""
    assert judged.evidence is not None
    pixels = [series for series in judged.evidence.replay.series if series.side == "media"]
    error = max((value for series in pixels for value in series.error), default=0.0)
    can_explain = gap.request == "image" and gap.size < LIMITS["float16"] and error > LIMITS["float32"]
    return error if can_explain else None


def _in_some_dtype(pair: Pair, sample: Sample) -> Reply:
    """Set the row's dtype, and return the engine's reply in it."""
    pair.row.dtype = DTYPES[0]
    first = pair.ask(UNCHANGED, sample)
    for dtype in DTYPES[1:] if first.crash and first.crash.names_a_dtype else ():
        pair.row.dtype = dtype
        if (reply := pair.ask(UNCHANGED, sample)).crash is None:
            return reply
    pair.row.dtype = DTYPES[0]
    return first


def _repaired(pair: Pair, sample: Sample, failed: Reply) -> tuple[Sample, Reply] | None:
    """Find arguments or a plainer config with which the engine runs, and make them the row's base."""
    assert failed.crash is not None
    for repair in _repairs(pair, sample, failed.crash):
        if isinstance(other := pair.sample(repair), Sample) and (reply := pair.ask(repair, other)).crash is None:
            if repair.undoes and not (triage.is_ours(failed.crash) or triage.is_refusal(failed.crash)):
                _report_crash(pair, replace(repair, config=repair.undoes), failed)
            pair.row.config, pair.row.args = repair.config, repair.args
            pair.row.known = [repair.cause] if repair.undoes else []
            pair.row.reason = f"It runs only with {repair.name}."
            return other, reply
    return None


def _repairs(pair: Pair, sample: Sample, crash: Crash) -> Iterator[Variation]:
    if sample.has_own_code:  # difftest wrote that code
        yield _OWN_CODE
    yield from suggested_arguments(pair, crash)
    if "meta tensor" in crash.exception and (towers := dict(spec(pair.row.engine).tower_arguments)):
        yield Variation(name=", ".join(towers), cause="", args=towers)  # an unused tower is built on the meta device
    if not triage.is_ours(crash):
        yield from (variation for variation in pair.trials.variations(sample) if variation.undoes)


def arguments_of(pair: Pair) -> list[Variation]:
    """Return the engine arguments to vary."""
    named = ((f"{key}={value}", key, value) for key, value in spec(pair.row.engine).varied_arguments)
    return [Variation(name=name, cause=name, args={key: value}, only_for_engines=True) for name, key, value in named]


def suggested_arguments(pair: Pair, crash: Crash) -> list[Variation]:
    """Return the variations of the arguments that a refusal mentions, since its reader would try them next."""
    text = crash.exception.replace("-", "_")
    return [variation for variation in arguments_of(pair) if all(key in text for key in variation.args)]


def _report_crash(pair: Pair, trigger: Variation, failed: Reply) -> None:
    assert failed.crash is not None
    if isinstance(sample := pair.sample(UNCHANGED), str):
        return
    requests = requests_for(failed.crash)
    crashes = [found for found in pair.judge(UNCHANGED, sample, requests).result.findings if found.code in CRASH_CODES]
    for crash in crashes[:1]:
        pair.report(trigger, sample, requests, crash, triage.crash_source(failed, trigger.cause), None).default = True


def _verdict(judged: Judged, faults: list[Finding], gap: Gap | None) -> tuple[str, str | None]:
    """Return the verdict of the run with hooks and its reason, unless the run without them contradicts it."""
    result, first = judged.result, judged.result.first_divergence
    if result.verdict is Verdict.MATCH:
        return Verdict.MATCH, None
    if first is None:
        return Verdict.ERROR, result.reason
    if result.verdict is Verdict.CRASHED:
        crash = next(found for found in result.findings if found.code in CRASH_CODES)
        return Verdict.ERROR, f"It crashes only with difftest's hooks or arguments: {crash.message}"
    if not faults and first.code == Code.PIXELS and all(found.code != Code.PLACEHOLDERS for found in result.findings):
        return Verdict.DIVERGED, f"{_OWN_PIXELS} {first.message.splitlines()[1]}"
    if not faults:
        return Verdict.ERROR, f"The model's code was not reached with the same input: {first.message}"
    if gap is None and any(fault.stage in (Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS) for fault in faults):
        return (
            Verdict.ERROR,
            f"Only the hooks show a difference, at {faults[0].location}, so it may be in the alignment.",
        )
    unseen = "It is too small to show without hooks. " * (gap is None)
    return Verdict.DIVERGED, f"{unseen}{faults[0].location}: {faults[0].message}"


def _report(pair: Pair, sample: Sample, judged: Judged, gap: Gap) -> None:
    """Report the first fault that shows in the values. If a plainer config is clean, that names its trigger."""
    cure, faults = _cure(pair, sample), [fault for fault in triage.faults(judged) if fault.input]
    remaining = []
    if cure is not None and isinstance(cured := pair.sample(cure), Sample):
        # What the hooks still find there does not explain the gap.
        remaining = [triage.signature(f) for f in triage.faults(pair.judge(cure, cured, Requests())) if f.input]
        faults = [fault for fault in faults if triage.signature(fault) not in remaining]
    if not faults or isinstance(fresh := pair.sample(UNCHANGED), str):  # the files of `sample` may be gone by now
        return
    fault = min(faults, key=lambda fault: fault.stage is Stage.CACHE)
    cause = "sliding_window" if fault.code == Setting.WINDOW else fault.code
    trigger = replace(cure, config=cure.undoes or {}) if cure else Variation(name="default", cause=cause)
    requests = fewest_requests(gap)
    if triage.signature(fault) not in map(triage.signature, triage.faults(pair.judge(UNCHANGED, fresh, requests))):
        requests = Requests()
    bug = pair.report(trigger, fresh, requests, fault, triage.source_of(fault, judged, trigger.cause), gap)
    bug.default = True
    if cure is not None:
        pair.row.config, pair.row.known = pair.config(cure), sorted({cure.cause, *remaining})
    elif fault.stage is not Stage.SETTINGS:
        # No config is known to work, so the tiny checkpoint may lack a key or a tensor name that published ones have.
        bug.at_fault = "unknown"


def _cure(pair: Pair, sample: Sample) -> Variation | None:
    for variation in (variation for variation in pair.trials.variations(sample) if variation.undoes):
        if isinstance(other := pair.sample(variation), Sample):
            reply = pair.ask(variation, other)
            if reply.crash is None and Base(other.answers, reply.answers, pair.row.dtype or "").own_gap() is None:
                return variation
    return None


def _one_line(text: str) -> str:
    return text.partition("\n")[0][:_LONGEST_REASON]
