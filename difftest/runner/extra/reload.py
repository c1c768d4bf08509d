"""`reload`: start the main engine on the first checkpoint, update it, and compare it with a cold start."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from difftest.errors import CouldNotTest
from difftest.findings import Gap, Stage
from difftest.judge import Evidence
from difftest.runner.extra.base import ExtraRun
from difftest.runner.live_update import BEFORE, COLD, UPDATED, WOKEN, LiveUpdate, on_first_checkpoint
from difftest.runner.second_checkpoint import JOBS
from difftest.runner.started_engine import StartedEngine
from difftest.trace import records
from difftest.trace.capture import Capture, Launch, Loaded
from difftest.trace.reload import Delivered, Difference, Held, Reload, Update


class ReloadRun(ExtraRun):
    captures = 0
    _live: LiveUpdate | None = None

    def before(self, launch: Launch) -> Launch:
        checkpoints = self.reference.reload
        assert checkpoints is not None
        with self.start(launch, "cold-start") as engine:
            self._cold = LiveUpdate(engine, self.reference.plan, launch)
            self._cold.record(COLD)
        self._reload = Reload(
            second=self.reference.case.reload_name or "",
            tensors=checkpoints.tensors,
            equal=checkpoints.equal,
            cold_start_failed=engine.crash is not None,
        )
        self._done, self._gaps, self._substitutes = list[str](), list[Gap](), list[str]()
        # If a cold start fails, the main run is one too, and shows why.
        self.proves_dtype = engine.crash is None
        self._launch = on_first_checkpoint(launch, self.reference) if engine.crash is None else launch
        return self._launch

    def started(self, engine: StartedEngine) -> None:
        if self._launch.reload is not None:
            self._live = LiveUpdate(engine, self.reference.plan, self._launch)
            self._live.run_and_update()
            self._done += [UPDATED] * (engine.crash is None)

    def during(self, engine: StartedEngine) -> None:
        if self._live is None or (sleep := engine.call("sleep_mode")) is None:
            return
        if sleep["obstacle"]:
            self._gaps.append(Gap(stage=Stage.WEIGHTS, reason=f"Sleep and wake were not tested: {sleep['obstacle']}"))
            return
        self._substitutes = sleep["substitutes"]
        self._live.sleep_and_update()
        self._done += [WOKEN] * (engine.crash is None)

    def after(self, evidence: Evidence, capture: Capture) -> None:
        evidence.reload = self._reload
        evidence.replay.gaps += self._gaps
        for ready in evidence.ready:
            ready.substitutes += self._substitutes
        if self._live is None or not self._done:
            return
        # How the first checkpoint was loaded says nothing about the second, whose values are judged.
        evidence.loaded = Capture(self._cold.tensors(COLD).root).loaded()
        try:
            self._compare(self._live, evidence.loaded)
        except CouldNotTest as error:  # the judge allows no match without the comparison
            self._reload.updated = None
            evidence.replay.gaps.append(Gap(stage=Stage.WEIGHTS, reason=str(error)))

    def _compare(self, live: LiveUpdate, loaded: list[Loaded]) -> None:
        reload, call = self._reload, self.reference.call
        before, cold = _held(live.tensors(BEFORE)), _held(self._cold.tensors(COLD))
        reload.changed = sum(
            held.checksums[name] != before[rank].checksums.get(name)
            for rank, held in cold.items()
            for name in held.parameters
        )
        reload.cached = any(call(f"{JOBS}:hits", folder=live.tensors(BEFORE).folder))

        def state(name: str, expected: Capture) -> Update:
            job, update = live.tensors(name), Update()
            for rank, held in _held(job).items():
                update.compared += len(held.checksums.keys() & cold[rank].checksums.keys())
                differences = _differences(held, before[rank], cold[rank])
                update.differences += _with_provenance(differences, job, next(r for r in loaded if r.rank == rank))
            update.hit = max(call(f"{JOBS}:hits", folder=job.folder))
            update.logit_error = call(f"{JOBS}:logit_error", folder=live.logits(name).folder, other=expected.folder)
            return update

        reload.updated = state(UPDATED, self._cold.logits(COLD))
        reload.woken = state(WOKEN, live.logits(UPDATED)) if WOKEN in self._done else None


def _held(job: Capture) -> dict[int, Held]:
    found = {held.rank: held for held in (records.read(path, Held) for path in job.folder.glob("tensors-*.json"))}
    if len(found) < job.parallel().ranks:
        raise CouldNotTest("Not every rank listed its tensors.")
    return dict(sorted(found.items()))


def _differences(held: Held, before: Held, cold: Held) -> Iterator[Difference]:
    parameters, buffers = set(cold.parameters), set(cold.buffers)
    for name, expected in cold.checksums.items():
        if (now := held.checksums.get(name, expected)) != expected:
            stale = now == before.checksums.get(name)
            yield Difference(
                rank=held.rank, name=name, parameter=name in parameters, buffer=name in buffers, stale=stale
            )


def _with_provenance(differences: Iterator[Difference], job: Capture, cold: Loaded) -> Iterator[Difference]:
    """Add the checkpoint tensors that a cold start loads into each tensor, and that did not reach it in the update."""
    path = job.folder / f"update-{cold.rank}.json"
    reached = records.read(path, Delivered).parameters if path.exists() else {}
    missing: dict[str, list[str]] = {}
    for tensor, arrival in (cold.arrivals or {}).items() if reached else ():
        for name in set(arrival.parameters) - set(reached.get(tensor, ())):
            missing.setdefault(name, []).append(tensor)
    return (replace(difference, skipped=missing.get(difference.name, [])) for difference in differences)
