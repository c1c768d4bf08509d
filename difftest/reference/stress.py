"""The stress workload: the requests that `effort: standard` adds, sized by the limits of the started engine.

The case's inputs keep their order, and the stress requests go between and beside them:

1. The first input, alone.
2. A prompt that stays in the prefix cache until it is evicted.
3. A long prompt, placed so that a step ends inside one of the case's inputs, and the rest of those inputs.
4. A prompt for the prefix cache, then prompts that continue it or only look like it.
5. A wide batch that decodes across pages, under memory pressure, with an abort.
6. The evicted prompt again, and a one-token prompt in a used slot.
7. At `effort: deep`, seeded random schedules.

Two requests share a prefix only where that is the point, so that the replay knows which one filled the cache.
"""

from __future__ import annotations

import math
import random
from dataclasses import replace
from typing import Any

from difftest.findings import Gap, Stage
from difftest.reference import lora_workload
from difftest.reference.workload import CHUNK, CROSSES_A_CHUNK
from difftest.trace.paths import ServingPath
from difftest.trace.plan import NO_SALT, EngineLimits, Plan, PlannedInput

LEAST_LENGTH = 128
"""The workload needs room for requests of this many tokens."""
_USUAL_PAGE = 16
"""Smaller pages are treated as this size, since kernels tile their keys in blocks that are at least as long."""
_WIDE_DECODE = 3
_WIDE_PROMPTS = (-1, 3, 0, 5, -2, 2, 0)
"""The prompt lengths that repeat through the wide batch. Up to 0, a length counts back from the end of a page.

The period is a prime, so that two rows which a kernel's tiling confuses do not hold the same request.
"""
_WIDE_TOKENS = 640
"""With large pages, only as many requests of the wide batch cross a page as fit in this many tokens."""
_RANDOM_ROUNDS, _RANDOM_REQUESTS, _RANDOM_LONGEST = 6, 24, 400


def with_stress(plan: Plan, limits: EngineLimits) -> Plan:
    """Return the plan with the stress requests among its inputs."""
    if plan.stress is None or plan.stress.limits is not None:
        return plan
    longest = min(plan.stress.longest, (limits.pool or 1 << 30) - 2 * max(limits.page, _USUAL_PAGE))
    if longest < LEAST_LENGTH + plan.stress.shortest:
        reason = f"The stress workload did not run: the engine's KV cache holds only {limits.pool} tokens."
        return replace(plan, stress=None, gaps=[*plan.gaps, Gap(stage=Stage.ACTIVATIONS, reason=reason)])
    plan = replace(plan, stress=replace(plan.stress, longest=longest))
    plan = _Builder(plan, limits).build()
    return lora_workload.spread(plan) if plan.adapters else plan


