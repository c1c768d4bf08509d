"""Videos in the reference pass."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from difftest.engines.hf.video import pyav
from difftest.reference.media.image import Images
from difftest.trace.media import VIDEO
from difftest.trace.plan import PlannedInput


class Videos(Images):
    kind = VIDEO
    unsent = "No input has a video."
    optional = True

    def in_processor(self, processor: Any) -> bool:
        return getattr(processor, "video_processor", None) is not None

    def defaults(self, folder: Path, processor: Any) -> list[PlannedInput]:
        # 448 x 224 is whole cells of 28 and of 32 pixels, and the least area that Qwen's own tools leave as it is. An
        # engine that resizes in its own way thus shows that on the second video, and the first still tests the rest.
        whole = write_test_video(folder / "video.mp4", 448, 224, 12, Fraction(37, 10))
        resized = write_test_video(folder / "video-resized.mp4", 158, 70, 5, Fraction(23, 10))
        return [
            PlannedInput(name="video", prompt="Describe it.", videos=[str(whole)], effort="standard"),
            PlannedInput(name="video-resized", prompt="And this?", videos=[str(resized)], effort="standard"),
        ]


def write_test_video(path: Path, width: int, height: int, count: int, fps: Fraction) -> Path:
    """Write an H.264 video in which every frame is unlike the others, and changes under any flip or channel swap."""
    av = pyav()
    y, x = np.mgrid[:height, :width]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=fps, options={"threads": "1"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for index in range(count):
            red = (255 * x // width + 256 * index // count) % 256
            squares = ((x + 5 * index) // 12 + y // 9) % 2 * 160 + (x * y + 37 * index) % 96
            pixels = np.stack([red, 255 * y // height, squares], -1).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path
