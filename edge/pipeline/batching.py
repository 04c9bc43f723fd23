"""Getting a frame's score from the engine, together with those of the frames that are queued behind it."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from ..backends.base import Prediction
from ..bundle.manifest import Classes
from ..imaging.frames import Floats
from ..inference.supervisor import Supervisor
from ..inference.worker import BATCHES, EngineError
from ..study.events import Status
from .feed import Arrival
from .prefilter import Prefilter


class Outcome(NamedTuple):
    status: Status
    reason: str | None = None
    score: float | None = None
    cam: Floats | None = None
    label: str | None = None
    embedding: Floats | None = None


class Scoring(Protocol):
    def score(self, arrival: Arrival, retrying: Callable[[str], None]) -> Outcome: ...


def outcomes(prediction: Prediction, classes: Classes) -> Iterator[Outcome]:
    for row, score in enumerate(prediction.scores.tolist()):
        embedding = None if prediction.embedding is None else prediction.embedding[row]
        scored = Outcome("scored", None, score, prediction.cam[row], classes.label(prediction.logits[row]), embedding)
        yield scored if math.isfinite(score) else Outcome("failed", "the score is not finite")


class Batcher:
    """`upcoming` gives the queued frames. Each still gets its own decision later, so batches change no status."""

    def __init__(
        self,
        engine: Supervisor,
        classes: Classes,
        prefilter: Prefilter | None,
        upcoming: Callable[[], list[Arrival]] = list,
    ) -> None:
        self._engine, self._prefilter, self._upcoming = engine, prefilter, upcoming
        self._classes = classes
        self._ahead: dict[int, Outcome] = {}
        self._singly_until = -1

    def score(self, arrival: Arrival, retrying: Callable[[str], None]) -> Outcome:
        """`retrying` hears of a failure before the frame is tried again."""
        if arrival.index not in self._ahead:
            batch = self._batch(arrival)
            self._ahead = self._infer(batch, retrying)
            if len(batch) > 1 and (reason := self._ahead[arrival.index].reason):
                self._singly_until = batch[-1].index  # One frame may be to blame, and must not take the others with it.
                retrying(reason)
                self._ahead = self._infer([arrival], retrying)
        return self._ahead.pop(arrival.index)

    def _batch(self, arrival: Arrival) -> list[Arrival]:
        """It ends before the first frame that the prefilter might skip."""
        batch = [arrival]
        for after in self._upcoming() if arrival.index > self._singly_until else ():
            if self._prefilter and not self._prefilter.surely_moved(batch[-1].small, after.small):
                break
            batch.append(after)
        return batch[: max(size for size in BATCHES if size <= len(batch))]

    def _infer(self, batch: list[Arrival], retrying: Callable[[str], None]) -> dict[int, Outcome]:
        try:
            prediction = self._engine.infer([each.frame for each in batch if each.frame is not None], retrying)
        except EngineError as error:  # One bad frame must not end an examination.
            return {each.index: Outcome("failed", str(error)) for each in batch}
        return dict(zip((each.index for each in batch), outcomes(prediction, self._classes), strict=True))
