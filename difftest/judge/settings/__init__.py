"""The settings stage: compare the built modules' windows, scales, rotary tables, epsilons, activations and routing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace

from difftest.findings import Finding, Gap, Stage
from difftest.judge.evidence import Cause, Evidence, Outcome
from difftest.judge.series import with_effect
from difftest.judge.settings import wording
from difftest.judge.settings.differences import Pair, compare, onset
from difftest.judge.settings.guard import CheckedPair, Guard, reason_to_doubt
from difftest.trace import records
from difftest.trace.changes import Change
from difftest.trace.settings import Setting, Settings

_LISTED_SINGLY = 4


def judge(evidence: Evidence, observed: list[Finding]) -> Outcome:
    """Return the stage's outcome, with a cause for each difference that counts.

    `observed` holds the findings of the stages that compare values, in order.
    """
    outcome = Outcome()
    if not evidence.aligned:
        return outcome
    if evidence.plan.reference is None:
        outcome.gaps.append(Gap(stage=Stage.SETTINGS, reason="There is no reference to compare the settings with."))
        return outcome
    reference = records.build(Settings, evidence.plan.settings)
    pairs = _pairs(evidence, reference, outcome.gaps)
    outcome.compared = len({(pair.point, pair.setting, pair.holder) for pair in pairs})
    outcome.measures["table"] = wording.table(pairs, evidence.plan)

    accepted = []
    for alike in _differences(evidence, reference, pairs, observed):
        if reason := reason_to_doubt(alike):
            outcome.gaps += [_doubt_gap(item.pair, reason) for item in alike]
        else:
            accepted.append(alike)
    accepted.sort(key=lambda alike: min(map(observed.index, _effects(alike)), default=len(observed)))
    outcome.findings = [finding for alike in accepted for finding in _findings(evidence, alike, observed)]
    outcome.causes = [_cause(item) for alike in accepted for item in alike]
    return outcome


def _cause(item: CheckedPair) -> Cause:
    pair = item.pair
    value = asdict(pair.engine) if pair.setting is Setting.ROTARY else pair.engine
    change = Change(kind="setting", target=pair.point, setting=pair.setting.value, holder=pair.holder, value=value)
    return Cause(name=wording.WORDS[pair.setting].name, location=pair.point, reaches=item.reaches, change=change)


def _pairs(evidence: Evidence, reference: Settings, gaps: list[Gap]) -> list[Pair]:
    """Return the settings that both sides show, in module order and without repeats across ranks.

    Settings that could not be read are appended to `gaps`.
    """
    plan = evidence.plan
    ranks = [(aligned, records.build(Settings, aligned.settings)) for aligned in evidence.aligned]
    for side in (reference, *(settings for _, settings in ranks)):
        for point, reasons in side.unread.items():
            gaps += [Gap(stage=Stage.SETTINGS, location=point or None, reason=reason) for reason in reasons]
    pairs: dict[object, Pair] = {}
    for point in (*(point.name for point in plan.points), plan.head):
        # A module with no counterpart is already a gap of the activations stage.
        holding = [settings for aligned, settings in ranks if point in aligned.modules or point == plan.head]
        missing = []
        for setting in (setting for setting in Setting if holding and reference.has(point, setting)):
            found = [p for engine in holding for p in compare(point, setting, (reference, engine), plan, len(holding))]
            pairs |= {(point, setting, pair.holder, pair.shown): pair for pair in found}
            # Rotary pairs are unread only if the table is too, or if the engine runs transformers' function.
            if (
                len({pair.holder for pair in found}) < len(reference.values[point][setting])
                and setting != Setting.PAIRS
            ):
                missing.append(wording.WORDS[setting].name)
        if missing:
            reason = f"The engine's module does not show its {', '.join(missing)}."
            gaps.append(Gap(stage=Stage.SETTINGS, location=point, reason=reason))
    return [*pairs.values()]


def _differences(
    evidence: Evidence, reference: Settings, pairs: list[Pair], observed: list[Finding]
) -> list[list[CheckedPair]]:
    """Return the differences, grouped by setting, by the two values and by vision tower or text model."""
    groups: dict[object, list[CheckedPair]] = defaultdict(list)
    if different := [pair for pair in pairs if not pair.same]:
        guard = Guard(evidence, reference, observed)
        for pair in different:
            point = evidence.plan.point_of(pair.point)
            groups[pair.setting, pair.shown, bool(point and point.tower)].append(guard.check(pair))
    return [*groups.values()]


def _effects(items: list[CheckedPair]) -> list[Finding]:
    return [effect for item in items for effect in item.effects]


def _doubt_gap(pair: Pair, reason: str) -> Gap:
    values = f"Its {wording.WORDS[pair.setting].name} reads {pair.shown[1]}, and the reference's {pair.shown[0]}."
    return Gap(stage=Stage.SETTINGS, location=pair.point, reason=f"{values} {reason}")


def _findings(evidence: Evidence, alike: list[CheckedPair], observed: list[Finding]) -> Iterator[Finding]:
    """Yield one finding per module, or a single finding if many modules have the same difference."""
    modules: dict[str, list[CheckedPair]] = defaultdict(list)
    for item in alike:
        modules[item.pair.point].append(item)
    if len(modules) <= _LISTED_SINGLY:
        yield from (_finding(evidence, items, _effects(items), []) for items in modules.values())
        return
    layers = wording.layer_ranges(point.layer for point in map(evidence.plan.point_of, modules) if point)
    more = f"The same holds for {len(modules)} modules" + (f", in layers {layers}." if layers else ".")
    yield _finding(evidence, modules[alike[0].pair.point], sorted(_effects(alike), key=observed.index), [more])


def _finding(evidence: Evidence, items: list[CheckedPair], effects: list[Finding], more: list[str]) -> Finding:
    """Return the finding for one module. `items` are the instances of one difference in that module."""
    pair, point = items[0].pair, evidence.plan.point_of(items[0].pair.point)
    source = wording.source_of(pair, evidence.config, bool(point and point.tower))
    # A cache row can differ at a position where the module's output cannot.
    shown = min(effects, key=lambda effect: effect.stage is Stage.CACHE, default=None)
    built_by = evidence.built_by(pair.point)
    headline = wording.headline(pair, [item.pair.holder for item in items], source)
    finding = Finding(
        code=pair.setting.value,
        severity="warning" if source.ignored and not effects else "error",
        at_fault="reference" if source.ignored else "engine",
        stage=Stage.SETTINGS,
        location=pair.point,
        layer=point.layer if point else None,
        file="config.json" if source.key else None,
        key=source.key,
        message="\n".join([headline, *more] if shown else [headline, *more, _why_unseen(items[0])]),
    )
    finding = with_effect(finding, shown) if shown else finding
    return replace(finding, message=finding.message + (f"\nBuilt by {built_by}" if built_by else ""), built_by=built_by)


def _why_unseen(item: CheckedPair) -> str:
    if item.pair.setting is Setting.WINDOW and item.length <= onset(item.pair):
        return f"No input showed it: that takes one of more than {onset(item.pair)} tokens."
    return "No input showed it above rounding." if item.agreed else "Its effect could not be seen on its own."
