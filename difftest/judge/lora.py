"""Check that an engine holds each update of each LoRA adapter, and that the run could see the adapters' effect."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge import lora_inputs, rule, weights
from difftest.judge.evidence import Cause, Evidence, Outcome
from difftest.judge.series import with_effect
from difftest.trace import keys
from difftest.trace.changes import Change
from difftest.trace.lora import AGAIN, AdaptedModule, HeldUpdate, LoraAdapter

_FLOAT32_LIMIT = 1e-5


@dataclass(frozen=True)
class _Fault:
    code: Code
    module: AdaptedModule
    problem: str
    factor: float | None
    """The multiple of the reference's update that the engine holds, if it holds one."""


def judge(evidence: Evidence, observed: list[Finding]) -> Outcome:
    """Return one finding for each kind of fault in each adapter, and a cause for each module that has it."""
    outcome = Outcome()
    for adapter in evidence.plan.adapters:
        count = len(adapter.modules)
        outcome.notes.append(
            f'Adapter "{adapter.name}", of rank {adapter.rank}, changes {count} module{"s" * (count > 1)}. '
            f"The reference applies it with {adapter.loaded_by}."
        )
        _judge_adapter(evidence, adapter, observed, outcome)
    order = {(f.input, f.layer, f.position): index for index, f in reversed([*enumerate(observed)])}
    outcome.findings.sort(key=lambda f: order.get((f.input, f.layer, f.position), len(observed)))
    return outcome


def _judge_adapter(evidence: Evidence, adapter: LoraAdapter, observed: list[Finding], outcome: Outcome) -> None:
    plan, shown = evidence.plan, {series.point for series in evidence.replay.series if series.side == "out"}
    groups: dict[object, list[tuple[_Fault, list[Finding]]]] = {}
    for fault in _faults(evidence, adapter, outcome):
        module, point = fault.module, plan.point_of(fault.module.name)
        reaches = partial(_reaches, evidence, adapter.name, module.name, shown)
        effects = [*filter(reaches, observed)]
        # A fused layer may order its rows in a way that difftest does not know, and a tower may not have run.
        if not effects and (fault.factor is None or (module.tower and not plan.modalities)):
            reason = f'Adapter "{adapter.name}": {fault.problem} No input showed an effect.'
            outcome.gaps.append(Gap(stage=Stage.WEIGHTS, location=module.name, reason=reason))
            continue
        change = Change(kind="lora", target=module.name, holder=adapter.name, value=fault.factor)
        outcome.causes.append(
            Cause(
                name=f"LoRA update of {module.name.rpartition('.')[2]}",
                location=point.name if point else module.name,
                reaches=reaches,
                change=None if fault.factor is None else change,
            )
        )
        kind = (fault.code, module.role, module.tower, *(module.scaled_by if fault.code == Code.LORA_SCALE else ()))
        groups.setdefault(kind, []).append((fault, effects))
    for members in groups.values():
        fault, effects = min(members, key=lambda m: observed.index(m[1][0]) if m[1] else len(observed))
        more = f"\nThe same holds for {len(members)} of its {len(adapter.modules)} modules." if members[1:] else ""
        point = plan.point_of(fault.module.name)
        finding = Finding(
            code=fault.code,
            at_fault="engine",
            stage=Stage.WEIGHTS,
            location=fault.module.name,
            layer=point.layer if point else None,
            message=f'Adapter "{adapter.name}": {fault.problem}{more}',
        )
        outcome.findings.append(with_effect(finding, effects[0]) if effects else finding)


def _reaches(evidence: Evidence, adapter: str, module: str, shown: set[str], finding: Finding) -> bool:
    own = finding.input is not None and evidence.input(finding.input).adapter == adapter
    through_tie = finding.location == evidence.plan.head != module  # an update is not tied, as a weight may be
    return own and not through_tie and weights.can_explain(evidence, f"{module}.weight", shown, finding)


def _faults(evidence: Evidence, adapter: LoraAdapter, outcome: Outcome) -> Iterator[_Fault]:
    """Yield each module's fault, and add the counts and gaps to `outcome`."""
    ranks = [rank for rank in evidence.loaded_adapters if adapter.name in rank.updates]
    if not ranks:
        if evidence.replay.series:
            reason = f'The tensors of adapter "{adapter.name}" were not traced into the engine.'
            outcome.gaps.append(Gap(stage=Stage.WEIGHTS, reason=reason))
        return
    held: dict[str, list[tuple[str, HeldUpdate]]] = {}
    for rank in ranks:
        for update in rank.updates[adapter.name]:
            where = update.holder + (f" on {evidence.parallel.name_of(rank.rank)}" if ranks[1:] else "")
            held.setdefault(update.module, []).append((where, update))
    traced = {name for loaded in evidence.loaded for name, found in (loaded.arrivals or {}).items() if found.parameters}
    for module in adapter.modules:
        updates = held.get(module.name, [])
        unread = next((update.unread for _, update in updates if update.unread), None)
        if module.role == "linear" and not traced.intersection(module.tensors):
            unread = "Its base weight was not traced."
        if unread:
            reason = f'Its update in adapter "{adapter.name}" was not traced. {unread}'
            outcome.gaps.append(Gap(stage=Stage.WEIGHTS, location=module.name, reason=reason))
            continue
        outcome.compared += 1 if module.role == "copy" else 2
        advice = ranks[0].advice.get("tower" if module.tower else module.role)
        if fault := _fault(adapter, module, updates, advice, max(rule.EPSILON[evidence.plan.dtype], _FLOAT32_LIMIT)):
            yield fault


