"""Show how two renderings of a prompt differ, in a few lines."""

import difflib
import json
import unicodedata

_MAX_LINES, _WIDTH, _LEAD = 8, 80, 30


def diff(reference: str, engine: str) -> list[str]:
    """Return the changed lines, marked "-" for the reference and "+" for the engine, with a line of context.

    Each line is quoted, so that spaces and line ends show. A long one is cut to the part where the sides first differ.
    """
    ours, theirs = reference.splitlines(keepends=True), engine.splitlines(keepends=True)
    look_alike = unicodedata.normalize("NFKC", reference) == unicodedata.normalize("NFKC", engine)

    def shown(mark: str, line: str, start: int) -> str:
        cut = json.dumps(line[start : start + _WIDTH], ensure_ascii=look_alike)
        return f"{mark} {'...' * (start > 0)}{cut}{'...' * (len(line) > start + _WIDTH)}"

    lines = []
    for group in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_grouped_opcodes(1):
        for kind, our_start, our_end, their_start, their_end in group:
            removed, added = ours[our_start:our_end], theirs[their_start:their_end]
            if kind == "equal":
                lines += [shown(" ", line, 0) for line in removed]
                continue
            shared = _shared_start(removed[0], added[0]) if removed and added else 0
            start = shared - _LEAD if shared > _WIDTH - _LEAD else 0
            for mark, side in (("-", removed), ("+", added)):
                kept = side[: _MAX_LINES // 2 - 1]
                lines += [shown(mark, line, 0 if number else start) for number, line in enumerate(kept)]
                lines += [f"{mark} and {len(side) - len(kept)} more lines"] if len(side) > len(kept) else []
    return lines if len(lines) <= _MAX_LINES + 1 else [*lines[: _MAX_LINES + 1], "  and more below that"]


def _shared_start(left: str, right: str) -> int:
    shortest = min(len(left), len(right))
    return next((at for at in range(shortest) if left[at] != right[at]), shortest)
