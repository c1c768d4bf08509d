"""The three things that a hunt does with a tiny checkpoint: build it, ask an engine without hooks, and judge it."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from difftest.case import Case, Input, Setup
from difftest.errors import CouldNotTest
from difftest.findings import EngineResult, Verdict
from difftest.hunt.comparison import Answers
from difftest.judge import Evidence, conclude
from difftest.reference.test_image import draw_test_image
from difftest.runner import RunOptions
from difftest.runner.case_run import prepare_reference
from difftest.runner.engine_run import EngineRun
from difftest.runner.process.session import JobFailed, Session
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import Resources
from difftest.runner.started_engine import start_unplanned
from difftest.trace import records
from difftest.trace.capture import Capture, Crash, Launch
from difftest.trace.hunt import DECODE_STEPS, Answer, Sample, Variation

JOBS = "difftest.reference.hunt.jobs"
TIMEOUT_SECONDS = 90
ON_ONE_CORE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
REFERENCE = Setup(name="reference", engine="hf", env=ON_ONE_CORE)
_KEPT_SAMPLES = 8
_CACHE_BYTES_PER_TOKEN = 1 << 18


class ReferenceFailed(CouldNotTest):
    """The reference's process crashed or hung, which says nothing about the config."""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What an engine did with a sample, without hooks."""

    answers: Answers = field(default_factory=dict)
    crash: Crash | None = None
    model_file: str | None = None
    rotary: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Judged:
    """The result of a run with hooks."""

    result: EngineResult
    evidence: Evidence | None = None
    unread: list[str] = field(default_factory=list)
    """The keys that transformers' model code reads, and the engine's does not."""


@dataclass(frozen=True, kw_only=True)
class Requests:
    """The part of a sample's requests that a run sends."""

    tokens: int | None = None
    """The length to which the text is cut. With 0 it is left out, and with None it is whole."""
    image: bool = True
    decode_steps: int = DECODE_STEPS

    def inputs(self, sample: Sample, image: Path) -> tuple[Input, ...]:
        inputs = [Input(name="text", token_ids=tuple(ids))] if (ids := sample.ids[: self.tokens]) else []
        if self.image and sample.image_prompt:
            inputs.append(Input(name="image", prompt=sample.image_prompt, images=(image,)))
        return tuple(inputs)


class Trials(AbstractContextManager["Trials"]):
    """The trials of one model type. Its reference session and its files last until this exits."""

    def __init__(self, resources: Resources, model_type: str, seed: int) -> None:
        self._resources, self.model_type, self._seed = resources, model_type, seed
        self._open, self._reference = ExitStack(), ExitStack()
        self._folder = self._open.enter_context(resources.scratch.folder())
        self._open.callback(self._reference.close)
        self._session: Session | None = None
        self._samples: dict[str, Sample | str] = {}
        self._built = 0
        self.image = draw_test_image(self._folder / "image.png")

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def sample(self, config: dict[str, Any]) -> Sample | str:
        """Return the sample for `config`, or why transformers cannot give one. The latest few stay on disk."""
        key = json.dumps(config, sort_keys=True)
        self._samples[key] = self._samples.pop(key) if key in self._samples else self._build(config)
        if len(self._samples) > _KEPT_SAMPLES and isinstance(
            old := self._samples.pop(next(iter(self._samples))), Sample
        ):
            shutil.rmtree(old.folder, ignore_errors=True)
        return self._samples[key]

    def _build(self, config: dict[str, Any]) -> Sample | str:
        self._built += 1
        out = self._folder / str(self._built)
        built = self._call("sample", model_type=self.model_type, config=config, out=out)
        if "failure" in built:
            shutil.rmtree(out, ignore_errors=True)
        return built.get("failure") or records.build(Sample, built)

    def variations(self, sample: Sample) -> list[Variation]:
        return list(records.build(list[Variation], self._call("variations", folder=sample.folder)))

    def _call(self, job: str, **arguments: Any) -> Any:
        if self._session is None:
            log = self._resources.log(self.model_type, "builder")
            self._session = self._reference.enter_context(self._resources.session(REFERENCE, log))
        try:
            self._session.limit(3 * TIMEOUT_SECONDS)
            return self._session.call(f"{JOBS}:{job}", seed=self._seed, image=self.image, **arguments)
        except JobFailed as failure:
            self._session = None
            self._reference.close()
            raise ReferenceFailed(f"The reference failed: {failure.crash.exception}") from None

    def ask(self, setup: Setup, sample: Sample, dtype: str) -> Reply:
        """Start the engine with no hooks, and send the sample's requests through its public API."""
        length = 64 * math.ceil((sample.longest + 32) / 64)
        launch = Launch(
            model=sample.folder,
            dtype=dtype,
            args=setup.args,
            served=True,
            single_requests=True,
            multimodal=sample.image_prompt is not None,
            media={"image": 1} if sample.image_prompt else {},
            max_length=length,
            cache_bytes=length * _CACHE_BYTES_PER_TOKEN,
        )
        log = self._resources.log(self.model_type, f"{setup.name}=served")
        with (
            self._resources.scratch.folder() as root,
            start_unplanned(self._resources, setup, launch, root, log, TIMEOUT_SECONDS) as engine,
        ):
            has_started = engine.crash is None
            answers = engine.call("answer", ids=sample.ids, image_prompt=sample.image_prompt, image=self.image)
            # Without hooks, a process that the engine started does not know that loading is over.
            crash = replace(engine.crash, during="run") if engine.crash and has_started else engine.crash
            reply = Reply(answers=records.build(dict[str, Answer], answers or {}), crash=crash)
            for loaded in Capture(root).loaded():
                return replace(reply, model_file=loaded.model_file, rotary=loaded.rotary)
            return reply

    def judge(self, setup: Setup, sample: Sample, dtype: str, requests: Requests) -> Judged:
        """Run the sample as `difftest run` would run its case."""
        case = Case(
            name=self.model_type,
            model=sample.folder,
            engines=(setup,),
            reference=REFERENCE,
            inputs=requests.inputs(sample, self.image),
            decode_steps=requests.decode_steps,
            modalities=("text", "image") if sample.image_prompt else None,
            effort="quick",
            paths=(),
            timeout=TIMEOUT_SECONDS,
        )
        result = EngineResult(name=setup.name, engine=setup.engine, verdict=Verdict.ERROR)
        try:
            with self._prepared(case, dtype) as reference, self._resources.scratch.folder() as folder:
                run = EngineRun(self._resources, reference, setup, folder)
                conclude(evidence := run.run(RunOptions()), result)
                read = run.capture.config_reads()
        except CouldNotTest as error:
            result.reason = str(error)
            return Judged(result=result)
        unread = [] if read is None else [key for key in evidence.plan.config_keys if key not in read]
        return Judged(result=result, evidence=evidence, unread=unread)

    @contextmanager
    def _prepared(self, case: Case, dtype: str) -> Iterator[ReferenceClient]:
        with closing(ReferenceClient(self._resources, case, dtype)) as reference:
            prepare_reference(self._resources, reference)
            if reference.failure is not None:
                raise reference.failure
            yield reference
