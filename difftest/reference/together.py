"""Do the same work for many inputs of the reference, in the order that suits where its weights are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TypeVar

from difftest.observe import progress
from difftest.reference.model import ReferenceModel
from difftest.trace.plan import Plan, PlannedInput

Result = TypeVar("Result")


def each(
    reference: ReferenceModel,
    plan: Plan,
    work: Callable[[PlannedInput], Result],
    inputs: Sequence[PlannedInput],
    *,
    dtypes: Collection[str],
    doing: str,
    passes: int = 1,
) -> list[Result]:
    """Return ``work(planned)`` for each of `inputs`, and report the progress as `doing`.

    `work` may run the models of `dtypes`, about `passes` times. The calls may take turns, so whatever one of them
    changes for the length of a forward pass must be part of `offload.own_state.SharedState`, or a context variable.
    """
    tokens = [len(planned.all_ids) for planned in inputs]
    done = [0.0] * len(inputs)
    total = max(1, sum(tokens))

    def advanced(index: int, made: float | None) -> None:
        done[index] = tokens[index] * (1 if made is None else min(made / passes, 0.99))
        progress.report(doing, sum(done) / total)

    progress.report(doing, 0)
    if inputs and reference.store is not None and reference.placement.by_layer:
        if find_spec("greenlet"):
            from difftest.reference.offload.lockstep import Lockstep

            models = [reference.model(dtype) for dtype in dict.fromkeys(dtypes)]
            lockstep = Lockstep(models, plan.points, reference.store, reference.scratch)
            return lockstep.run([partial(work, planned) for planned in inputs], advanced)
        print("The reference's interpreter has no greenlet, so each input reads the weights again. Install greenlet.")
    results = []
    for index, planned in enumerate(inputs):
        results.append(work(planned))
        advanced(index, None)
    return results
