"""Word the progress of long work as a line with a bar and an estimate.

The line is plain text, since it also goes to logs, to pytest and from a Ray node. For the same reason there are few.
"""

from __future__ import annotations

_QUIET_SECONDS = 10.0
"""Work that takes less than this shows no bar."""
_LEAST_GAP, _MOST_GAP = 3.0, 60.0
_CELLS = 20


class ProgressBar:
    def __init__(self) -> None:
        self._doing: str | None = None

    def line(self, doing: str, share: float, now: float) -> str | None:
        """Return the line to show at the time `now`, or None if there is nothing new enough to say."""
        if doing != self._doing or share < self._first_share:
            self._doing, self._started, self._shown, self._cells = doing, now, now, -1
            self._first_share: float = share
        cells = int(share * _CELLS)
        gap = _LEAST_GAP if cells > self._cells else _MOST_GAP
        if now - self._started < _QUIET_SECONDS or now - self._shown < gap or not self._first_share < share < 1:
            return None
        self._shown, self._cells = now, cells
        left = (now - self._started) * (1 - share) / (share - self._first_share)
        return f"{doing} [{'#' * cells}{'.' * (_CELLS - cells)}] {int(share * 100)}%, about {_duration(left)} left"


def _duration(seconds: float) -> str:
    if seconds < 55:
        return f"{max(5, 5 * round(seconds / 5))} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
