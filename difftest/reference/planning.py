"""The reference pass: choose the inputs, find the points to compare, and record the shapes of the reference's cache."""

from __future__ import annotations

import math
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from difftest.checkpoint import kernels
from difftest.checkpoint.architecture import first_line, parameter_names
from difftest.checkpoint.files import headers, read_config
from difftest.checkpoint.layers import layer_count
from difftest.checkpoint.schemes import weight_of
from difftest.engines.base import describe_processor
from difftest.engines.hf import cache, encoding, settings
from difftest.errors import BadUsage, CouldNotTest, stop_if_exhausted
from difftest.findings import Gap, Stage
from difftest.observe import config_reads
from difftest.observe.structure import find_points
from difftest.reference import lora, lora_workload, transcription, workload
from difftest.reference.inputs import InputPlanner, Limits
from difftest.reference.media import MODALITIES
from difftest.reference.media.audio import unheard
from difftest.reference.model import ReferenceModel
from difftest.reference.pooling import planning as pooling
from difftest.reference.rollouts.planning import set_aside
from difftest.reference.sizing import sizes_of
from difftest.reference.stress_planning import add_stress, with_usual_stress
from difftest.trace import budget
from difftest.trace.capture import ROW_KINDS
from difftest.trace.plan import Plan, PlannedInput, PlanRequest, Point, within
from difftest.trace.task import POOLING


class NoReference(Exception):
    """transformers cannot serve as the reference for this checkpoint."""


def make_plan(reference: ReferenceModel, folder: Path) -> Plan:
    """Build the plan. If transformers cannot be the reference, the plan has no points, and `no_reference` says why."""
    request = reference.request
    config = read_config(Path(request.reference))
    plan = Plan(dtype=request.dtype, inputs=[], task=request.task, effort=request.effort)
    taken = [name for name, modality in MODALITIES.items() if modality.in_config(config)]
    plan.layers, plan.multimodal = layer_count(config), bool(taken)
    plan.modalities = [name for name in taken if request.modalities is None or name in request.modalities]
    if plan.task in POOLING and plan.modalities:
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=f'The task "{plan.task}" is tested on text alone.'))
        plan.modalities = []
    try:
        if request.unsound or request.peer:
            raise NoReference(request.unsound or "Another engine is the reference.")
        with config_reads.by_model_code() as read:
            model = reference.model(request.dtype)
            config = model.config.to_dict()  # this includes the config class's defaults
            _inspect_model(model, plan, reference)
        plan.config_keys = sorted(read & vars(model.config.get_text_config()).keys() - {"dtype"})  # the case sets that
        plan.reference = f"transformers {transformers.__version__}"
    except Exception as error:
        stop_if_exhausted(error)
        if isinstance(error, BadUsage):
            raise
        traceback.print_exc()
        known = isinstance(error, NoReference | CouldNotTest)
        plan.no_reference = str(error) if known else f"transformers cannot run it: {first_line(error)}"
        plan.points, plan.parameters = [], {}

    if plan.reference and (used := kernels.imported()):
        reason = f"The reference imported {' and '.join(used)}. A kernel's fault that an engine shares would not show."
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=reason))
    limits = Limits.of(config)
    plan.max_positions = min(filter(None, (limits.positions, request.max_positions)), default=None)
    limits = replace(limits, positions=plan.max_positions)
    if plan.task in POOLING:
        plan.pooling = pooling.describe(reference, plan, limits)
        plan.max_positions = plan.pooling.limit
    planner = _plan_inputs(plan, reference, limits, folder)
    if not any(planned.media for planned in plan.inputs):
        plan.points = [point for point in plan.points if not point.tower]
    elif plan.reference and reference.missing:
        plan.reference, plan.no_reference, plan.points = None, _filled_at_random(reference.missing), []
    if request.adapters:
        plan.adapters = lora.describe(reference, plan, folder)
    if plan.reference is not None:
        plan.settings = settings.read(model, {point.name: point.name for point in plan.points}, plan)
    names, sizes = [planned.name for planned in plan.inputs], sizes_of(reference, plan, config)
    plan = budget.fit(partial(_with_serving_paths, plan, request, planner), names, sizes, request.disk_budget)
    parameters = sum(math.prod(header.shape) for header in headers(Path(request.reference)).values())
    add_stress(plan, request, planner, limits, sizes, parameters or 1 << 30)
    if reference.placement.by_layer and plan.reference:
        plan.disk_bytes += budget.for_streaming(with_usual_stress(plan), sizes)
    if (tokenizer := reference.frontend.tokenizer) is not None:
        ids = {token for item in plan.inputs for token in (*item.all_ids, *(item.file_ids or ()))}
        ids |= {*plan.stress.tokens} if plan.stress else set()
        plan.token_text = {str(token): tokenizer.decode([token]) for token in sorted(ids) if token < len(tokenizer)}
    return plan


