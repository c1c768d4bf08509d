"""The records of a video: which frames each side samples, and the positions that the model gives its tokens."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Frames:
    """How one side read a video file."""

    total: int
    fps: float
    indices: list[int]
    """The frames that it gives the model."""

    @property
    def rate(self) -> float:
        """The frames that it takes for each second of the video."""
        return len(self.indices) / self.total * self.fps


@dataclass(kw_only=True)
class Sampled:
    """The frames of one of an input's videos."""

    reference: Frames
    prescribed: bool = False
    """Whether the checkpoint's processor samples frames. If not, transformers takes them all, and an engine chooses."""
    used: list[int] = field(default_factory=list)
    """The frames that the input's ids are made from: the engine's, once it has been asked."""
    engine: Frames | None = None
    set_by: str | None = None
    """The engine's argument that sets how it samples."""


@dataclass(kw_only=True)
class EngineFrames:
    """An engine's answer to which frames it takes from an input's videos."""

    frames: list[Frames] = field(default_factory=list)
    """One entry for each video, or none if the engine did not decode them all."""
    failure: str | None = None


@dataclass(kw_only=True)
class Positions:
    """The comparison of an input's M-RoPE positions, each of which is (time, height, width)."""

    first: int | None = None
    """The first token whose position differs."""
    count: int = 0
    engine: list[int] = field(default_factory=list)
    reference: list[int] = field(default_factory=list)
    overlaps: int | None = None
    """The video's last position, if the only difference is that the reference's text does not start after it."""
