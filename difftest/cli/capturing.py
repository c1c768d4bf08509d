"""A batch that saves its evidence in place of reports."""

import shlex
from dataclasses import asdict

from difftest.case.text_file import shown
from difftest.cli.batch import Batch
from difftest.cluster import Cluster
from difftest.errors import ExitCode
from difftest.findings import Verdict
from difftest.judge.saved import Saver
from difftest.runner import Runner


class Capturing(Batch):
    def capture(self) -> ExitCode:
        self._saver, self._recorded = Saver(self.out, self.secrets.hide), 0
        mishap = self.run()
        if self._recorded == len(self.results):
            self._saver.finish(asdict(self.shard) if self.shard else None)
            self.stdout.say(f"Judge it, here or elsewhere:  {shlex.join(['difftest', 'compare', shown(self.out)])}")
        verdicts = {engine.verdict for result in self.results for engine in result.engines}
        incomplete = Verdict.ERROR in verdicts or verdicts == {Verdict.SKIPPED}
        return mishap or (ExitCode.COULD_NOT_TEST if incomplete else ExitCode.OK)

    def begin(self, runner: Runner | Cluster) -> None:
        assert not isinstance(runner, Cluster), "capture has no --ray"
        runner.on_evidence = self._saver.see

    def record(self, index: int) -> None:
        result = self.results[index]
        traced = self._saver.add(result, result.arguments, index)
        self._recorded += 1
        for engine in result.engines:
            whole = engine.name in traced and engine.verdict is not Verdict.ERROR
            self.stdout.say(
                f"{result.id}: {engine.name}: " + ("captured" if whole else f"not captured. {engine.reason}")
            )
