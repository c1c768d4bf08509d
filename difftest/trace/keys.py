"""The keys of the tensors in an engine's step files, and of the series that are measured from them.

A key is a list of parts joined with "|". Saved captures hold keys, so their spelling is part of format 1.

    POINT|SLOT|CALL             a module's input or output; CALL counts its calls within one step
    POINT|experts|0             the experts that a router chose, [tokens, k]
    MODULE|inner.SIDE           a tensor inside a module, for bisect
    cache|REQUEST|LAYER|KIND    what a cache holds for one request of the step
    logits|all, logits|sampled  [rows, vocabulary]
    mrope                       the M-RoPE positions of a step with a video, [tokens, 3]
    KEY|rows, KEY|positions     the step's row or the position that each row of KEY belongs to
    POINT|SIDE                  a series
"""

CACHE, EXPERTS, INNER = "cache", "experts", "inner."
ALL_LOGITS, SAMPLED_LOGITS = "logits|all", "logits|sampled"
POSITIONS = "mrope"


def join(*parts: object) -> str:
    return "|".join(map(str, parts))


def split(key: str) -> list[str]:
    return key.split("|")


def rows(key: str) -> str:
    return join(key, "rows")
