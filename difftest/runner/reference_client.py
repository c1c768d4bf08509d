"""The driver's handle on the reference for one case and dtype: the checkpoint, its check, the plan and the replays."""

from __future__ import annotations

import math
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from difftest.case import Case, Input, Setup, Tiny
from difftest.case.media import as_files
from difftest.case.speculation import most_draft_tokens
from difftest.checkpoint.files import fetch, local_folder, read_config, stored_dtype
from difftest.checkpoint.schemes import quantization_config
from difftest.checkpoint.task import task_of
from difftest.checkpoint.truncate import first_layers
from difftest.environments import devices
from difftest.errors import CouldNotTest
from difftest.findings import Finding, Gap
from difftest.observe import reads
from difftest.registry import REFERENCE_JOBS
from difftest.runner import second_checkpoint, unsupported
from difftest.runner.adapters import CaseAdapters
from difftest.runner.model_arguments import ModelArguments
from difftest.runner.process.session import JobFailed, Session
from difftest.runner.resources import Resources, threads
from difftest.trace import records
from difftest.trace.budget import in_gigabytes
from difftest.trace.capture import Capture
from difftest.trace.lora import LoraAdapter
from difftest.trace.plan import Plan, PlannedInput, PlanRequest
from difftest.trace.replay import Replay
from difftest.trace.rollouts import SAMPLER, TRAINER, Formula, Logged, Rollout

_DEFAULT = Setup(name="reference", engine="hf")
_REPORT_DISK_FROM_BYTES = 10**9
_MIN_TIMEOUT_SECONDS = 900
"""How long the reference may go without progress, at least. A case's `timeout` is meant for an engine."""


