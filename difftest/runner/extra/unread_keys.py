"""Find out whether the engine ignores the config keys that transformers' model code reads and its own does not."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from difftest.errors import CouldNotTest
from difftest.findings import Gap, Stage
from difftest.judge import Evidence, activations, config_keys
from difftest.runner.extra.accounting import JOBS, replay_with
from difftest.runner.extra.base import ExtraRun
from difftest.trace import records
from difftest.trace.capture import Capture, Launch
from difftest.trace.changes import AMPLIFICATION, TRIAL_IDS, Change, UnreadKey
from difftest.trace.plan import PlannedInput
from difftest.trace.replay import Replay

_AMPLIFY = {"function": "difftest.observe.amplify:install"}


class UnreadKeysRun(ExtraRun):
    captures = 0

    def before(self, launch: Launch) -> Launch:
        self._launch = launch
        return launch

    def after(self, evidence: Evidence, capture: Capture) -> None:
        reference, read = self.reference, capture.config_reads()
        # A reference's patch may have changed modules, which a model built from another config would lack.
        if read is None or evidence.capture_crashed or not evidence.replay.series or reference.setup.patch:
            return
        if not (unread := [key for key in evidence.plan.config_keys if key not in read]):
            return
        differing = [item.series.input for item in activations.scored(evidence) if item.score.first is not None]
        try:
            where = {"folder": reference.scratch, "plan": reference.plan_file}
            found = reference.call(f"{JOBS}:key_effects", keys=unread, outputs_differ=bool(differing), **where)
            evidence.unread_keys = records.build(list[UnreadKey], found)
            self._decide(evidence, capture, differing[:1] or [evidence.plan.inputs[0].name])
        except CouldNotTest as error:
            reason = f"The config keys that the engine never reads were not all checked. {error}"
            evidence.replay.gaps.append(Gap(stage=Stage.SETTINGS, reason=reason))

    def _decide(self, evidence: Evidence, capture: Capture, names: list[str]) -> None:
        """Decide each key from the inputs `names` if they show its effect, and else from amplified values."""
        if evidence.unread_keys:
            wanted = {*names, *(evidence.input(name).repeats for name in names)}
            plan_file = self._plan(evidence, "keys", [item for item in evidence.plan.inputs if item.name in wanted])
            self._weigh(evidence.unread_keys, evidence, capture, plan_file, evidence.replay)
        if undecided := [unread for unread in evidence.unread_keys if unread.matters and unread.ignored_at is None]:
            plan_file = self._plan(evidence, "amplified", [PlannedInput(name="a", ids=[*TRIAL_IDS], decode_ids=[])])
            # The engine is started again, so that a failure on such values is not taken for a crash of the case.
            with self.start(self._launch, "amplified") as engine:
                amplified = engine.capture(plan_file, extension=_AMPLIFY)
            if engine.crash is None:
                with_keys = self.reference.replay(amplified, evidence.misaligned, plan_file)
                self._weigh(undecided, evidence, amplified, plan_file, with_keys)
                for unread in undecided:
                    unread.factor = AMPLIFICATION

    def _plan(self, evidence: Evidence, name: str, inputs: list[PlannedInput]) -> Path:
        path = self.folder / f"{name}.json"
        records.write(path, replace(evidence.plan, inputs=inputs))
        return path

    def _weigh(
        self, keys: list[UnreadKey], evidence: Evidence, capture: Capture, plan_file: Path, with_keys: Replay
    ) -> None:
        for unread in keys:
            change = Change(kind="key", target=unread.key)
            _, without_key = replay_with([change], self.reference, evidence, capture, plan_file)
            unread.ignored_at = config_keys.weigh(with_keys, without_key)
