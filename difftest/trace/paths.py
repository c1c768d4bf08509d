"""The serving paths that a request can take through an engine."""

from enum import StrEnum


class ServingPath(StrEnum):
    PLAIN = "plain"
    BATCH = "batch"
    CHUNKS = "chunks"
    PREFIX = "prefix"
    REUSE = "reuse"

    # Only the stress workload takes these.
    WIDE = "wide-batch"
    MIXED = "mixed"
    NEW_PAGE = "new-page"
    LOOK_ALIKE = "look-alike"
    EVICTION = "eviction"
    PREEMPTION = "preemption"
    ABORT = "abort"
    IMAGE_CHUNKS = "image-chunks"
    IMAGE_PREFIX = "image-prefix"


OPTIONAL = tuple(path.value for path in (ServingPath.BATCH, ServingPath.CHUNKS, ServingPath.PREFIX, ServingPath.REUSE))
"""What a case's `paths` key can choose from. Every run takes the plain path."""
WIDE_FROM = 33
"""The fewest requests that decode together in a wide batch."""
