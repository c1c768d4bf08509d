"""Score a case's rollouts, and choose the few that are captured as ordinary inputs, so that a fault is placed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from difftest.checkpoint.files import read_config
from difftest.checkpoint.keys import leaves
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Gap, Stage
from difftest.reference import together
from difftest.reference.model import ReferenceModel
from difftest.reference.rollouts.fitting import Fit
from difftest.reference.rollouts.passes import RolloutPass
from difftest.reference.rollouts.retokenising import Retokenising
from difftest.trace import records
from difftest.trace.logprob_gaps import Gaps, Limits
from difftest.trace.plan import CONTEXT_MARGIN, Plan, PlannedInput
from difftest.trace.rollouts import FILE, SAMPLER, Formula, Logged, Rollout, Rollouts, Scores

_DECODED, _DECODED_IF_IT_DIFFERS = 16, 64
"""The tokens of a captured rollout that are forced through decode."""
_PLACEHOLDERS = tuple(f"{kind}_token_{key}" for kind in ("image", "video", "audio") for key in ("id", "index"))


def set_aside(
    reference: ReferenceModel, plan: Plan, finalise: Callable[[PlannedInput], PlannedInput], folder: Path
) -> list[PlannedInput]:
    """Write the scored rollouts to `folder`. Return the case's other inputs, and parts of up to two rollouts."""
    request, given = reference.request, {rollout.name: rollout for rollout in reference.request.rollouts}
    if request.task != "generate":
        raise BadUsage(f'"logprobs" are for a model that generates text, and the task is "{request.task}".')
    if plan.reference is None:
        raise CouldNotTest(f"Rollouts need transformers as the reference. {plan.no_reference}")
    inputs = {planned.name: finalise(planned) for planned in request.inputs or () if planned.name in given}
    found = _usable([given[name] for name in inputs], inputs, plan, read_config(Path(request.reference)))
    found.adapter = request.adapters[0].name if request.adapters else None
    scorer = _Scorer(reference, plan, found)
    scorer.score_all()
    differing = sorted((one for one in found.items if scorer.distance(one) > 1), key=scorer.distance, reverse=True)
    if plan.dtype == "float32":
        scorer.measure_bfloat16(differing[:2])
    if (tokenizer := reference.frontend.tokenizer) is not None:
        ids = {token for rollout in found.items for token in rollout.prompt + rollout.completion}
        found.token_text = {str(token): tokenizer.decode([token]) for token in sorted(ids) if token < len(tokenizer)}
    records.write(folder / FILE, found)
    plan.rollouts = len(found.items)
    longest = max(found.items, key=lambda rollout: len(rollout.prompt) + len(rollout.completion))
    steps = max(_DECODED, request.decode_steps)
    parts = {
        one.name: _part(one, inputs[one.name], scorer.first_gap(one), max(_DECODED_IF_IT_DIFFERS, steps))
        for one in differing[:1]
    }
    if longest.name not in parts:
        parts[longest.name] = _part(longest, inputs[longest.name], len(longest.completion), steps)
    return [*(planned for planned in request.inputs or () if planned.name not in given), *parts.values()]


def _usable(given: list[Rollout], inputs: dict[str, PlannedInput], plan: Plan, config: dict[str, Any]) -> Rollouts:
    """Fill in the rollouts' ids, and count those that cannot be scored."""
    placeholders = {value for key, value in leaves(config) if key.endswith(_PLACEHOLDERS) and isinstance(value, int)}
    room, items, skipped, cut = plan.max_positions or 1 << 30, [], Counter[str](), 0
    for rollout in given:
        prompt, completion = inputs[rollout.name].ids, inputs[rollout.name].decode_ids or []
        end = max(0, room - CONTEXT_MARGIN - len(prompt))
        if len(prompt) + len(completion) > room or not any(rollout.mask[:end]):
            skipped[f"being too long for the model's {room:,} positions"] += 1
        elif placeholders & {*prompt}:
            skipped["having an image, a video or audio"] += 1
        else:
            cut += end < len(completion)
            logged = {key: Logged(values=one.values[:end]) for key, one in rollout.logged.items()}
            items.append(
                replace(rollout, prompt=prompt, completion=completion[:end], mask=rollout.mask[:end], logged=logged)
            )
    if not items:
        raise BadUsage(f"No rollout can be scored: {_counts(skipped)}.")
    reasons = [f"Of {len(given):,} rollouts, {_counts(skipped)}."] if skipped else []
    if cut:
        reasons.append(f"{cut:,} of the rollouts were cut {CONTEXT_MARGIN} tokens before the end of the context.")
    plan.gaps += [Gap(stage=Stage.OUTPUT, reason=reason) for reason in reasons]
    return Rollouts(items=items, skipped=dict(skipped))


def _counts(skipped: Counter[str]) -> str:
    return ", and ".join(f"{n:,} {'was' if n == 1 else 'were'} skipped for {why}" for why, n in skipped.items())


