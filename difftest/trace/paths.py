"""The serving paths that a request can take through an engine."""

from enum import StrEnum


class ServingPath(StrEnum):
    PLAIN = "plain"
    BATCH = "batch"
    CHUNKS = "chunks"
    PREFIX = "prefix"
    REUSE = "reuse"


OPTIONAL = tuple(path.value for path in ServingPath if path is not ServingPath.PLAIN)
"""What a case's `paths` key can choose from. Every run takes the plain path."""
