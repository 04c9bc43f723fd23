"""From scores to flags. With no alarm rule, every frame at the threshold is flagged."""

from collections import deque

from ..bundle.manifest import AlarmRule


class Alarm:
    """A frame that was lost, or came before the run, may have shown the lesion. So it counts towards an alarm."""

    def __init__(self, threshold: float, rule: AlarmRule | None = None) -> None:
        self.threshold, self._rule = threshold, rule
        self._recent = deque([True] * rule.window, rule.window) if rule else deque[bool](maxlen=0)

    def update(self, score: float | None, skipped: bool = False) -> bool | None:
        """Take the next frame, and say whether it is flagged. None if it has no score."""
        self._recent.append(not skipped if score is None else score >= self.threshold)
        if score is None:
            return None
        confirmed = self._rule is None or score >= self._rule.at_once or sum(self._recent) >= self._rule.needed
        return score >= self.threshold and confirmed
