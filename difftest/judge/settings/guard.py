"""Check a difference in settings against the module's captured output, since an attribute can be misleading."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from difftest.findings import Code, Finding, Stage
from difftest.judge import activations, rule
from difftest.judge.evidence import Evidence
from difftest.judge.series import Scored
from difftest.judge.settings.differences import Pair, effect, onset
from difftest.trace.settings import Setting, Settings

MUST_SHOW = {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.2}
"""The estimated effect above which the rule cannot miss a difference: at least ten times its per-token limit."""

_TRUSTED_WITHOUT_OUTPUT = (
    Setting.WINDOW,
    Setting.SOFT_CAP,
    Setting.FINAL_SOFT_CAP,
    Setting.ROTARY,
    Setting.EPSILON,
    Setting.TOP_K,
)
"""Settings whose differences count even if no output was compared.

An engine can compensate for the others elsewhere: for a scale in the query, or for a pair style in the order of the
weights.
"""
_WELL_ESTIMATED, _AMPLIFICATION = (Setting.ACTIVATION, Setting.ROUTED_SCALE), 25
"""For these settings, an error over this many times the estimate has another cause, and is not a consequence."""
_REACH_THE_CACHE = (Setting.ROTARY, Setting.PAIRS, Setting.EPSILON, Setting.HEADS, Setting.HEAD_SIZE, Setting.TIME_STEP)


@dataclass(frozen=True)
class CheckedPair:
    """A difference in one module, and what the module's output says about it."""

    pair: Pair
    reaches: Callable[[Finding], bool]
    """Whether the difference can explain a finding."""
    effects: list[Finding]
    """The observed findings that it can explain."""
    agreed: bool
    """Whether the module's output was compared and agrees."""
    refuted: bool
    """Whether the output agrees although the inputs should have exposed the difference."""
    length: int
    """The length of the longest input on which the module was compared."""


class Guard:
    """The scored outputs of each module, against which differences are checked."""

    def __init__(self, evidence: Evidence, reference: Settings, observed: list[Finding]) -> None:
        self._plan, self._magnitudes, self._observed = evidence.plan, reference.magnitudes, observed
        self._block_of = evidence.block_of
        blind = activations.blind_sides(evidence)
        self._outputs: dict[str, list[Scored]] = defaultdict(list)
        for item in activations.scored(evidence):
            series = item.series
            if series.side == "out" and series.key not in evidence.misaligned and series.key not in blind:
                self._outputs[series.point].append(item)
        for series in evidence.replay.series:
            if series.side == "logits":
                self._outputs[self._plan.head].append(Scored(series, rule.score(series, self._plan.dtype)))

    def check(self, pair: Pair) -> CheckedPair:
        seen_at = pair.point if pair.point in self._outputs else self._block_of(pair.point)
        outputs = self._outputs.get(seen_at, [])
        length = max((max(item.series.positions, default=-1) + 1 for item in outputs), default=0)
        left_out = pair.point in self._plan.left_out
        agreed = bool(outputs) and all(item.score.first is None for item in outputs)
        size = effect(pair, length, self._magnitudes.get(pair.point, {}).get(pair.setting))
        # A block's output dilutes its part's, so a layer that was left out must not clear a difference.
        refuted = agreed and size > MUST_SHOW[self._plan.dtype] and not left_out
        worst = max((max(item.series.error, default=0.0) for item in outputs), default=0.0)
        too_small = pair.setting in _WELL_ESTIMATED and worst > _AMPLIFICATION * size

        def reaches(finding: Finding) -> bool:
            return not (refuted or too_small) and _can_follow(finding, pair, seen_at, left_out=left_out)

        return CheckedPair(pair, reaches, [*filter(reaches, self._observed)], agreed, refuted, length)


def _can_follow(finding: Finding, pair: Pair, seen_at: str, *, left_out: bool) -> bool:
    """Return whether the difference can explain `finding`. `seen_at` is where the module's output was compared."""
    if finding.stage is Stage.CACHE:
        unrotated = finding.code == Code.CACHE_VALUE and pair.setting in (Setting.ROTARY, Setting.PAIRS)
        return finding.location == pair.point and pair.setting in _REACH_THE_CACHE and not unrotated
    if finding.code == Code.BETWEEN_MODULES and not left_out:  # a left-out part shows between captured modules
        return False
    at_its_output = finding.location == seen_at and finding.code not in (Code.TOLERANCE, Code.VOCABULARY)
    return at_its_output and (finding.position is None or finding.position >= onset(pair))


def reason_to_doubt(alike: list[CheckedPair]) -> str | None:
    """Return why a difference that was read from all of these modules is unreliable, or None if it counts.

    The modules are accepted or rejected together, so that an unrelated fault in one layer does not confirm a setting
    that was misread in all of them.
    """
    confirmed, refuted = sum(bool(item.effects) for item in alike), sum(item.refuted for item in alike)
    if refuted > confirmed:
        if alike[0].pair.setting is Setting.TIME_STEP:
            return "The output agrees, so no input reaches that limit, or the engine applies it another way."
        return "That would have changed the output, which agrees, so the engine applies this setting another way."
    if confirmed or alike[0].pair.setting in _TRUSTED_WITHOUT_OUTPUT or any(item.agreed for item in alike):
        return None
    return "An engine can make up for that elsewhere, and no output shows whether this one does."
