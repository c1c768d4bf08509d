"""The image that difftest sends when a case gives none. This module imports no torch."""

import random
from pathlib import Path


def draw_test_image(path: Path) -> Path:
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
