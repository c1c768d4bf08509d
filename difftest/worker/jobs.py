"""A session: one running engine that takes jobs from the driver. Each job and each reply is one line of JSON."""

from __future__ import annotations

import dataclasses
import faulthandler
import json
import math
import os
import pkgutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from difftest.checkpoint.files import read_config
from difftest.checkpoint.task import architecture
from difftest.cpu import on_cpu_route, sleep
from difftest.cpu.patching import refusing_gpu_code
from difftest.engines.base import Adapter, Request, SupportsServed
from difftest.engines.pooling import Pooler
from difftest.engines.workarounds import take_reported
from difftest.errors import BadUsage, CouldNotTest, Unreadable, stop_if_exhausted
from difftest.findings import Gap, Stage
from difftest.observe import crash, progress
from difftest.registry import TRACE_VARIABLE
from difftest.trace import records
from difftest.trace.capture import Capture, Job, Launch, Processed
from difftest.trace.hunt import DECODE_STEPS, Answer
from difftest.trace.plan import NO_SALT, Plan, PlannedInput
from difftest.trace.reload import KEPT_SALT
from difftest.trace.sampling import FOLDER, OutputPlan
from difftest.trace.video import EngineFrames
from difftest.worker import patches, pooling, sampling
from difftest.worker.server import Server


def serve(adapter: type[Adapter], descriptor: int) -> None:
    """Run jobs until the driver closes the socket. A job names a method of `Session`, or a ``module:function``."""
    faulthandler.register(signal.SIGUSR1)  # the driver sends this signal to get a hung process's stack
    session = Session(adapter)
    with socket.socket(fileno=descriptor) as driver, driver.makefile("rw", encoding="utf-8") as lines:
        for line in lines:
            request = json.loads(line)
            job = pkgutil.resolve_name(name) if ":" in (name := request["job"]) else getattr(session, name)
            try:
                reply = {"value": job(**request["arguments"])}
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                reply = {"crash": records.dumps(crash.describe(error)), "usage": isinstance(error, BadUsage)}
            sys.stdout.flush()
            sys.stderr.flush()
            lines.write(json.dumps(reply) + "\n")
            lines.flush()


