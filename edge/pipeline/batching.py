"""Getting a frame's score from the engine, together with those of the frames that are queued behind it."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

from ..backends.base import Engine, Prediction
from ..bundle.manifest import Classes
from ..imaging.frames import Floats, Image, resize
from ..inference.supervisor import Running
from ..inference.worker import IN_FLIGHT, EngineError
from ..study.events import Status
from .feed import Arrival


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


class Direct:
    """An engine in this process, one frame at a time. Frames are scaled down to its size."""

    def __init__(self, engine: Engine, classes: Classes) -> None:
        self._engine, self._classes = engine, classes

    def of_frame(self, frame: Image) -> Outcome:
        return next(outcomes(self._engine.infer(resize(frame, self._engine.size)[None]), self._classes))

    def score(self, arrival: Arrival, retrying: Callable[[str], None]) -> Outcome:
        assert arrival.frame is not None
        return self.of_frame(arrival.frame)


class _Batch(NamedTuple):
    indices: list[int]
    frames: list[Image]


class Batcher:
    """`upcoming` gives the queued frames after an index that will probably need a score.

    Each still gets its own decision later, so batches change no status. With `size`, frames are scaled down to that.
    """

    def __init__(
        self,
        engine: Running,
        classes: Classes,
        upcoming: Callable[[Arrival, int], Iterable[Arrival]] = lambda arrival, after: (),
        size: int | None = None,
    ) -> None:
        self._engine, self._classes, self._upcoming, self._size = engine, classes, upcoming, size
        self._flying: deque[_Batch] = deque()
        self._ahead: dict[int, Outcome] = {}
        self._singly_until = self._sent_until = -1

    def score(self, arrival: Arrival, retrying: Callable[[str], None]) -> Outcome:
        """`retrying` hears of a failure before the frame is tried again."""
        while arrival.index not in self._ahead:
            self._send(arrival)
            batch = self._flying.popleft()
            self._ahead = {index: outcome for index, outcome in self._ahead.items() if index > arrival.index}
            try:
                prediction = self._engine.infer(batch.frames, retrying)
            except EngineError as error:  # One bad frame must not end an examination.
                if batch.indices == [arrival.index]:
                    return Outcome("failed", str(error))
                self._singly_until = self._sent_until  # One frame may be to blame, and must not take the others.
                self._flying.clear()
                retrying(str(error))
            else:
                self._ahead |= zip(batch.indices, outcomes(prediction, self._classes), strict=True)
        return self._ahead.pop(arrival.index)

    def _send(self, arrival: Arrival) -> None:
        """See that this frame is on its way, and a full batch behind it."""
        most, own = self._engine.max_batch, not any(arrival.index in batch.indices for batch in self._flying)
        waiting = [arrival] if own else []
        if arrival.index > self._singly_until:
            room = most * max(IN_FLIGHT - len(self._flying), 0) - len(waiting)
            waiting += itertools.islice(self._upcoming(arrival, max(arrival.index, self._sent_until)), max(room, 0))
        while own or len(waiting) >= most:
            rows, own = min(most, 1 << (len(waiting).bit_length() - 1)), False
            taken, waiting = waiting[:rows], waiting[rows:]
            frames = [each.frame for each in taken if each.frame is not None]
            frames = [resize(frame, self._size) for frame in frames] if self._size else frames
            self._flying.append(_Batch([each.index for each in taken], frames))
            self._sent_until = max(self._sent_until, taken[-1].index)
            self._engine.send_ahead(frames)