def _part(rollout: Rollout, planned: PlannedInput, around: int, steps: int) -> PlannedInput:
    """Return an input that prefills a rollout up to shortly before its token `around`, and decodes `steps` tokens."""
    start = max(0, min(around - steps // 4, len(rollout.completion) - steps))
    decoded = rollout.completion[start : start + steps]
    if not start:  # a prompt that is text then goes through the engine's tokenizer too
        return replace(planned, decode_ids=decoded)
    return PlannedInput(name=planned.name, ids=rollout.prompt + rollout.completion[:start], decode_ids=decoded)


class _Scorer:
    def __init__(self, reference: ReferenceModel, plan: Plan, rollouts: Rollouts) -> None:
        self._reference, self._plan, self._rollouts = reference, plan, rollouts
        self._retokenising = Retokenising(reference.frontend.tokenizer)

    def score_all(self) -> None:
        """Fit each rollout alone. Then try the formula that most of them share on those that are too short or noisy."""
        items = self._rollouts.items
        self._each(items, self._score, self._plan.dtype)
        hints: dict[str, Formula] = {}
        for key in {key for rollout in items for key in rollout.logged}:
            fits = Counter(r.scores[r.logged[key].fit].formula for r in items if key in r.logged and r.logged[key].fit)
            hints.update((key, formula) for formula, count in fits.most_common(1) if count > 1)

        def lacks_hint(rollout: Rollout) -> bool:
            fits = ((key, rollout.scores[one.fit].formula) for key, one in rollout.logged.items())
            return any(hints.get(key, fit) != fit for key, fit in fits)

        self._each([*filter(lacks_hint, items)], partial(self._score, hints=hints), self._plan.dtype)

    def measure_bfloat16(self, rollouts: list[Rollout]) -> None:
        def measure(run: RolloutPass) -> None:
            scores = run.scores(run.rollout.scores[run.rollout.logged[SAMPLER].fit].formula)
            self._rollouts.bfloat16_gaps[run.rollout.name] = float(run.compare(scores.rounded, scores)[0].noise.mean())

        self._each(rollouts, measure, "bfloat16")

    def distance(self, rollout: Rollout) -> float:
        """Return the part of a rollout's gap that nothing explains, as a share of the limit."""
        gaps, limits = self._gaps(rollout)
        unexplained = rollout.logged[SAMPLER].retokenised_at is None
        return max(limits.share(gaps), 1.01 * limits.outliers(gaps).any()) if unexplained else 0.0

    def first_gap(self, rollout: Rollout) -> int:
        gaps, limits = self._gaps(rollout)
        return int(gaps.at[np.argmax(limits.outliers(gaps))])

    def _gaps(self, rollout: Rollout) -> tuple[Gaps, Limits]:
        logged = rollout.logged[SAMPLER]
        scores = rollout.scores[logged.fit]
        gaps = Gaps.of(rollout, scores, logged.values, scores.reference)
        return gaps, Limits.of(gaps, self._plan.dtype, scores.formula.temperature)

    def _each(self, rollouts: list[Rollout], work: Callable[[RolloutPass], None], dtype: str) -> None:
        by_name, dtypes = {rollout.name: rollout for rollout in rollouts}, {"float32", dtype}

        def run(planned: PlannedInput) -> None:
            work(RolloutPass(self._reference, self._plan, by_name[planned.name], self._rollouts.adapter, dtype))

        inputs = [PlannedInput(name=one.name, ids=one.prompt + one.completion) for one in rollouts]
        together.each(self._reference, self._plan, run, inputs, dtypes=dtypes, doing="scoring", passes=len(dtypes))

    def _score(self, run: RolloutPass, hints: dict[str, Formula] | None = None) -> None:
        rollout = run.rollout
        rollout.near_ties, rollout.flips = run.near_ties, run.flips
        # An engine leaves the logits of a greedy request as they are.
        stated = run.scores(Formula(temperature=(rollout.sampling and rollout.sampling.temperature) or 1.0))
        rollout.scores = [stated]
        for key, logged in rollout.logged.items():
            best = Fit(run, logged.values, stated).best((hints or {}).get(key))
            best, logged.retokenised_at = self._with_retokenising(run, logged, best, stated)
            formulas = [scores.formula for scores in rollout.scores]
            logged.fit = formulas.index(best.formula) if best.formula in formulas else len(formulas)
            rollout.scores += [] if best.formula in formulas else [best]

    def _with_retokenising(
        self, run: RolloutPass, logged: Logged, best: Scores, stated: Scores
    ) -> tuple[Scores, int | None]:
        """Past a token that was split in two, the values look shifted by one, so that reading has to give way."""
        gaps, limits = run.compare(logged.values, best)
        if not limits.agree(gaps):
            unshifted = run.scores(replace(best.formula, row=0, token=0)) if best.formula.shifts else best
            for scores in (unshifted, stated):
                if (at := self._retokenising.first_token(run, logged.values, scores)) is not None:
                    return scores, at
        return best, None