def _fault(
    adapter: LoraAdapter, module: AdaptedModule, updates: list[tuple[str, HeldUpdate]], advice: str | None, limit: float
) -> _Fault | None:
    """Return a module's fault, given its update on each rank. `limit` is the relative error of one rounding."""
    pair = "lora_embedding_A and lora_embedding_B" if module.role == "embedding" else "lora_A and lora_B"
    what = f"its copy of {module.name}" if module.role == "copy" else f"the {pair} of {module.name}"
    wrong = [(where, u) for where, u in updates if not (abs(u.factor - 1) <= limit and u.error <= 2 * limit)]
    if not updates:
        problem = f"the engine drops {what}, and has no place for {'it' if module.role == 'copy' else 'them'}."
        return _Fault(Code.LORA_DROPPED, module, problem + (f"\n{advice}" if advice else ""), 0.0)
    if not wrong:
        return None
    where, update = wrong[0]
    # The reference can be given the fault only if every rank has the same one.
    alike = all(abs(other.factor - update.factor) <= limit for _, other in updates)
    if update.factor == update.error == 0:
        return _Fault(Code.LORA_DROPPED, module, f"the engine drops {what}: {where} has zeros.", 0.0 if alike else None)
    if update.error > 2 * limit * abs(update.factor):
        return _Fault(Code.LORA_CHANGED, module, f"the engine's {where} holds other values than {what}.", None)
    used = update.factor * module.scale
    plain = math.isclose(used, adapter.scale, rel_tol=2 * limit)
    problem = f"the engine scales {what} by {adapter.scale if plain else used:.4g}, and peft by {module.scale:.4g}."
    if plain and module.scaled_by:
        problem += f"\nThat is lora_alpha / r: the engine ignores {' and '.join(module.scaled_by)}."
    return _Fault(Code.LORA_SCALE, module, problem, update.factor if alike else None)


def coverage(evidence: Evidence) -> Outcome:
    """Return a gap for each thing about the adapters that the run did not exercise."""
    plan, steps, outcome = evidence.plan, evidence.replay.steps, Outcome()
    if not plan.adapters or evidence.capture_crashed or not evidence.swapped:
        return outcome

    def gap(stage: Stage, reason: str, location: str | None = None) -> None:
        outcome.gaps.append(Gap(stage=stage, location=location, reason=reason))

    tests = [planned for planned in plan.inputs if planned.adapter_test]
    if not any(step.batched for planned in tests for step in steps.get(planned.name, ())):
        gap(Stage.ACTIVATIONS, "No step held requests for different adapters, or for an adapter and the base model.")
    if not any(step.start for p in tests if p.adapter_test == AGAIN for step in steps.get(p.name, [])[:1]):
        gap(Stage.CACHE, "Whether adapters share the prefix cache was not tested: even the same adapter got no hit.")
    for adapter in plan.adapters:
        visible = lora_inputs.visible_at(evidence, adapter.name)
        faint = [module.name for module in adapter.modules if visible.get(_shows_at(evidence, module)) is False]
        if faint and any(visible.values()):
            reason = (
                f'The effect of adapter "{adapter.name}" is within rounding at {len(faint)} of its modules, so the '
                "engine was not seen to apply it there."
            )
            gap(Stage.ACTIVATIONS, reason, faint[0])
    if plan.effort != "quick":
        gap(Stage.OUTPUT, "Its requests were for the base model, not for an adapter.")
    return outcome


def _shows_at(evidence: Evidence, module: AdaptedModule) -> str:
    """Return the key of the first series that a module's update changes."""
    plan = evidence.plan
    if point := plan.point_of(module.name):
        return keys.join(point.name, "out")
    first = next((point.name for point in plan.points if point.kind == "block" and not point.tower), "")
    return keys.join(plan.head, "logits") if module.name == plan.head else keys.join(first, "in")


def required(evidence: Evidence, compared: int) -> str | None:
    """Return why the run does not show that every adapter was applied, or None if it does."""
    for adapter in evidence.plan.adapters:
        visible = lora_inputs.visible_at(evidence, adapter.name)
        if not visible:
            return f'No text input was compared both with adapter "{adapter.name}" and without it.'
        if not any(visible.values()) and not any(_faults(evidence, adapter, Outcome())):
            advice = "" if evidence.plan.dtype == "float32" else " Try --dtype float32."
            return (
                f'Adapter "{adapter.name}" changes nothing beyond {evidence.plan.dtype}\'s rounding, so the engine '
                f"would match without applying it.{advice}"
            )
    return None