class ReferenceClient:
    """The reference that all engines of a run share. If `prepare` fails, only some attributes are filled in."""

    def __init__(self, resources: Resources, case: Case, dtype: str | None, label: str = "") -> None:
        """`label` tells the log from that of another reference of the same case and dtype."""
        self.model_arguments, self._label = ModelArguments.shared(case), label
        self.case, self.asked_dtype, self.dtype = case, dtype, dtype
        self.findings: list[Finding] = []
        self.gaps: list[Gap] = []
        self.notes: list[str] = []
        self.checked = 0
        self.revision: str | None = None
        self.peer_ids: dict[str, list[int]] = {}
        self.opened_files: set[str] = set()
        """The result of `reads` so far, including the files of an engine that ran as the reference."""
        self.folders: dict[str, Path] = {}
        """The local or downloaded folders of the ``checkpoint`` and its ``original``. Tiny models are not listed."""
        self.adapters = CaseAdapters(case)
        self.reload: second_checkpoint.Checkpoints | None = None
        self.prepared = False
        self.failure: CouldNotTest | None = None
        self.setup = transformers_for(case)
        self._resources = resources
        self._open, self._lock = ExitStack(), threading.RLock()
        self._session: Session | None = None

    @property
    def id(self) -> str:
        return self.case.run_id(self.dtype)

    @property
    def plan_file(self) -> Path:
        return self.scratch / "plan.json"

    @cached_property
    def scratch(self) -> Path:
        return self._resources.scratch.new()

    @cached_property
    def _log(self) -> Path:
        return self._resources.log(f"{self.case.name}-{self.asked_dtype or 'default'}", f"reference{self._label}")

    def locate(self) -> None:
        """Fill in `folders`, downloading from the hub where needed."""
        case = self.case
        others = (("original", self.setup.model, None), ("reload", case.reload, None))
        for name, model, revision in (("checkpoint", case.model, case.revision), *others):
            if isinstance(model, str) and name not in self.folders:
                if remote := local_folder(model) is None:
                    self._resources.progress(f"{self.id}: fetching {model}")
                get = self.adapters.fetch_base if name == "checkpoint" else fetch
                self.folders[name] = get(model, revision, layers=case.layers)
                if remote and name == "checkpoint":
                    self.revision = self.folders[name].name  # a snapshot folder is named after its commit
        if case.speculative and case.speculative.model and "drafter" not in self.folders:
            self.folders["drafter"] = fetch(case.speculative.model)
        self.adapters.locate()

    def size_on_disk(self) -> int:
        files = (path for folder in self.folders.values() for path in folder.glob("*") if path.is_file())
        return sum(path.stat().st_size for path in files)

    def reads(self) -> set[str]:
        """Return the files that were opened after the reference's patch was loaded."""
        self.opened_files |= reads.noted(self._log)
        return self.opened_files

    def prepare(self) -> None:
        """Build or truncate the checkpoint if needed, check its files, and run the reference pass to get the plan."""
        case, setup = self.case, self.setup
        self.locate()
        self.checkpoint = self._on_disk(case.model, "checkpoint")
        if case.reload is not None:
            second_checkpoint.refuse_case(case)
            prepare = second_checkpoint.Checkpoints.prepare
            self.reload = prepare(case, self.checkpoint, self._on_disk, self.call, self.scratch)
            self.checkpoint = self.reload.updated
        original = setup.model and self._on_disk(setup.model, "original")
        overlay = self.model_arguments.overlay
        self.as_configured = overlay.write(self.checkpoint, self.scratch / "as-configured")
        """The checkpoint with the arguments that change the model written into its files."""
        original = original and overlay.write(original, self.scratch / "original-as-configured")
        self._check(original or None)
        self.config = read_config(self.as_configured)
        self.dtype, task = self.dtype or self._default_dtype(), case.task or task_of(self.as_configured)
        unsupported.refuse_with_task(case, task)

        self._resources.progress(f"{self.id}: reference pass")
        folder = original or self.as_configured
        inputs = case.inputs and [_planned(item, self.scratch / f"input-{n}") for n, item in enumerate(case.inputs)]
        request = PlanRequest(
            checkpoint=str(self.checkpoint),
            reference=str(folder),
            dtype=self.dtype,
            task=task,
            args=setup.args,
            patch=setup.patch,
            trust_remote_code=case.trust_remote_code,
            template_defaults=self.model_arguments.template_defaults,
            modalities=None if case.modalities is None else list(case.modalities),
            inputs=inputs or None,
            rollouts=[_rollout(given) for given in case.inputs or () if given.logprobs],
            decode_steps=case.decode_steps,
            draft_tokens=most_draft_tokens(case),
            effort=case.effort,
            max_positions=shortest_context(case),
            peer=setup is not case.reference,
            paths=list(case.paths),
            threads=threads(setup),
            adapters=self._prepared_adapters(),
            ranks=case.captured_copies,
            disk_budget=round(case.disk_budget * 1e9),
        )
        if quantization_config(read_config(folder)):
            try:
                request.reference = self.call("dequantise", folder=folder, out=self.scratch / "floats") or str(folder)
            except CouldNotTest as error:
                request.unsound = str(error)
        records.write(self.scratch / "plan-request.json", request)
        self.call("plan", folder=self.scratch)
        self.plan = replace(records.read(self.plan_file, Plan), other_weights=bool(original))
        if self.reload is not None:
            self.reload.compare(self.plan, self.call)
        if self.plan.disk_bytes >= _REPORT_DISK_FROM_BYTES:
            self._resources.progress(f"{self.id}: each engine needs about {in_gigabytes(self.plan.disk_bytes)} of disk")

    @contextmanager
    def at_quick_effort(self) -> Iterator[None]:
        """Leave the stress workload and the output stage's own requests out of the runs inside this context."""
        whole, self.plan = self.plan, replace(self.plan, effort="quick", stress=None)
        records.write(self.plan_file, self.plan)
        try:
            yield
        finally:
            self.plan = whole
            if self.plan_file.exists():  # a run that fails closes the reference
                records.write(self.plan_file, whole)

    def plan_of(self, capture: Capture) -> Path:
        """Return the plan that a main run followed: the one with that engine's stress workload, or the case's."""
        return capture.plan_file if capture.plan_file.exists() else self.plan_file

    def replay(self, capture: Capture, released: Collection[str] = (), plan_file: Path | None = None) -> Replay:
        """Replay `capture`. At the `released` ``point|side`` keys, the reference keeps its own value."""
        where = {"plan": plan_file or self.plan_file, "root": capture.root, "job": capture.job}
        self.call("measure", folder=self.scratch, released=sorted(released), **where)
        return records.read(capture.folder / "replay.json", Replay)

    def release_gpu(self) -> None:
        """End the session if it holds a GPU. On a CPU, the models stay loaded for the next replay."""
        if devices.gpu_count(self.setup.env):
            self._end_session()

    def close(self) -> None:
        self._end_session()
        if "scratch" in vars(self):
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _default_dtype(self) -> str:
        """Return the checkpoint's dtype. On a GPU, narrow float32, as the engines do by default."""
        stored = stored_dtype(self.checkpoint)
        if stored != "float32" or not any(devices.gpu_count(setup.env) for setup in self.case.candidates):
            return stored
        self.notes.append("The checkpoint is float32, which few GPU kernels take, so difftest set dtype to bfloat16.")
        return "bfloat16"

    def _on_disk(self, model: str | Tiny, name: str) -> Path:
        layers = self.case.layers
        if isinstance(model, Tiny):
            self._resources.progress(f"{self.id}: building a tiny {model.tiny}")
            folder = self.scratch / f"tiny-{name}"
            self.call("build_tiny", model_type=model.tiny, config=model.config, out=folder, task=self.case.task)
        else:
            folder = self.folders[name]
        return folder if layers is None else first_layers(folder, layers, self.scratch / name)

    def _prepared_adapters(self) -> list[LoraAdapter]:
        try:
            return self.adapters.prepare(self.call, self.checkpoint, self.scratch)
        finally:
            self.findings += self.adapters.findings
            self.gaps += self.adapters.gaps
            self.checked += self.adapters.checked

    def _check(self, original: Path | None) -> None:
        self._resources.progress(f"{self.id}: checking the files")
        options = {"modalities": self.case.modalities, "trust_remote_code": self.case.trust_remote_code}
        found = self.call("check", model=self.as_configured, reference_model=original, **options)
        self.findings = records.build(list[Finding], found["findings"])
        self.gaps, self.checked = records.build(list[Gap], found["gaps"]), found["checked"]

    def call(self, job: str, /, **arguments: Any) -> Any:
        """Run a function in the reference's interpreter: ``module:name``, or a name in `reference.jobs`."""
        with self._lock:
            if self._session is None:
                self._session = self._open.enter_context(self._resources.session(self.setup, self._log))
                self._session.show = lambda line: self._resources.progress(f"{self.id}: {line}")
            self._session.limit(max(_MIN_TIMEOUT_SECONDS, self.case.timeout))
            try:
                return self._session.call(job if ":" in job else f"{REFERENCE_JOBS}:{job}", **arguments)
            except JobFailed as failure:
                self._end_session()
                crash = failure.crash
                if crash.kind == "could-not-test" and crash.frame is None:
                    raise CouldNotTest(crash.exception) from None
                where = f" ({crash.frame})" if crash.frame else ""
                raise CouldNotTest(f"The reference failed: {crash.exception}{where}. See {self._log}") from None

    def _end_session(self) -> None:
        with self._lock:
            session, self._session = self._session, None
            self._open.close()
            if session is not None:
                self.opened_files |= reads.take(self._log)