def _with_serving_paths(full: Plan, request: PlanRequest, planner: InputPlanner, count: int) -> Plan:
    """Return the plan for the first `count` inputs, with the inputs that are derived from them.

    Those exercise the serving paths. With no reference, they instead repeat each text input as a single prefill.
    """
    plan = replace(full, inputs=full.inputs[:count], gaps=[*full.gaps])
    if plan.task == "transcribe":
        transcription.arrange(plan, request.paths, planner.spare_clips)
        return plan
    if plan.pooling is not None:
        pooling.arrange(plan, request.paths, planner.filler)
        return plan
    workload.add_speculated(plan, request.draft_tokens, planner.filler)
    if plan.reference is not None:
        workload.arrange(plan, request.paths, planner.filler)
        if plan.adapters:
            lora_workload.arrange(plan, planner.filler)
    elif not request.peer:
        plan.inputs += [_as_one_prefill(item) for item in plan.inputs if item.decode_ids and not item.media]
    return plan


def _plan_inputs(plan: Plan, reference: ReferenceModel, limits: Limits, folder: Path) -> InputPlanner:
    """Set the plan's inputs and its tokenizer and processor fields, and return the planner that chose the inputs."""
    request, frontend = reference.request, reference.frontend
    plan.has_tokenizer = frontend.has_tokenizer
    plan.images = "image" in plan.modalities

    def usable(part: str) -> bool:
        try:
            getattr(frontend, part)
        except Exception as error:
            stop_if_exhausted(error)
            traceback.print_exc()
            setattr(frontend, part, None)
            plan.gaps.append(Gap(stage=Stage.PROCESSOR, reason=f"transformers has no {part}: {first_line(error)}"))
        return getattr(frontend, part) is not None

    usable("tokenizer")
    tested = plan.modalities if plan.modalities and usable("processor") else []
    processed = [name for name in tested if MODALITIES[name].in_processor(frontend.processor)]
    asked_for = {*processed, *(request.modalities or ())}
    plan.modalities = [name for name in plan.modalities if name in asked_for or not MODALITIES[name].optional]
    if plan.task == "transcribe":
        transcription.require_usable(request, processed)
    planner = InputPlanner(request, frontend, limits, processed, folder)
    if request.rollouts:
        request.inputs = set_aside(reference, plan, planner.finalise, folder)
    plan.inputs = (pooling.PoolingInputs(reference, plan, planner, limits) if plan.pooling else planner).inputs()
    plan.gaps += [*planner.gaps, *unheard(plan.inputs, reference)]
    plan.processor = describe_processor(frontend.tokenizer, frontend.processor if processed else None)
    plan.tokens = len(frontend.tokenizer) if frontend.tokenizer is not None else None
    for name in plan.modalities:
        if not any(name in planned.media_by_kind for planned in plan.inputs):
            plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=MODALITIES[name].unsent))
    return planner


def _as_one_prefill(planned: PlannedInput) -> PlannedInput:
    name = f"{planned.name} (as one prefill)"
    return PlannedInput(name=name, ids=planned.all_ids, decode_ids=[], prefill_of=planned.name)


