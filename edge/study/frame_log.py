"""Every frame's time and result, by its index, in a few bytes each."""

import bisect
import math
from array import array
from typing import Any, get_args

from .events import FrameEvent, Status

_STATUSES = get_args(Status)


class FrameLog:
    def __init__(self) -> None:
        self._indices, self._times, self._scores, self._kinds = array("q"), array("d"), array("f"), array("b")
        self._by_class: dict[str, array[float]] = {}

    def add(self, event: FrameEvent) -> None:
        for name, score in (event.scores or {}).items():
            own = self._by_class.setdefault(name, array("f"))
            own.extend([math.nan] * (len(self._indices) - len(own)) + [score])
        self._indices.append(event.index)
        self._times.append(event.time_s)
        self._scores.append(math.nan if event.score is None else event.score)
        self._kinds.append(4 * _STATUSES.index(event.status) + 2 * bool(event.unfamiliar) + bool(event.flagged))

    def between(self, first: int, last: int) -> list[dict[str, Any]]:
        """A frame that the disk lost is absent."""
        return [
            {
                "index": self._indices[place],
                "time_s": self._times[place],
                "score": None if math.isnan(self._scores[place]) else round(self._scores[place], 4),
                "scores": {
                    name: own[place] for name, own in self._by_class.items() if place < len(own) and own[place] >= 0
                },
                "status": _STATUSES[self._kinds[place] // 4],
                "unfamiliar": bool(self._kinds[place] & 2),
                "flagged": bool(self._kinds[place] & 1),
            }
            for place in range(bisect.bisect_left(self._indices, first), bisect.bisect_right(self._indices, last))
        ]

    def frame(self, index: int) -> dict[str, Any] | None:
        return next(iter(self.between(index, index)), None)

    def index_at(self, time_s: float) -> int:
        """Of the last frame by that time."""
        return self._indices[max(bisect.bisect_right(self._times, time_s + 1e-3) - 1, 0)] if self._indices else 0
