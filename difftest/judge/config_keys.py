"""Report the keys of config.json that transformers' model code reads, and that the engine ignores.

An engine that never reads a key may still get the same fact from another key or from a copy. So a key is a finding only
if the engine's values are those of a reference without it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from difftest.checkpoint.layers import text_key
from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge import rule
from difftest.judge.evidence import Cause, Evidence, Outcome
from difftest.judge.series import with_effect
from difftest.judge.settings.wording import layer_ranges
from difftest.trace import keys
from difftest.trace.changes import Change, UnreadKey
from difftest.trace.replay import Replay

_CLOSER = 4.0
"""How many times closer the engine must be to one of the two references. Rounding is about the same for both."""


def weigh(with_key: Replay, without_key: Replay) -> list[str] | None:
    """Return each ``point|side`` at which the engine follows the reference that lacks a key.

    The list is empty if it follows only the one that has the key. Return None if the two replays do not tell.
    """
    errors = {(series.input, series.key): rule.rms(series.error) for series in with_key.series}
    ignoring, following = [], False
    for series in without_key.series:
        if (ours := errors.get((series.input, series.key))) is not None:
            theirs = rule.rms(series.error)
            following |= theirs > max(_CLOSER * ours, rule.TOKEN_ERROR)
            if ours > max(_CLOSER * theirs, rule.TOKEN_ERROR):
                ignoring.append(series.key)
    return [*dict.fromkeys(ignoring)] if ignoring or following else None


def judge(evidence: Evidence, observed: list[Finding]) -> Outcome:
    outcome = Outcome()
    for unread in evidence.unread_keys:
        if unread.ignored_at:
            cause = _cause(evidence, unread)
            outcome.causes.append(cause)
            outcome.findings.append(_finding(evidence, unread, [*filter(cause.reaches, observed)]))
        elif unread.ignored_at is None and unread.matters:
            reason = (
                f"The engine's model code never reads {text_key(evidence.config, unread.key)}, which changes "
                "transformers' output. No output shows whether the engine gets the same fact another way."
            )
            outcome.gaps.append(Gap(stage=Stage.SETTINGS, reason=reason))
    return outcome


def _modules(evidence: Evidence, unread: UnreadKey) -> list[str]:
    """Return where the key acts, in model order. A difference in a module's input arises in the block before it."""
    plan, found = evidence.plan, []
    names = [point.name for point in plan.points if not point.tower]
    for name, side in map(keys.split, unread.ignored_at or ()):
        point = plan.point_of(name)
        if side != "in" or point is None:
            found.append(name)
        elif point.kind == "block":
            found.append(plan.embedding or name)
        else:
            found.append(point.block or name)
    order = [plan.embedding, *names, plan.head]
    return sorted(set(found), key=lambda name: order.index(name) if name in order else len(order))


def _cause(evidence: Evidence, unread: UnreadKey) -> Cause:
    modules = _modules(evidence, unread)
    places = {*modules, *map(evidence.block_of, modules)}
    return Cause(
        name=f"config without {unread.key}",
        location=modules[0],
        reaches=lambda finding: finding.location in places,
        change=Change(kind="key", target=unread.key),
    )


def _finding(evidence: Evidence, unread: UnreadKey, effects: Sequence[Finding]) -> Finding:
    modules, key = _modules(evidence, unread), text_key(evidence.config, unread.key)
    point, built_by = evidence.plan.point_of(modules[0]), evidence.built_by(modules[0])
    lines = [
        f"config.json sets {key} to {unread.value}, and the engine's model code never reads it.",
        f"The engine computes what transformers does without that key, where it is {unread.default}.",
    ]
    if len(modules) > 1:
        layers = layer_ranges(point.layer for point in map(evidence.plan.point_of, modules) if point)
        lines.append(f"The same holds for {len(modules)} modules" + (f", in layers {layers}." if layers else "."))
    effects = [effect for effect in effects if effect.location in modules]
    if not effects:
        scaled = f" It shows once the module's input is multiplied by {unread.factor}." if unread.factor > 1 else ""
        lines.append(f"No input showed it above rounding.{scaled}")
    finding = Finding(
        code=Code.UNREAD_KEY,
        at_fault="engine",
        stage=Stage.SETTINGS,
        location=modules[0],
        layer=point.layer if point else None,
        file="config.json",
        key=key,
        message="\n".join(lines),
        built_by=built_by,
    )
    if effects:
        finding = with_effect(finding, min(effects, key=lambda effect: effect.stage is Stage.CACHE))
    return replace(finding, message=f"{finding.message}\nBuilt by {built_by}") if built_by else finding
