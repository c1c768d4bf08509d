"""Run many cases, on this machine or on Ray, and collect their results. Nothing here prints."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

from difftest import environments
from difftest.case import Overrides, Setup, load_targets
from difftest.cluster import Cluster, TaskOptions, usable_address
from difftest.errors import BadUsage, DifftestError, ExitCode, exit_code_of
from difftest.findings import CaseResult, Verdict
from difftest.judge import saved
from difftest.report import shards
from difftest.report.listener import Listener
from difftest.report.results import reported, untested, with_arguments
from difftest.report.secrets import Secrets
from difftest.report.writer import ReportWriter
from difftest.runner import Runner, RunOptions
from difftest.watch import Watch


def judge_capture(folder: Path, out: Path | None) -> ReportWriter:
    """Judge a saved capture, and return a writer that holds the results."""
    results = [with_arguments(saved.judge(case, folder), case.arguments) for case in saved.load(folder)]
    writer = ReportWriter(out, shard=saved.shard_of(folder, shards.Shard))
    writer.results += results
    return writer


class Suite:
    """The runs that some targets name. Enter `writer`, which collects the results, before `run` or `capture`."""

    def __init__(
        self,
        targets: Iterable[str],
        overrides: Overrides,
        options: RunOptions,
        out: Path | None,
        shard: str | None = None,
        ray: str | None = None,
    ) -> None:
        part = None if shard is None else shards.parse(shard, "--shard")
        self._options, self._ray = options, None if ray is None else usable_address(ray)
        self._missing: set[str] = set()
        self._overrides = replace(overrides, available=self._available)
        cases = load_targets(targets, self._overrides)
        self.writer = ReportWriter(out, Secrets(cases))
        self.own = every = {(case.name, dtype) for case in cases for dtype in case.dtypes}
        if part:
            self.writer.shard, self.own = shards.divide(every, (s.name for c in cases for s in c.candidates), *part)
        self.elsewhere = every - self.own
        """The runs of the other shards."""
        self._runs = [(case, dtype) for case in cases for dtype in case.dtypes if (case.name, dtype) in self.own]
        for index, run in enumerate(self._runs):
            self._record(index, untested(*run))
        self.failure: ExitCode | None = None
        """The exit code of a failure that the results do not record, if there was one."""
        self._done = 0
        self._watch: Watch | None = None

    def run(self, listener: Listener, watch: Watch | None = None) -> None:
        """Run every case, and keep report.json current. With `watch`, use its workers instead of new ones."""
        self._watch = watch

        def finished(index: int) -> None:
            self.writer.write_json()
            listener.result(self.writer.results[index])

        self._run(listener, lambda runner: self.writer.write(), finished)

    def capture(self, listener: Listener) -> bool:
        """Save the evidence instead of reports. Return whether the capture is complete enough to be judged."""
        saver = saved.Saver(self.writer.folder, self.writer.secrets.redact)

        def finished(index: int) -> None:
            result = self.writer.results[index]
            traced = saver.add(result, getattr(result, "arguments", ()), index)
            for engine in result.engines:
                captured = engine.name in traced and engine.verdict is not Verdict.ERROR
                status = "captured" if captured else f"not captured. {engine.reason}"
                listener.say(f"{result.id}: {engine.name}: {status}")

        self._run(listener, lambda runner: setattr(runner, "on_evidence", saver.see), finished)
        verdicts = {engine.verdict for result in self.writer.results for engine in result.engines}
        if Verdict.ERROR in verdicts or verdicts == {Verdict.SKIPPED}:
            self.failure = self.failure or ExitCode.COULD_NOT_TEST
        if complete := self._done == len(self._runs):
            saver.finish(asdict(self.writer.shard) if self.writer.shard else None)
        return complete

    def _run(self, listener: Listener, begin: Callable[[object], object], finished: Callable[[int], None]) -> None:
        def progress(line: str) -> None:
            listener.progress(f"[{self._done + 1}/{len(self._runs)}] {line}" if len(self._runs) > 1 else line)

        if self.writer.shard:
            listener.say(self.writer.shard.summary())
        try:
            with self._open(listener.consent, progress) as runner:
                begin(runner)
                for index, outcome in runner.run_all(self._runs):
                    if isinstance(outcome, BadUsage):
                        self.failure = ExitCode.USAGE
                        listener.error(outcome)
                    self._record(index, self._as_result(index, outcome))
                    finished(index)
                    self._done += 1
        except Exception as error:
            self.failure = exit_code_of(error)
            listener.error(error)

    def _open(
        self, consent: Callable[[str], bool], progress: Callable[[str], None]
    ) -> AbstractContextManager[Runner | Cluster | Watch]:
        if self._watch is not None:
            return self._watch.open(self.writer.folder, consent, progress)
        if self._ray is None:
            return Runner(self.writer.folder, self._options, consent=consent, progress=progress)
        return Cluster(self._ray, TaskOptions(out=self.writer.folder.absolute(), run=self._options), progress=progress)

    def _as_result(self, index: int, outcome: CaseResult | DifftestError) -> CaseResult:
        case, dtype = self._runs[index]
        if isinstance(outcome, DifftestError):
            return untested(case, dtype, str(outcome))
        left_out = sorted(self._missing - {setup.name for setup in case.candidates})
        notes = [f"Left out {name}: it is not installed." for name in left_out]
        return replace(outcome, notes=[*outcome.notes, *notes])

    def _record(self, index: int, result: CaseResult) -> None:
        self.writer.add(reported(result, *self._runs[index], self._overrides, self._options.flags), index)

    def _available(self, setup: Setup) -> bool:
        # What is installed here says nothing about a cluster's nodes.
        if self._ray is None and not environments.available(setup):
            self._missing.add(setup.name)
        return setup.name not in self._missing