class _Builder:
    def __init__(self, plan: Plan, limits: EngineLimits) -> None:
        assert plan.stress is not None
        self._plan, self._stress, self._limits = plan, plan.stress, limits
        self._page = max(limits.page, _USUAL_PAGE)
        self._names = {planned.name for planned in plan.inputs}
        self._first_tokens = [*plan.stress.tokens]
        self._paths = [*plan.paths]
        self._gaps = [*plan.gaps]

    def build(self) -> Plan:
        plan, wanted = self._plan, self._stress.paths
        batches = ServingPath.BATCH in wanted and self._limits.batch > 1
        text = [planned for planned in plan.inputs if not planned.media]
        by_round = [[p for p in text if p.round == number] for number in sorted({p.round for p in text})]
        closing = [p for p in by_round[-1] if p.derived and len(p.ids) == 1] if by_round else []
        rounds = [[planned for planned in inputs if planned not in closing] for inputs in by_round]

        source = self._prefix_source() if ServingPath.PREFIX in wanted and self._limits.prefix_cache else None
        oldest = [self._cached("oldest-prompt", self._page)] if source and batches else []
        ahead = [self._long()] if ServingPath.CHUNKS in wanted else []
        if batches and len(rounds) > 1:
            rounds[1] = self._behind(ahead, rounds[1])
        else:
            rounds += [[planned] for planned in ahead]
        if source is not None:
            others = self._look_alikes(source)
            if batches:
                rounds[2:3] = [[*(rounds[2] if len(rounds) > 2 else ()), source]]
            rounds += [others] if batches else [[planned] for planned in (source, *others)]
        if batches:
            rounds += self._with_drafts(self._wide())
        for evicted in oldest:
            self._paths.append(ServingPath.EVICTION)
            closing.append(self._sharing("after-eviction", ServingPath.EVICTION, evicted.all_ids, evicted))
        rounds = [*rounds[:1], oldest, *rounds[1:], closing]
        if plan.effort == "deep" and batches:
            rounds += self._random_rounds()

        # The case's inputs stay first in the list, so that findings prefer them.
        numbered = {p.name: replace(p, round=n, turn=turn) for n, ps in enumerate(rounds) for turn, p in enumerate(ps)}
        inputs = [numbered.pop(planned.name, planned) for planned in plan.inputs]
        inputs += [*numbered.values(), *self._images()]
        stress = replace(self._stress, limits=self._limits, images=[])
        return replace(plan, inputs=inputs, stress=stress, paths=[*dict.fromkeys(self._paths)], gaps=self._gaps)

    def _draw(self, seed: str, count: int) -> list[int]:
        """Return ids that depend only on `seed`, so that the engines of a case share the reference's passes."""
        return random.Random(seed).choices(self._stress.tokens, k=count)

    def _unshared(self, seed: str, count: int) -> list[int]:
        """Return a prompt that has no prefix in common with any other from this method."""
        self._first_tokens.append(self._first_tokens.pop(0))
        return [self._first_tokens[-1], *self._draw(seed, count - 1)]

    def _input(self, name: str, group: str, ids: list[int], decode: int = 2, **more: Any) -> PlannedInput:
        while name in self._names:
            name += "+"
        self._names.add(name)
        fields: dict[str, Any] = {"decode_ids": self._draw(f"after {name}", decode), "effort": "standard"} | more
        return PlannedInput(name=name, ids=ids, derived=True, group=group, **fields)

    def _sharing(self, name: str, group: str, start: list[int], source: PlannedInput) -> PlannedInput:
        ids = start + self._draw(name, 5)
        return self._input(name, group, ids, repeats=source.name, tenant=source.tenant)

    def _long(self) -> PlannedInput:
        return self._input("longest", "long", self._draw("longest", self._stress.longest - 3), decode=3)

    def _behind(self, ahead: list[PlannedInput], inputs: list[PlannedInput]) -> list[PlannedInput]:
        """Order a round so that one of the case's `inputs` is prefilled in chunks, as it is at `effort: quick`."""
        step, chunked = self._limits.step, [p for p in inputs if len(p.ids) >= CROSSES_A_CHUNK][:1]
        if step and chunked and len(chunked[0].ids) <= step:
            padding = (-CHUNK - sum(len(planned.ids) for planned in ahead)) % step
            for start in range(0, padding, self._stress.longest):
                count = max(min(padding - start, self._stress.longest), self._stress.shortest + 1)
                ahead = [*ahead, self._input("padding", "long", self._draw("padding", count), decode=0)]
        return [*ahead, *chunked, *(planned for planned in inputs if planned not in chunked)]

    def _prefix_source(self) -> PlannedInput | None:
        """Return a prompt that fills a few pages of the prefix cache, or None if a page is too long for the model."""
        if self._page * math.ceil(max(CHUNK, self._stress.shortest) / self._page) + 16 > self._stress.longest:
            reason = f"The stress workload has no prefix-cache hit: a page holds {self._page} tokens."
            self._gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=reason))
            return None
        self._paths += [ServingPath.PREFIX, ServingPath.LOOK_ALIKE]
        return self._cached("cached-prompt", CHUNK)

    def _cached(self, name: str, least: int) -> PlannedInput:
        length = self._page * math.ceil(max(least, self._stress.shortest) / self._page) + 2
        return self._input(name, "source", self._unshared(name, length), decode=1, tenant=NO_SALT)

    def _look_alikes(self, source: PlannedInput) -> list[PlannedInput]:
        """Return a request that must hit the cache that `source` filled, and some that must not, or only in part."""
        ids, page = source.ids, self._page
        # An engine may keep a recurrent state only for the end of a request, so this one continues it as a chat would.
        found = [self._sharing("next-turn", ServingPath.PREFIX, source.all_ids, source)]
        short = max(page, self._stress.shortest)
        starts = {
            "other-tokens": self._unshared("other", short),
            "other-first-token": self._unshared("", 1) + ids[1 : max(2 * page, short)],
        }
        if not self._plan.has_state and len(ids) > 2 * page > self._stress.shortest:
            other = next(token for token in self._stress.tokens if token != ids[2 * page - 1])
            starts["other-token-at-page-end"] = [*ids[: 2 * page - 1], other]
            shifted = ids[page : 2 * page]
            if shifted[0] not in (ids[0], *(start[0] for start in starts.values())):
                starts["second-page-first"] = shifted
        return found + [self._sharing(name, ServingPath.LOOK_ALIKE, start, source) for name, start in starts.items()]

    def _wide(self) -> list[PlannedInput]:
        """Return a full batch of short requests, of which about half open a new page in decode."""
        page, shortest, count = self._page, self._stress.shortest, min(self._limits.batch, self._stress.batch)
        page_end = page * math.ceil((shortest + 3) / page)
        crossing = count if page == _USUAL_PAGE else max(2, _WIDE_TOKENS // page_end)
        crossing *= page_end + 8 <= self._stress.longest
        found = []
        for index in range(count):
            kind = index % len(_WIDE_PROMPTS)
            crosses = _WIDE_PROMPTS[kind] <= 0 and crossing > 0
            crossing -= crosses
            length = page_end + _WIDE_PROMPTS[kind] if crosses else shortest + (abs(_WIDE_PROMPTS[kind]) or 4) + 1
            ids = self._draw(f"wide {kind}", length + _WIDE_DECODE)
            found.append(self._input(f"wide-{index}", ServingPath.WIDE, ids[:length], decode_ids=ids[length:]))

        def pages(tokens: int) -> int:
            return math.ceil(tokens / self._limits.page)

        at_first, at_last = (sum(pages(len(p.ids) + more) for p in found) for more in (0, _WIDE_DECODE))
        found[-1].spare_pages = at_first + (at_last - at_first) // 3 + (count < 4)
        if count > 3:
            found[3].abort_after = 2
        self._paths += [ServingPath.WIDE, ServingPath.NEW_PAGE, ServingPath.PREEMPTION, ServingPath.ABORT]
        self._paths += [ServingPath.MIXED] * self._limits.mixes
        return found

    def _with_drafts(self, wide: list[PlannedInput]) -> list[list[PlannedInput]]:
        """Return the wide batch, and under speculation a second round that takes over its memory pressure.

        Drafts take their pages in the first step, so the end of the wide batch would wait, and none be preempted.
        """
        ahead, size = 2 * self._limits.drafts + 2, self._limits.page
        page_end = size * math.ceil((self._stress.shortest + ahead + 1) / size)
        if not self._limits.drafts or self._plan.has_state or page_end + 8 > self._stress.longest:
            return [wide]
        prompts = [self._draw(f"pressed {index}", page_end - ahead) for index in range(min(3, self._limits.batch))]
        pressed = [self._input(f"pressed-{n}", ServingPath.PREEMPTION, ids, ahead + 3) for n, ids in enumerate(prompts)]
        wide[-1].spare_pages, pressed[-1].spare_pages = None, len(pressed) * page_end // size
        return [wide, pressed]

    def _images(self) -> list[PlannedInput]:
        needs = {ServingPath.IMAGE_CHUNKS: self._limits.step, ServingPath.IMAGE_PREFIX: self._limits.prefix_cache}
        images = [planned for planned in self._stress.images if needs.get(ServingPath(planned.group or ""))]
        self._paths += [planned.group for planned in images if planned.group]
        chunked = [p.name for p in images if p.group == ServingPath.IMAGE_CHUNKS and not self._limits.chunks_alone]
        ids = self._draw("beside", self._stress.shortest + 3)
        return images + [self._input("beside-image", "beside", ids, beside=name) for name in chunked]

    def _random_rounds(self) -> list[list[PlannedInput]]:
        """Return rounds of random requests. Some continue a request of the round before, and some are aborted."""
        draw, rounds, open_ended = random.Random(0), [], list[PlannedInput]()
        shortest, longest = self._stress.shortest + 1, min(self._stress.longest - 24, _RANDOM_LONGEST)
        for number in range(_RANDOM_ROUNDS):
            inputs = []
            for index in range(_RANDOM_REQUESTS):
                name = f"random-{number}-{index}"
                length = round(shortest * (longest / shortest) ** draw.random())  # as many short prompts as long ones
                ids, more = self._draw(name, length), dict[str, Any](tenant=name, effort="deep")
                if open_ended and draw.random() < 0.4:
                    earlier = open_ended.pop(draw.randrange(len(open_ended)))
                    ids = (earlier.all_ids + ids)[: max(longest, len(earlier.all_ids) + 1)]
                    more |= {"repeats": earlier.name, "tenant": earlier.tenant}
                elif draw.random() < 0.1:
                    more["abort_after"] = draw.randint(1, 4)
                inputs.append(self._input(name, f"random-{number}", ids, draw.randint(0, 20), **more))
            needed = sorted(math.ceil(len(planned.all_ids) / self._limits.page) + 1 for planned in inputs)
            max(inputs, key=lambda planned: len(planned.decode_ids or ())).spare_pages = sum(needed[-3:])
            open_ended = [p for p in inputs if p.abort_after is None and len(p.all_ids) < longest]
            rounds.append(inputs)
        return rounds
