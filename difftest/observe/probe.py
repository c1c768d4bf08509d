"""The probe, which records one rank of an engine. An adapter's hooks tell it what the engine is doing."""

from __future__ import annotations

import inspect
import os
import pkgutil
import runpy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from difftest.checkpoint.files import headers
from difftest.errors import BadUsage, Unreadable, stop_if_exhausted
from difftest.findings import Gap, Stage
from difftest.observe import config_reads, inventory, progress, reads
from difftest.observe.alignment import TensorOwners, align, points_holding, rotary_classes
from difftest.observe.caches import CacheLayout, CacheRead, CacheRecorder
from difftest.observe.calls import OtherForwards, StreamReader, Tap
from difftest.observe.crash import crash_context, dump_when_hung, short_path
from difftest.observe.provenance import Provenance
from difftest.observe.quantised import ActivationReader, QuantisedLayers
from difftest.observe.steps import Step, snapshot
from difftest.observe.weight_files import WeightFiles
from difftest.observe.weights import Audit
from difftest.observe.wrapping import wrap, wrapped
from difftest.registry import TRACE_VARIABLE
from difftest.trace import keys, records
from difftest.trace.capture import Capture, ConfigReads, Inventory, Job, Launch, Loaded, Ready, Span
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.rounding import QuantisedCache

_STRESS_LOGIT_ROWS = 2

SettingsReader = Callable[[Any, dict[str, str], Plan], dict[str, Any]]
Layout = TypeVar("Layout", bound=CacheLayout)


@dataclass(frozen=True)
class Router:
    """An expert router: `owner.method(...)` routes for `module`, and `chosen(result)` returns the ids [tokens, k]."""

    module: str
    owner: Any
    method: str
    chosen: Callable[[Any], torch.Tensor | None]


@dataclass(frozen=True)
class Scheduled:
    """One request of a batch. Requests occupy consecutive rows, in order."""

    request: str
    end: int
    """The request's length after this step."""
    ids: list[int]
    slot: int
    parents: list[int] | None = None
    """In a verify step, the tree of its rows. `end` then counts every row."""