def _inspect_model(model: Any, plan: Plan, reference: ReferenceModel) -> None:
    """Fill in the plan's points, cache shapes and mapping from checkpoint tensors to parameters.

    A few text tokens are run through the model. Any point that they do not reach belongs to a vision tower.
    """
    names = {id(module): name for name, module in model.named_modules()}
    plan.embedding = names.get(id(model.get_input_embeddings()))
    plan.head = names.get(id(model.get_output_embeddings()), plan.head)
    # An engine may scale or add to an embedding inside its module or outside, so it is judged as layer 0's input.
    points = [point for point in find_points(model) if point.name != plan.head]
    called = _run_text(model, points, plan)
    embeddings = {p.name for p in points if p.block is None and p.name in called and not called[p.name]}
    if plan.task == "transcribe":
        # An engine looks up the encoder's positions once for a whole batch, so they too are judged as layer 0's input.
        embeddings |= {p.name for p in points if isinstance(model.get_submodule(p.name), torch.nn.Embedding)}
        plan.encoder_frames = getattr(model.config, "max_source_positions", 0)
    if plan.task in POOLING:
        plan.head, in_head = pooling.head_of(model, points)
        # BERT adds positions and token types to its embeddings in the module that holds them.
        plan.embedding = next((name for name in embeddings if within(plan.embedding or "", name)), plan.embedding)
        embeddings |= in_head
    plan.points = [replace(p, tower=(p.block or p.name) not in called) for p in points if p.name not in embeddings]
    plan.layers = sum(point.kind == "block" and not point.tower for point in plan.points) or plan.layers

    def in_tower(name: str) -> bool:
        point = plan.point_of(name)
        return point.tower if point else not any(within(name, module) for module in (*embeddings, plan.head))

    if missing := [name for name in reference.missing if not in_tower(name)]:
        raise NoReference(_filled_at_random(missing))
    tensors = headers(Path(reference.request.checkpoint)) or model.state_dict()
    plan.parameters = {tensor: found for tensor, found in parameter_names(model, tensors).items() if found}
    quantised = sorted(filter(weight_of, plan.parameters), key=lambda tensor: math.prod(tensors[tensor].shape))
    # If there is no `.weight` tensor, the largest tensor of a quantised weight holds its packed values.
    largest = {weight_of(tensor): tensor for tensor in quantised}
    plan.side_tensors = [name for name in quantised if weight_of(name) in tensors or largest[weight_of(name)] != name]
    state = model.state_dict(keep_vars=True)
    sharers = Counter(id(value) for value in state.values())
    by_name = {point.name: point for point in plan.points}
    for tensor, found in plan.parameters.items():
        if sharers[id(state[found[0]])] > 1:
            first_name = next(name for name, value in state.items() if value is state[found[0]])
            plan.tied.setdefault(first_name, []).append(tensor)
        if in_tower(found[0]):
            plan.tower_tensors.append(tensor)
        owner = found[0]
        while owner := owner.rpartition(".")[0]:
            if owner in by_name:
                by_name[owner].tensors.append(tensor)


def _run_text(model: Any, points: list[Point], plan: Plan) -> dict[str, bool]:
    """Run three tokens, and return for each point that was called whether it received a floating-point tensor.

    Also record in `plan` the shapes of each layer's cache and the points that write it.
    """
    called: dict[str, bool] = {}
    writers: dict[int | None, list[str]] = {}
    current = [""]

    def seen(layer: int, rows: dict[str, torch.Tensor]) -> None:
        plan.cache_shapes.setdefault(str(layer), {}).update({kind: [*held.shape[1:]] for kind, held in rows.items()})
        kinds = ROW_KINDS if "key" in rows else rows
        plan.cache_points.setdefault(str(layer), {}).update(dict.fromkeys(kinds, current[0]))

    def before(point: Point, module: Any, args: Any, kwargs: Any) -> None:
        arguments = [*args, *kwargs.values()]
        called[point.name] = any(torch.is_tensor(value) and value.is_floating_point() for value in arguments)
        current[0] = point.name
        if point.block and any("cache" in type(value).__name__.lower() for value in arguments):
            writers.setdefault(point.layer, []).append(point.name)

    with ExitStack() as stack, torch.no_grad(), cache.RowWatch(seen).over(model):
        for point in points:
            hook = partial(before, point)
            stack.enter_context(model.get_submodule(point.name).register_forward_pre_hook(hook, with_kwargs=True))
        output = model(**encoding.model_inputs([3, 4, 5], {}, model))
    for layer, kind, state in cache.states(cache.cache_of(output), max(layer or 0 for layer in [*writers, 0]) + 1):
        plan.cache_shapes.setdefault(str(layer), {})[kind] = [*state.shape]
        attention = plan.cache_points.get(str(layer), {}).get("key")
        if writer := next((name for name in writers.get(layer, []) if name != attention), attention):
            plan.cache_points.setdefault(str(layer), {})[kind] = writer
    return called


def _filled_at_random(names: list[str]) -> str:
    others = f" and {len(names) - 1} more parameters" if len(names) > 1 else ""
    return f"transformers filled {names[0]}{others} at random."