class Session:
    """The jobs that the driver can run on an engine. Each public method is one job."""

    def __init__(self, adapter: type[Adapter]) -> None:
        self._adapter = adapter
        self._jobs = 0
        self._pooler: Pooler | None = None
        self._unsalted_job: int | None = None
        """The only job whose requests may go without a cache salt."""

    def version(self) -> str:
        return self._adapter.version()

    def architectures(self) -> list[str]:
        return self._adapter.architectures()

    def unknown_architecture(self, model: str) -> str | None:
        """Return the checkpoint's class, if the engine has no code of its own for it."""
        name = architecture(read_config(Path(model)))
        return None if self._adapter.implements(name) else name

    def start(self, root: str, scratch: str) -> None:
        self._root = Path(root)
        os.environ[TRACE_VARIABLE] = root
        os.environ["TMPDIR"] = tempfile.tempdir = scratch  # a killed engine does not remove its sockets
        crash.crash_context.package = self._adapter.distribution
        launch = records.read(self._root / "launch.json", Launch)
        if launch.adapters and not self._adapter.serves_lora:
            raise CouldNotTest(f'difftest cannot give {self._adapter.distribution} a LoRA adapter. Remove "lora".')
        patches.before_start(launch.patch)
        if launch.server is None:
            self._engine = (refusing_gpu_code(self._start) if on_cpu_route() else self._start)(launch)
            self._pooler = self._engine.pooler(launch) if launch.pooling else None
            if launch.reload is not None:
                self._updater, self._second = self._engine.updater(launch), launch.reload
        else:
            self._server = Server(self._adapter, launch)

    def _start(self, launch: Launch) -> Adapter:
        return self._adapter(launch)

    def ask_server(self, file: str) -> None:
        self._server.send(Path(file))

    def workarounds(self) -> dict[str, Any]:
        return dataclasses.asdict(take_reported())

    def limits(self) -> dict[str, Any]:
        return dataclasses.asdict(self._engine.limits())

    def capture(self, plan: str, job: str, extension: dict[str, Any] | None) -> None:
        """Send the plan's inputs through the engine, and record them in the capture folder for `job`."""
        inputs, task = (read := records.read(Path(plan), Plan)).inputs, read.task
        capture = Capture(self._root, job)
        self._jobs += 1
        # No id is a prefix of another, since SGLang aborts requests by prefix.
        ids = {planned.name: f"difftest_{self._jobs}_{index}_" for index, planned in enumerate(inputs)}
        names = {request: name for name, request in ids.items()}
        records.write(
            self._root / "job.json", Job(folder=str(capture.folder), plan=plan, requests=names, extension=extension)
        )

        crash.crash_context.during = "processor"
        records.write(capture.folder / "processed.json", self._process(inputs, read.too_long))

        crash.crash_context.during = "run"
        self._engine.start_job()
        clips: list[Any] = []
        requests = [
            Request(ids[p.name], p, self._salt(p, ids), partial(_keep_media, capture.media_file(n), clips))
            for n, p in enumerate(inputs)
        ]
        pooled = {request.id: capture.pooled_file(index) for index, request in enumerate(requests)}
        run = self._engine.generate if self._pooler is None else partial(pooling.run, self._pooler, files=pooled)
        with _listening(clips) if any(planned.audio for planned in inputs) else nullcontext():
            for batch in _batches(requests, media_in_rounds=task == "transcribe"):
                if batch[0].input.media:
                    crash.crash_context.during, crash.crash_context.input = "processor", batch[0].input.name
                    crash.crash_context.phase = crash.crash_context.position = None
                run(batch)

    def video_frames(self, plan: str) -> dict[str, Any]:
        """Return an `EngineFrames` for each input with a video."""
        answers = {}
        for planned in (planned for planned in records.read(Path(plan), Plan).inputs if planned.videos):
            try:
                answer = EngineFrames(frames=self._engine.video_frames(planned))
            except Exception as error:  # a decoder that is missing or that fails raises anything
                stop_if_exhausted(error)
                traceback.print_exc()
                answer = EngineFrames(failure=crash.describe(error).exception)
            answers[planned.name] = dataclasses.asdict(answer)
        return answers

    def update(self, asleep: bool) -> None:
        """Update the engine's weights to `Launch.reload`, with or without a sleep around that."""
        (self._updater.sleep_and_update if asleep else self._updater.update)(self._second)

    def sleep_mode(self) -> dict[str, Any]:
        return {"obstacle": self._updater.cannot_sleep(), "substitutes": [sleep.NAME] * on_cpu_route()}

    def serve(self, requests: list[dict[str, Any]]) -> dict[str, Any]:
        """Generate greedily through the engine's public API, for `--served`."""
        if not isinstance(self._engine, SupportsServed):
            raise CouldNotTest(f"{self._adapter.distribution} does not support --served.")
        crash.crash_context.during = "run"
        results = [self._engine.serve(**request) for request in progress.counted("generating", requests, len(requests))]
        return {"differs": self._engine.uses_graphs(), "results": results}

    def answer(self, ids: list[int], image_prompt: str | None, image: str) -> dict[str, Any]:
        """Return an `Answer` from the engine's public API for each request of a hunt's sample."""
        if not isinstance(self._engine, SupportsServed):
            raise CouldNotTest(f"difftest cannot run {self._adapter.distribution} without hooks.")
        crash.crash_context.during = "run"
        tokens, given = self._engine.serve(ids, DECODE_STEPS)
        values, split = [math.nan if value is None else value for value in given], len(ids) - 1
        answers = {"text": Answer(tokens=tokens, prompt=values[:split], output=values[split:])}
        if image_prompt is not None:
            tokens, values = self._engine.serve_image(image_prompt, image, DECODE_STEPS)
            answers["image"] = Answer(tokens=tokens, prompt=[], output=values)
        return {name: dataclasses.asdict(answer) for name, answer in answers.items()}

    def sample(self, plan: str, env: list[str]) -> str | None:
        """Run the output stage's requests. Return the reason if this engine cannot be sent them."""
        try:
            client = self._engine.sampling(records.read(self._root / "launch.json", Launch), env)
        except Unreadable as error:
            return str(error)
        sampling.run(client, records.read(Path(plan), OutputPlan), self._root / FOLDER)
        return None

    def _salt(self, planned: PlannedInput, ids: dict[str, str]) -> str | None:
        """Return the input's cache salt. It includes the job's number, so that no job hits an earlier one's cache."""
        if planned.tenant is None:
            return ids.get(planned.repeats or "", ids[planned.name])
        if planned.tenant == NO_SALT and self._unsalted_job in (None, self._jobs):
            self._unsalted_job = self._jobs
            return None
        return KEPT_SALT if planned.tenant == KEPT_SALT else f"{self._jobs}-{planned.tenant}"

    def _process(self, inputs: list[PlannedInput], too_long: list[PlannedInput]) -> Processed:
        processed = Processed()

        def attempt(read: Callable[[], None]) -> None:
            try:
                read()
            except Unreadable as error:
                processed.gaps.append(Gap(stage=Stage.PROCESSOR, reason=str(error)))

        def read_ids(planned: PlannedInput) -> None:
            crash.crash_context.input = planned.name
            processed.ids[planned.name] = [int(token) for token in (self._pooler or self._engine).token_ids(planned)]

        attempt(lambda: setattr(processed, "setup", self._engine.processor_setup()))
        for planned in inputs:
            if not planned.media and (planned.prompt is not None or planned.messages or planned.pair):
                attempt(partial(read_ids, planned))
        for planned in too_long:
            try:
                attempt(partial(read_ids, planned))
            except ValueError:
                processed.refused.append(planned.name)
        crash.crash_context.input = None
        return processed


