"""Images in the reference pass."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from difftest.reference.media.base import Modality
from difftest.reference.test_image import draw_test_image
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
        return [PlannedInput(name="image", prompt="Describe it.", images=[str(draw_test_image(folder / "image.png"))])]
