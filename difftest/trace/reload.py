"""The records of a live weight update. docs/reload.md describes the steps.

update-RANK.json         the checkpoint tensors that the last update put into the model
JOB/tensors-RANK.json    every tensor that the model held when the job began
"""

from __future__ import annotations

from dataclasses import dataclass, field

from difftest.findings import Finding

KEPT_SALT = "kept"
"""The tenant whose cache salt is the same in every job, so that it finds what was cached before an update."""


@dataclass(kw_only=True)
class Delivered:
    """The provenance of one rank's update."""

    parameters: dict[str, list[str]] = field(default_factory=dict)
    """Checkpoint tensor -> the engine's tensors that it reached. Empty if the model's loader was given no tensor."""


@dataclass(kw_only=True)
class Held:
    """The tensors of one rank's model, after any repacking."""

    rank: int
    checksums: dict[str, str] = field(default_factory=dict)
    """Name -> its dtype, shape and a checksum of its bytes."""
    parameters: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class Difference:
    """A tensor that is not what it is after a cold start on the second checkpoint."""

    rank: int
    name: str
    parameter: bool
    buffer: bool = False
    stale: bool
    """Whether it is still what it was on the first checkpoint."""
    skipped: list[str] = field(default_factory=list)
    """The checkpoint tensors that a cold start loads into it, and the update did not."""


@dataclass(kw_only=True)
class Update:
    """The state of an engine after one update."""

    compared: int = 0
    """The number of tensors that were compared with a cold start's, over all ranks."""
    differences: list[Difference] = field(default_factory=list)
    hit: int = 0
    """The tokens of a prompt from before the update that the engine took from its prefix cache."""
    logit_error: float | None = None
    """The relative distance of a few requests' logits from a cold start's, or after a sleep from those before it."""


@dataclass(kw_only=True)
class Reload:
    """Everything that a case's `reload` adds to the evidence."""

    second: str
    """The second checkpoint's name, without its folder."""
    tensors: int = 0
    equal: list[str] = field(default_factory=list)
    """Those of the `tensors` that are the same in both checkpoints, in the run's dtype."""
    changed: int = 0
    """The number of the engine's parameters that differ between cold starts on the two checkpoints."""
    cached: bool = False
    """Whether a repeated prompt hit the prefix cache before the update."""
    cold_start_failed: bool = False
    """If so, the rest of the evidence is from a cold start on the second checkpoint."""
    updated: Update | None = None
    woken: Update | None = None
    """The state after a sleep and a second update."""
    cold_findings: list[Finding] | None = None
    """The errors of a whole run from a cold start. It is made only if there is a finding that it could share."""
