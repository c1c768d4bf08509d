"""One model type on one engine: the runs and the records that every stage needs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from difftest.case import Setup
from difftest.checkpoint.keys import merged
from difftest.findings import Code, Finding, Stage
from difftest.hunt import triage
from difftest.hunt.comparison import Gap
from difftest.hunt.ledger import Architecture, Bug
from difftest.hunt.trials import ON_ONE_CORE, Judged, Reply, Requests, Trials
from difftest.hunt.work import Hit, Outcome, Work
from difftest.trace.capture import Crash
from difftest.trace.hunt import Sample, Variation

IMAGE_FILE = "image.png"
UNCHANGED = Variation(name="default", cause="default")
UNPLACED = Finding(
    code=Code.SERVED,
    stage=Stage.LOGITS,
    message="The log-probabilities differ without hooks, and the hooks find no fault.\nRun the case with --served.",
)
_SHOWN_ROWS = 4


@dataclass(frozen=True)
class Pair:
    row: Architecture
    trials: Trials
    work: Work
    outcome: Outcome

    def config(self, variation: Variation) -> dict[str, Any]:
        return merged(self.row.config, variation.config)

    def setup(self, variation: Variation) -> Setup:
        setup = self.work.setups[self.row.engine]
        return setup.model_copy(update={"args": self.row.args | variation.args, "env": ON_ONE_CORE})

    def sample(self, variation: Variation) -> Sample | str:
        return self.trials.sample(self.config(variation))

    def ask(self, variation: Variation, sample: Sample) -> Reply:
        return self.trials.ask(self.setup(variation), sample, self.row.dtype or "float32")

    def judge(self, variation: Variation, sample: Sample, requests: Requests) -> Judged:
        return self.trials.judge(self.setup(variation), sample, self.row.dtype or "float32", requests)

    def recognises(self, source: str, variation: Variation, *, silent: bool) -> bool:
        """Add this type to the open finding that has this source and cause. Return False if there is none."""
        wanted = triage.bug_id(self.row.engine, source, variation, silent=silent)
        for bug in (*self.work.bugs, *(hit.bug for hit in self.outcome.hits)):
            if bug.id == wanted and not bug.fixed_in:
                self.outcome.hits.append(Hit(bug=bug.model_copy(update={"types": [self.row.type]})))
                return True
        return False

    def report(
        self,
        variation: Variation,
        sample: Sample,
        requests: Requests,
        finding: Finding,
        source: str,
        gap: Gap | None,
    ) -> Bug:
        """Add a confirmed hit to the outcome. It is silent if it has a `gap`."""
        version = self.row.version or ""
        bug = Bug(
            id=triage.bug_id(self.row.engine, source, variation, silent=gap is not None),
            engine=self.row.engine,
            types=[self.row.type],
            config=variation.config,
            args=variation.args,
            silent=gap is not None,
            confirmed=True,
            at_fault=finding.at_fault,
            location=finding.location,
            source=source,
            first_seen=version,
            last_seen=version,
            trigger=variation.cause,
            gap=float(f"{gap.size:.2g}") if gap and math.isfinite(gap.size) else None,
            message=without_paths(finding.message, sample),
        )
        rows = gap.rows[gap.first_wrong() :][:_SHOWN_ROWS] if gap else []
        self.outcome.hits.append(Hit(bug=bug, case=self._case(variation, sample, requests), rows=rows))
        return bug

    def _case(self, variation: Variation, sample: Sample, requests: Requests) -> dict[str, Any]:
        setup, config = self.setup(variation), self.config(variation)
        inputs: list[dict[str, Any]] = [
            {"token_ids": list(given.token_ids)}
            if given.token_ids
            else {"prompt": given.prompt, "images": [IMAGE_FILE]}
            for given in requests.inputs(sample, self.trials.image)
        ]
        return {
            "model": {"tiny": self.row.type} | ({"config": config} if config else {}),
            "engines": {setup.engine: {"args": setup.args}} if setup.args else [setup.engine],
            "dtype": self.row.dtype,
            "inputs": inputs,
            "decode_steps": requests.decode_steps,
            **({"modalities": ["text", "image"]} if sample.image_prompt else {}),
            "effort": "quick",
            "paths": [],
        }


def without_paths(text: str, sample: Sample) -> str:
    """Remove this machine's paths, so that a ledger is the same wherever it was made."""
    return triage.LOCAL_PATH.sub("", text.replace(sample.folder, "MODEL"))


def requests_for(crash: Crash) -> Requests:
    return Requests(tokens=2, image=False, decode_steps=0) if crash.during == "load" else Requests()


def fewest_requests(gap: Gap) -> Requests:
    """Return the shortest requests that reach the first wrong position."""
    if gap.request == "image":
        return Requests(tokens=0)
    if gap.phase == "decode":
        return Requests(image=False)
    return Requests(tokens=max(2, gap.first_wrong() + 1), image=False, decode_steps=0)
