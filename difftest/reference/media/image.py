"""Images in the reference pass."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

from difftest.reference.media.base import Modality
from difftest.trace.media import IMAGE
from difftest.trace.plan import PlannedInput


class Images(Modality):
    kind = IMAGE
    unsent = "No input has an image, so the vision tower did not run."

    def in_config(self, config: dict[str, Any]) -> bool:
        return any(isinstance(value, dict) and "vis" in key for key, value in config.items())

    def in_processor(self, processor: Any) -> bool:
        return hasattr(processor, "image_processor")

    def defaults(self, folder: Path, processor: Any) -> list[PlannedInput]:
        return [PlannedInput(name="image", prompt="Describe it.", images=[str(_draw_test_image(folder / "image.png"))])]


def _draw_test_image(path: Path) -> Path:
    """Write an image that exposes preprocessing faults, and return its path.

    Its odd size forces a resize, it has an EXIF rotation, and it changes under any flip or swap of channels.
    """
    from PIL import ExifTags, Image

    width, height, noise = 157, 71, random.Random(0)
    pixels = bytes(
        value
        for y in range(height)
        for x in range(width)
        for value in (255 * x // width, 255 * y // height, (x // 12 + y // 9) % 2 * 160 + noise.randrange(96))
    )
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6  # as from a camera held upright
    Image.frombytes("RGB", (width, height), pixels).save(path, exif=tags)
    return path
