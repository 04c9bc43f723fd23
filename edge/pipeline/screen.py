"""The prefilter's second stage: a small model scores every frame, and the full one those above a cut."""

from collections import deque

from .batching import Outcome, RunningModel
from .familiarity import Familiarity

AUDIT_EVERY = 20
"""Of the frames below the cut, the full model still scores one in so many."""
_AFTER_A_MISS = 4
_AUDITS, _MISSES = 40, 3
"""So many misses among the last audits are a fault. With one in 250 expected, that is once in 20 examinations."""
SCREENED = "screen"


def clears(outcome: Outcome, cut: float, familiarity: Familiarity) -> bool:
    """Whether the small model's outcome lets a frame be skipped. `familiarity` is from that model's own profile."""
    return outcome.score is not None and outcome.score < cut and not familiarity.of_embedding(outcome.embedding)


class Screen:
    """Call `observe` with the full model's outcome for every frame. While it is missing flags, it skips nothing."""

    def __init__(self, model: RunningModel, cut: float, threshold: float, familiarity: Familiarity) -> None:
        self.model, self._cut, self._threshold, self._familiarity = model, cut, threshold, familiarity
        self._audits = deque[bool](maxlen=_AUDITS)
        self._since_audit = self._audits_owed = 0
        self._auditing = self._missing = self._after_unfamiliar = False
        self._failure: str | None = None

    @property
    def trouble(self) -> str | None:
        missing = "the screen is skipping frames that the full model flags" if self._missing else None
        cause = missing or (self._failure and f"the screen gives no score ({self._failure})")
        return cause and f"{cause}, so the full model now scores every frame"

    def may_skip(self, outcome: Outcome) -> bool:
        """For a frame whose turn has not come."""
        return clears(outcome, self._cut, self._familiarity) and not (self._missing or self._after_unfamiliar)

    def skip(self, outcome: Outcome) -> str | None:
        """From the small model's outcome: why this familiar frame needs no score, or None."""
        self._failure = outcome.reason
        if not clears(outcome, self._cut, self._familiarity) or self._after_unfamiliar:
            return None
        self._since_audit += 1
        self._auditing = self._missing or self._audits_owed > 0 or self._since_audit >= AUDIT_EVERY
        if self._auditing:
            return None
        return f"{SCREENED}: the small model scores it {outcome.score:.3g}, below its cut of {self._cut:.3g}"

    def observe(self, frame: Outcome) -> None:
        audited, self._auditing = self._auditing, False
        if frame.score is None:
            return
        self._after_unfamiliar = bool(frame.unfamiliar)
        if audited:
            self._audits.append(missed := frame.score >= self._threshold)
            self._since_audit, self._audits_owed = 0, _AFTER_A_MISS if missed else max(self._audits_owed - 1, 0)
            self._missing = sum(self._audits) >= (1 if self._missing else _MISSES)