def transformers_for(case: Case) -> Setup:
    """Return the transformers setup that plans and measures: the default one if an engine is the reference."""
    return case.reference if case.reference.engine == "hf" else _DEFAULT


def shortest_context(case: Case) -> int | None:
    """Return the smallest context length that any setup's args set, or None."""
    lengths = (setup.argument("context_length") for setup in (*case.candidates, case.reference))
    return min(filter(None, lengths), default=None)


def _rollout(given: Input) -> Rollout:
    logged = {key: values for key in (SAMPLER, TRAINER) if (values := getattr(given, key))}
    return Rollout(
        name=given.name,
        mask=list(given.loss_mask or [1] * len(logged[SAMPLER])),
        logged={key: Logged(values=[math.nan if v is None else v for v in values]) for key, values in logged.items()},
        sampling=Formula(**given.sampling.model_dump(include={"temperature", "top_p", "top_k"}))
        if given.sampling
        else None,
    )


def _planned(given: Input, stem: Path) -> PlannedInput:
    """Convert an input. A data URL is written to a file whose name starts with `stem`."""
    files = as_files(given, stem)
    return PlannedInput(
        name=given.name,
        prompt=given.prompt,
        messages=None if given.messages is None else [dict(message) for message in given.messages],
        pair=list(given.pair or ()),
        tools=list(given.tools),
        chat_template_kwargs=dict(given.chat_template_kwargs),
        images=files["images"],
        audio=files["audio"],
        videos=files["videos"],
        ids=list(given.token_ids or ()),
        decode_ids=None if given.completion_ids is None else list(given.completion_ids),
    )
