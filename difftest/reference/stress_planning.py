"""Size the stress workload for a model, and prepare its image inputs. `stress` builds the requests."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

from difftest.findings import Gap, Stage
from difftest.reference.inputs import InputPlanner, Limits
from difftest.reference.stress import LEAST_LENGTH, with_stress
from difftest.reference.workload import CHUNK
from difftest.trace import budget
from difftest.trace.paths import ServingPath
from difftest.trace.plan import LEFT_OUT, EngineLimits, Plan, PlannedInput, PlanRequest, Stress

_SMALL_MODEL = 20_000_000
"""The most parameters of a model on which thousands of tokens cost next to nothing."""
_LONGEST, _LONGEST_IF_SMALL, _LONGEST_WITH_STATE = 520, 2064, 1100
"""Past the 256 positions that bfloat16 can count and the tiles of 512; past float16's 2,048; past a hybrid's page."""
_STEP, _WIDER_STEP = 320, 576
_BATCH, _WIDER_BATCH = 40, 136
_MARGIN = 16
_ALL_CACHES_UP_TO = 4


def add_stress(
    plan: Plan, request: PlanRequest, planner: InputPlanner, limits: Limits, sizes: budget.Sizes, parameters: int
) -> None:
    """Set `plan.stress`, within what the case's inputs leave of the disk budget, or add a gap."""
    if request.effort == "quick" or not request.paths or plan.pooling:  # the workload's requests all decode
        return
    if plan.task == "transcribe":
        reason = "The stress workload did not run: it needs requests of text alone."
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=reason))
        return
    small, deep = parameters <= _SMALL_MODEL, request.effort == "deep"
    wanted = _LONGEST_IF_SMALL if small else _LONGEST_WITH_STATE if plan.has_state else _LONGEST
    room = (plan.max_positions or _LONGEST_IF_SMALL + _MARGIN) - _MARGIN
    longest, shortest = room if deep else min(wanted, room), 0
    # Where the rotary embedding depends on a request's length, all requests stay on one side of the switch.
    for switch in limits.switches:
        longest, shortest = (longest, switch) if switch < LEAST_LENGTH else (min(longest, switch - 1), shortest)
    if plan.reference is None or longest < LEAST_LENGTH + shortest:
        why = "it needs transformers as the reference" if plan.reference is None else "the model takes too few tokens"
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=f"The stress workload did not run: {why}."))
        return
    has_images = any(planned.media for planned in plan.inputs)
    stress = Stress(
        longest=longest,
        shortest=shortest,
        step=max(plan.chunk or 0, _WIDER_STEP if (small or deep) and not has_images else _STEP),
        batch=_WIDER_BATCH if deep else _BATCH,
        paths=[*request.paths],
        tokens=[*dict.fromkeys(planner.filler(256))],
        small_model=small,
        cache_layers=_cache_layers(plan, sizes),
    )
    stress.images = _image_inputs(plan, stress, planner)
    tower = max(sizes.tower_elements.values(), default=0)
    sizes = replace(sizes, tower_elements={**sizes.tower_elements, **{p.name: tower for p in stress.images}})
    while stress.longest >= LEAST_LENGTH + shortest:
        needed = budget.estimate(with_usual_stress(replace(plan, stress=stress)), sizes, request.disk_budget)
        if request.disk_budget is None or needed <= request.disk_budget:
            plan.stress, plan.disk_bytes = stress, needed
            break
        stress.longest //= 2
    if plan.stress is None:
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=f"The stress workload was {LEFT_OUT}."))
    elif stress.longest < longest:
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=f"Positions past {stress.longest} were {LEFT_OUT}."))


def with_usual_stress(plan: Plan) -> Plan:
    """Return the plan with its stress workload, if it has one, as it would be for a usual engine."""
    if (stress := plan.stress) is None:
        return plan
    return with_stress(plan, EngineLimits(page=16, step=stress.step, batch=stress.batch, prefix_cache=True))


def _cache_layers(plan: Plan, sizes: budget.Sizes) -> list[int]:
    """Return the first layer of each kind and the last layer, or every layer of a shallow model."""
    layers = sorted(map(int, plan.cache_shapes))
    firsts = {repr((plan.cache_shapes[str(n)], sizes.layer_types[n : n + 1])): n for n in reversed(layers)}
    return layers if len(layers) <= _ALL_CACHES_UP_TO else sorted({*firsts.values(), layers[-1]})


def _image_inputs(plan: Plan, stress: Stress, planner: InputPlanner) -> list[PlannedInput]:
    """Return variants of the first image input: with another picture, repeated, and split between two steps."""
    source = next((planned for planned in plan.inputs if planned.images), None)
    if source is None:
        return []
    image_token = Counter(source.ids).most_common(1)[0][0] if planner.image_token is None else planner.image_token

    def with_span(planned: PlannedInput) -> PlannedInput:
        positions = [position for position, token in enumerate(planned.ids) if token == image_token]
        planned.image_span = [positions[0], positions[-1]] if positions else None
        return planned

    def variant(name: str, group: str, text: str = "", seed: int | None = None) -> PlannedInput:
        images = [*source.images]
        if seed is not None:
            images[-1] = str(_altered(Path(images[-1]), planner.folder / f"image-{seed}.png", seed))
        changed = replace(_after(text, source), name=f"{source.name}-{name}", images=images, ids=[])
        changed = replace(changed, decode_ids=planner.filler(2)[::-1], derived=True, effort="standard", group=group)
        return with_span(planner.finalise(changed))

    if (span := with_span(source).image_span) is None:
        return []
    found = []
    if ServingPath.PREFIX in stress.paths:
        # The text fills a page, so that a cache key which ignores the image gives a hit that includes it.
        first = variant("cached", ServingPath.IMAGE_PREFIX, _words(planner, CHUNK - (span[0] + span[1]) // 2), seed=1)
        again = replace(first, name=f"{source.name}-again", repeats=first.name)
        other = variant("changed", ServingPath.IMAGE_PREFIX, _words(planner, CHUNK - (span[0] + span[1]) // 2), seed=2)
        found += [first, again, replace(other, repeats=first.name)]
    if ServingPath.CHUNKS in stress.paths:
        text = _words(planner, stress.step - (span[0] + span[1]) // 2)
        found.append(variant("chunked", ServingPath.IMAGE_CHUNKS, text, seed=3))
    room = plan.max_positions or math.inf
    return [planned for planned in found if len(planned.all_ids) + _MARGIN < room]


def _words(planner: InputPlanner, tokens: int) -> str:
    return planner.text(tokens) if tokens > 0 else ""


def _after(text: str, planned: PlannedInput) -> PlannedInput:
    """Return the input with `text` before its first image."""
    if not text:
        return planned
    if not planned.messages:
        return replace(planned, prompt=text + (planned.prompt or ""))
    messages = [dict(message) for message in planned.messages]
    for message in messages:
        if isinstance(content := message.get("content"), list) and any(p.get("type") == "image" for p in content):
            message["content"] = [{"type": "text", "text": text}, *content]
            break
    return replace(planned, messages=messages)


def _altered(original: Path, path: Path, seed: int) -> Path:
    """Write a copy of an image with the same size, in which only the lower half differs."""
    from PIL import Image, ImageOps

    with Image.open(original) as opened:
        image = ImageOps.exif_transpose(opened).convert("RGB")
    lower = (0, image.height // 2, image.width, image.height)
    image.paste(image.crop(lower).point(lambda value: (value + 64 * seed) % 256), lower)
    image.save(path)
    return path
