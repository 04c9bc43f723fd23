"""What a reader's landmarks say: how long the capsule took through each organ, and where a finding lies."""

import itertools
from collections.abc import Mapping

from ..study.changes import LANDMARKS, LandmarkName


class Transit:
    """From each landmark's time. A place that the landmarks do not settle is given as far as they do."""

    def __init__(self, times: Mapping[LandmarkName, float]) -> None:
        self._times = times
        in_order = [times[name] for name in LANDMARKS if name in times]
        self.disordered = any(earlier >= later for earlier, later in itertools.pairwise(in_order))

    @property
    def durations(self) -> dict[str, float]:
        organs = zip(("gastric", "small_bowel"), itertools.pairwise(LANDMARKS), strict=True)
        known = {} if self.disordered else self._times
        return {organ: known[end] - known[start] for organ, (start, end) in organs if start in known and end in known}

    def place(self, time_s: float) -> str | None:
        if self.disordered or not self._times:
            return None
        organs = "oesophagus", "stomach", "small bowel", "colon"
        passed = {place: time_s >= self._times[name] for place, name in enumerate(LANDMARKS) if name in self._times}
        first = max((place + 1 for place, beyond in passed.items() if beyond), default=0)
        last = min((place for place, beyond in passed.items() if not beyond), default=len(LANDMARKS))
        if (first, last) == (2, 2):
            return (
                f"small bowel, {(time_s - self._times['duodenal']) / self.durations['small_bowel']:.0%} of its transit"
            )
        return " or ".join(organs[first : last + 1])
