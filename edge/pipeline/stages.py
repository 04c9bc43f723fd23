"""What each model makes of a frame, and the frame's one status."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..bundle.readout import logit
from ..imaging.frames import Image
from .alarm import Alarm
from .batching import Outcome, Request, RunningModel
from .familiarity import Familiarity
from .prefilter import Prefilter
from .screen import Screen

_WORST_FIRST = "failed", "dropped", "unreadable", "scored", "skipped"


class Prepared(NamedTuple):
    """A frame as one model sees it."""

    small: Image
    moved: bool
    """It cannot be a view at rest."""
    screened: Request | None
    scored: Request


@dataclass
class Stages:
    """Those that decide one model's flags. A plan makes them."""

    model: RunningModel
    alarm: Alarm
    familiarity: Familiarity
    prefilter: Prefilter | None = None
    screen: Screen | None = None
    name: str = ""
    """What its reasons and faults begin with, among several models."""
    _before: Image | None = None

    def prepare(self, frame: Image, small: Image, batched: bool = False) -> Prepared:
        before, self._before = self._before, small
        moved = batched and (not self.prefilter or self.prefilter.surely_moved(before, small))
        screened = Request(self.screen.model, frame) if self.screen else None
        return Prepared(small, moved, screened, Request(self.model, frame))

    def probably_scored(self, frame: Prepared) -> Request | None:
        cleared = frame.moved and self.screen and frame.screened and self.screen.may_skip(frame.screened.outcome())
        return frame.scored if frame.moved and not cleared else None

    def outcome(
        self, frame: Prepared, time_s: float = 0, in_finding: bool = False, retrying: Callable[[str], object] = str
    ) -> Outcome:
        unfamiliar = self.familiarity.of_picture(frame.small)
        reason = self.prefilter.skip(frame.small, time_s, in_finding) if self.prefilter else None
        if self.screen and frame.screened and not (reason or unfamiliar):
            reason = self.screen.skip(frame.screened.outcome())
        outcome = Outcome("skipped", reason) if reason and not unfamiliar else frame.scored.outcome(retrying)
        return outcome._replace(unfamiliar=unfamiliar or self.familiarity.of_embedding(outcome.embedding))

    def judged(self, outcome: Outcome) -> Outcome:
        """With its flag. Every frame comes here once, even one with no picture."""
        if self.prefilter and outcome.status != "skipped":
            self.prefilter.observe(outcome.score, trusted=not outcome.unfamiliar)
        flagged = self.alarm.update(outcome.score, outcome.status == "skipped")
        past = logit(outcome.score or 0) - logit(self.alarm.threshold) if self.name else 0
        return outcome._replace(flagged=flagged, past_threshold=past, model=self.name)


def leading(outcomes: Sequence[Outcome]) -> Outcome:
    """A model that flags the frame, and of those the one that is furthest past its threshold."""
    return max(outcomes, key=lambda each: (bool(each.flagged), each.score is not None, each.past_threshold))


def merged(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The fields of a frame's event. Where one model has failed, another's flag stands, and its quiet shows nothing."""
    lead, status = leading(outcomes), min((each.status for each in outcomes), key=_WORST_FIRST.index)
    causes = (each.model + each.reason for each in outcomes if each.status == status and each.reason)
    stands = status == "scored" or lead.flagged
    return {
        "status": status,
        "score": lead.score if status == "scored" else None,
        "scores": {name: score for each in outcomes for name, score in (each.scores or {}).items()} or None,
        "flagged": lead.flagged if stands else None,
        "label": lead.label if stands else None,
        "unfamiliar": next((each.model + each.unfamiliar for each in outcomes if each.unfamiliar), None),
        "reason": lead.reason if status in ("dropped", "unreadable") else "; ".join(causes) or None,
    }