class Probe:
    """The recorder for one rank. docs/adding-an-engine.md lists the calls that an engine's hooks must make."""

    def __init__(
        self, rank: int, settings: SettingsReader, stream: StreamReader = lambda output, arguments: None
    ) -> None:
        self.rank = rank
        self.root = Path(os.environ[TRACE_VARIABLE])
        self.launch = records.read(self.root / "launch.json", Launch)
        self.step: Step | None = None
        self.routers: list[Router] = []
        self.unseen_outputs: dict[str, str] = {}
        """A module -> why the ranks that run a request do not hold its output."""
        self.experts: dict[str, Callable[[], list[int]]] = {}
        """A module that holds experts -> a function that returns the slot in which this rank runs each, or -1."""
        self.other_forwards: OtherForwards = {}
        self._blind: dict[str, str] = {}
        """The engine's module -> why its output cannot be held to the rounding baseline."""
        self.activations: ActivationReader = lambda layer, suggested: suggested
        """The engine's answer to how a quantised layer rounds its input. Its hooks set this before `ready`."""
        self._quantised: QuantisedLayers | None = None
        self._quantised_caches: list[QuantisedCache] = []
        self.tensor_owners = TensorOwners({})
        self.model: Any = None
        self._settings, self._stream = settings, stream
        self._first_request_in_slot: dict[int, str] = {}
        self._inventory = Inventory()
        self._job: Job | None = None
        self._hooks = ExitStack()
        """The hooks of the current job."""
        self._config_keys: set[str] = set()
        self._config_keys_written = 0
        if not self.launch.served:
            config_reads.record(self._config_keys, config_reads.in_engine)
        torch.set_num_threads(self.launch.threads)
        dump_when_hung()

    @contextmanager
    def loading(self, model: torch.nn.Module, implementation: str) -> Iterator[None]:
        """Track the weights that are copied into `model` in this block, then apply the case's patch.

        The block must end before the engine repacks any weights.
        """
        self.model = crash_context.model = model
        loaded = Loaded(
            rank=self.rank,
            model_class=type(model).__name__,
            model_file=short_path(inspect.getfile(type(model))),
            implementation=implementation,
            rotary=rotary_classes(model.modules()) if hasattr(model, "modules") else [],
        )
        path = self.root / f"loaded-{self.rank}.json"
        records.write(path, loaded)
        if self.launch.served:
            yield
            apply_patch(self.launch.patch, model)
            return
        provenance, files = Provenance(model), WeightFiles(Path(self.launch.model))

        counted = partial(progress.counted, "loading", total=len(headers(Path(self.launch.model))))

        def load_weights(original: Callable[..., Any], weights: Any, *args: Any, **kwargs: Any) -> Any:
            with provenance.watching():
                return original(provenance.follow(files.follow(counted(weights))), *args, **kwargs)

        if hasattr(model, "load_weights"):
            with wrapped(model, "load_weights", load_weights):
                yield
        else:
            yield
        crash_context.tensor = None
        loaded.files = files.record()
        audit = Audit(model, provenance, getattr(torch, self.launch.dtype))
        if audit.arrivals:
            loaded.arrivals, loaded.unwritten = audit.arrivals, audit.unwritten
            self.tensor_owners = TensorOwners({name: arrival.parameters for name, arrival in audit.arrivals.items()})
        elif self.launch.default_loader_root is not None:
            ranks = Capture(Path(self.launch.default_loader_root)).loaded()
            known = [item for other in ranks if other.rank == self.rank for item in (other.arrivals or {}).items()]
            self.tensor_owners = TensorOwners({name: arrival.parameters for name, arrival in known})
        names = {id(module): name for name, module in model.named_modules()}
        crash_context.tensors_of = lambda module: sorted(self.tensor_owners.tensors.get(names.get(id(module), ""), ()))
        if self.launch.inventory and self.launch.default_loader_root is None:
            self._inventory.attributes = inventory.attributes(model)
        try:
            apply_patch(self.launch.patch, model)
            audit.verify()
            audit.changed.write(self.root, self.rank)
        finally:
            records.write(path, loaded)

    def ready(self, device: str, substitutes: list[str] | None, open_caches: Callable[[], Layout]) -> Layout | None:
        """Record the device and the cache shapes, and return the cache reader, or None if the caches are unreadable.

        Call this once the caches are allocated, so that their shapes are recorded even if the first step crashes.
        `substitutes` is None outside the CPU route.
        """
        ready, caches = Ready(rank=self.rank, device=device, substitutes=substitutes or []), None
        self._quantised = QuantisedLayers(self.model, self.activations)
        self._blind |= self._quantised.blind
        try:
            caches = open_caches()
            ready.caches, ready.attention_backend, ready.gaps = caches.shapes, caches.backend, caches.gaps
            self._blind |= caches.blind
            self._quantised_caches = caches.quantised
        except Unreadable as error:
            ready.gaps.append(Gap(stage=Stage.CACHE, reason=str(error)))
        if self.launch.inventory:
            for name, found in inventory.attributes(self.model).items():
                self._inventory.attributes[name] = sorted({*found, *self._inventory.attributes.get(name, ())})
            self._take_inventory()
        records.write(self.root / f"ready-{self.rank}.json", ready)
        return caches

    @contextmanager
    def flushing(self) -> Iterator[None]:
        """Write the step's tensors to disk when the block ends, even if it raises."""
        try:
            yield
        finally:
            if self.step is not None:
                self.step.flush()

    def begin(self, batch: list[Scheduled]) -> None:
        """Start recording a step, unless the batch is empty or has a request that difftest did not send."""
        self.end()
        if not batch or not all(self._input_of(item.request) for item in batch):
            return
        assert self._job is not None
        spans, row = [], 0
        for item in batch:
            name = self._job.requests[item.request]
            used = self._first_request_in_slot.setdefault(item.slot, item.request) != item.request
            spans.append(Span(input=name, row=row, start=item.end - len(item.ids), ids=item.ids, used_slot=used))
            spans[-1].parents = item.parents
            row += len(item.ids)
        self.step = Step(Path(self._job.folder, "steps", f"{self.rank:03}-{self._steps:06}"), spans, row)
        self.step.flush()
        self._steps += 1
        self._positions.step((item.request, item.end) for item in batch)
        first = spans[0]
        crash_context.during, crash_context.input, crash_context.position = "run", first.input, first.start
        crash_context.phase = "decode" if first.start >= len(self._inputs[first.input].ids) else "prefill"

    def end(self) -> None:
        if self.step is not None:
            self.step.flush()
            if self.launch.inventory:
                self._take_inventory()
            if len(self._config_keys) > self._config_keys_written:  # some keys are read only in a step
                self._config_keys_written = len(self._config_keys)
                records.write(self.root / f"config-reads-{self.rank}.json", ConfigReads(keys=sorted(self._config_keys)))
        self.step = None

    def record_logits(self, compute: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        """Record the logits of up to `Plan.logit_rows` rows of each request.

        `compute(rows)` returns [rows, vocabulary]. It may run a collective, so every rank must call this method.
        """
        assert self.step is not None
        most = [_STRESS_LOGIT_ROWS if self._inputs[s.input].group else self._plan.logit_rows for s in self.step.spans]
        step, self.step = self.step, None  # the extra calls of the head must not be recorded
        try:
            wanted = torch.cat([s.row + _spread(len(s.ids), n) for s, n in zip(step.spans, most, strict=True)])
            with step.reading(Stage.LOGITS):
                slices = [snapshot(logits) for rows in wanted.split(64) if (logits := compute(rows)) is not None]
                if slices:
                    step.add(keys.ALL_LOGITS, torch.cat(slices))
                    step.add(keys.rows(keys.ALL_LOGITS), wanted)
        finally:
            self.step = step

    def record_sampled(self, logits: torch.Tensor | None) -> None:
        """Record the sampler's input, one row per request and draft. Call this before the sampler modifies it."""
        spans = self.step.spans if self.step is not None else []
        rows = [s.row + row for s in spans for row in range(0 if s.parents else len(s.ids) - 1, len(s.ids))]
        if self.step is not None and logits is not None and len(logits) >= len(rows):
            self.step.add(keys.SAMPLED_LOGITS, snapshot(logits[: len(rows)]))
            self.step.add(keys.rows(keys.SAMPLED_LOGITS), torch.tensor(rows))
            self.step.flush()

    def record_positions(self, positions: torch.Tensor | None) -> None:
        """Record a step's M-RoPE positions, [3, tokens], if one of its requests has a video."""
        step = self.step
        if (
            step
            and positions is not None
            and positions.ndim == 2
            and any(self._inputs[s.input].videos for s in step.spans)
        ):
            step.add(keys.POSITIONS, snapshot(step.own_rows(positions.T)))

    def record_caches(self, read: Callable[[int], Iterable[CacheRead]]) -> None:
        """Record the caches. `read(i)` yields what they hold for the step's request `i`."""
        assert self.step is not None
        for index, span in enumerate(self.step.spans):
            with self.step.reading(Stage.CACHE):
                self._caches.record(self.step, index, filter(partial(self._is_wanted, span), read(index)))
            if span.start + len(span.ids) >= len(self._inputs[span.input].all_ids):
                self._caches.forget(span.input)
        self.step.flush()

    def record_committed_states(self, read: Callable[[int], Iterable[CacheRead]]) -> None:
        """Record the states that each request of a verify step starts from. Call this before the model runs.

        After a verify step, an engine holds a state for each draft until it knows which one to keep.
        """
        assert self.step is not None
        for index, span in enumerate(self.step.spans):
            if span.parents is not None and span.start:
                with self.step.reading(Stage.CACHE):
                    self._caches.record(self.step, index, filter(partial(self._is_wanted, span), read(index)))

    def planned(self, request: str) -> PlannedInput | None:
        """Return the input of a request of the current job, or None for any other request."""
        return self._inputs[self._job.requests[request]] if self._job and request in self._job.requests else None

    def number_of(self, request: str) -> int:
        """Return the index in the plan of a request's input."""
        assert self._job is not None
        return [*self._inputs].index(self._job.requests[request])

    def wants_layer(self, span: Span, layer: int) -> bool:
        """Return whether this request's cache in `layer` is recorded, so that an adapter need not read the others."""
        stress = self._plan.stress
        return not (stress and self._inputs[span.input].group) or layer in stress.cache_layers

    def _is_wanted(self, span: Span, read: CacheRead) -> bool:
        left_out = self._left_out and self._plan.cache_point(read.layer, read.kind) in self._left_out
        return not left_out and self.wants_layer(span, read.layer)

    def _take_inventory(self) -> None:
        if inventory.add_tensors(self._inventory, self.model):
            records.write(self.root / f"inventory-{self.rank}.json", self._inventory)

    def _input_of(self, request: str) -> str | None:
        path = self.root / "job.json"
        if (self._job is None or request not in self._job.requests) and path.exists():
            job = records.read(path, Job)
            if request in job.requests:
                self._start_job(job)
        return None if self._job is None else self._job.requests.get(request)

    def _start_job(self, job: Job) -> None:
        """Start a new job: align the model with the job's plan, and replace the previous job's hooks."""
        plan = records.read(Path(job.plan), Plan)
        self._job, self._steps, self._caches = job, 0, CacheRecorder()
        self._plan, self._left_out = plan, set(plan.left_out)
        self._inputs = {planned.name: planned for planned in plan.inputs}
        self._positions = progress.Positions(sum(len(planned.all_ids) for planned in plan.inputs))
        self._hooks.close()
        aligned = align(self.model, self.tensor_owners, plan)
        aligned.blind = {point: why for name, why in self._blind.items() for point in points_holding(name, aligned)}
        aligned.kernels = self._quantised.kernels(self.tensor_owners.tensors, plan) if self._quantised else []
        aligned.quantised_caches = self._quantised_caches
        aligned.settings = self._settings(self.model, aligned.modules, plan)
        for name, slots in self.experts.items() if self.launch.parallel.expert > 1 else ():
            with suppress(Unreadable):  # the judge lists the gap
                aligned.experts |= {point: slots() for point in points_holding(name, aligned)}
        records.write(Path(job.folder, f"aligned-{self.rank}.json"), aligned)

        points = {point.name: point for point in plan.points}
        for name, module in (item for item in aligned.modules.items() if item[0] not in self._left_out):
            point = points.get(name) or Point(name=name, kind="block")
            tap = Tap(point, self.model.get_submodule(module), lambda: self.step, self._stream)
            tap.unseen_output = self.unseen_outputs.get(module)
            tap.install(self._hooks, self.other_forwards)
        for router in self.routers:
            for name in points_holding(router.module, aligned):
                self._hooks.callback(wrap(router.owner, router.method, partial(self._record_choice, name, router)))
        if job.extension is not None:
            arguments = dict(job.extension)
            self._hooks.callback(pkgutil.resolve_name(arguments.pop("function"))(self, plan, aligned, **arguments))

    def _record_choice(self, point: str, router: Router, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self.step is not None and (chosen := router.chosen(result)) is not None and len(chosen) >= self.step.rows:
            self.step.add(keys.join(point, keys.EXPERTS, 0), snapshot(self.step.own_rows(chosen)))
        return result


def apply_patch(patch: str | None, model: torch.nn.Module) -> None:
    """Load a case's patch, given as ``FILE:FUNCTION``, and call it on `model`."""
    if patch is None:
        return
    reads.note_from_now_on()
    file, _, name = patch.rpartition(":")
    try:
        function = runpy.run_path(file, run_name="difftest_patch")[name]
        inspect.signature(function).bind(model)
    except Exception as error:
        stop_if_exhausted(error)
        raise BadUsage(f"The patch {patch} cannot be loaded: {type(error).__name__}: {error}") from error
    with torch.no_grad():
        function(model)


def _spread(count: int, most: int) -> torch.Tensor:
    """Return up to `most` evenly spaced indices below `count`."""
    return torch.arange(count) if count <= most else torch.linspace(0, count - 1, most).long()