def _batches(requests: list[Request], media_in_rounds: bool) -> Iterator[list[Request]]:
    """Yield each round. Other inputs with media run one at a time, so that every row in a tower is that input's."""
    alone = [request for request in requests if request.input.media and not media_in_rounds]
    in_rounds = [r for r in requests if not r.input.beside and (media_in_rounds or not r.input.media)]
    for number in sorted({request.input.round for request in in_rounds}):
        yield sorted((request for request in in_rounds if request.input.round == number), key=lambda r: r.input.turn)
    for request in alone:
        yield [request, *(other for other in requests if other.input.beside == request.input.name)]


def _listening(clips: list[Any]) -> AbstractContextManager[None]:
    from difftest.observe import waveforms

    return waveforms.listening(clips.append)


def _keep_media(path: Path, clips: list[Any], items: list[Mapping[str, Any]]) -> None:
    """Save the processor's tensors, flattened and concatenated over the files, which engines group differently.

    `clips` holds the samples that its audio feature extractor was given since the last call, and is emptied.
    """
    import numpy as np
    import torch
    from safetensors.torch import save_file

    from difftest.observe.waveforms import KEY

    pieces = {f"{KEY}{number}": [torch.from_numpy(clip)] for number, clip in enumerate(clips)}
    clips.clear()
    for item in items:
        for name, value in item.items():
            if isinstance(value, torch.Tensor | np.ndarray):
                pieces.setdefault(name, []).append(torch.as_tensor(value).detach().cpu().flatten())
    with records.atomically(path) as partial_file:
        save_file({name: torch.cat(tensors) for name, tensors in pieces.items()}, partial_file)
    crash.crash_context.during = "run"
