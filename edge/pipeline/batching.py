"""The stage that sends frames to an engine in batches, before their turn. Batches change no status and no score."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ..backends.base import Engine, Prediction
from ..bundle.manifest import Manifest
from ..bundle.model import Preprocessing
from ..bundle.readout import Readout
from ..imaging.frames import Floats, HeatMap, Image
from ..inference.running import Answer, EngineError, InProcess, RestartingError, Running
from ..study.events import Status

_Item = TypeVar("_Item")


class Outcome(NamedTuple):
    status: Status
    reason: str | None = None
    score: float | None = None
    cam: Floats | None = None
    label: str | None = None
    embedding: Floats | None = None
    scores: dict[str, float] | None = None
    """Of each flagged class."""
    region: HeatMap | None = None
    unfamiliar: str | None = None
    flagged: bool | None = None
    past_threshold: float = 0
    model: str = ""

    @property
    def shown(self) -> HeatMap | None:
        return self.cam if self.region is None else self.region


def outcomes(prediction: Prediction, readout: Readout) -> Iterator[Outcome]:
    for row, (score, own) in enumerate(zip(prediction.scores.tolist(), readout.scores(prediction.logits), strict=True)):
        cam, embedding = prediction.cam[row], None if prediction.embedding is None else prediction.embedding[row]
        scored = Outcome("scored", None, score, cam, readout.label(own), embedding, own, readout.region(cam))
        yield scored if math.isfinite(score + sum(own.values())) else Outcome("failed", "the score is not finite")


@dataclass(frozen=True)
class RunningModel:
    engine: Running
    readout: Readout
    view: Preprocessing | None = None
    """If frames are to be scaled down for it."""

    def submit(self, frames: list[Image]) -> Answer:
        return self.engine.submit(list(map(self.view.prepare, frames)) if self.view else frames)

    @classmethod
    def in_process(cls, engine: Engine, manifest: Manifest) -> "RunningModel":
        return cls(InProcess(engine), manifest.readout, manifest.preprocessing)

    def of_frame(self, frame: Image) -> Outcome:
        return _Batch(self, [frame]).outcome(0)


class _Batch:
    def __init__(self, model: RunningModel, frames: list[Image]) -> None:
        self._answer, self._readout = model.submit(frames), model.readout
        self._outcomes: list[Outcome] = []

    def outcome(self, row: int) -> Outcome:
        self._outcomes = self._outcomes or list(outcomes(self._answer(), self._readout))
        return self._outcomes[row]


@dataclass
class Request:
    """What one model makes of one frame. Unless a batch has taken the frame, it is sent when that is first asked."""

    model: RunningModel
    frame: Image
    sent: tuple[_Batch, int] | None = None
    _outcome: Outcome | None = None

    def outcome(self, retrying: Callable[[str], object] = lambda reason: None) -> Outcome:
        """`retrying` hears of a failure before the frame is tried again. One bad frame must not take others."""
        tries = 2 if self.model.engine.waits else 1
        while self._outcome is None:
            sent, self.sent = self.sent, None
            try:
                batch, row = sent or (_Batch(self.model, [self.frame]), 0)
                self._outcome = batch.outcome(row)
            except EngineError as error:
                tries -= not (sent or (isinstance(error, RestartingError) and error.awaited))
                if tries:
                    retrying(str(error))
                else:
                    self._outcome = Outcome("failed", str(error))
        return self._outcome


class Batcher(Generic[_Item]):
    """Items leave in their order, one batch behind, so that the engine works while the batch before is judged.

    `wanted` gives an item's request, if that will probably be asked. No batch waits for more than `span` items.
    """

    def __init__(self, most: int, span: int, wanted: Callable[[_Item], Request | None]) -> None:
        self._most, self._span, self._wanted = most, span, wanted
        self._flying: list[_Item] = []
        self._gathered: list[_Item] = []
        self._requests: list[Request] = []

    def add(self, items: Iterable[_Item]) -> list[_Item]:
        leaving = []
        for item in items:
            self._gathered.append(item)
            if self._most > 1 and (request := self._wanted(item)):
                self._requests.append(request)
            if len(self._requests) == self._most or len(self._gathered) >= self._span:
                leaving += self._send()
        return leaving

    def flush(self) -> list[_Item]:
        return self._send() + self._send()

    def _send(self) -> list[_Item]:
        """A GPU keeps a graph for each size, so sizes are powers of two. A lone frame goes at its turn."""
        while len(self._requests) > 1:
            rows = 1 << (len(self._requests).bit_length() - 1)
            taken, self._requests = self._requests[:rows], self._requests[rows:]
            with suppress(EngineError):  # Each then goes alone, and tells of the failure.
                batch = _Batch(taken[0].model, [request.frame for request in taken])
                for row, request in enumerate(taken):
                    request.sent = batch, row
        leaving, self._flying, self._gathered, self._requests = self._flying, self._gathered, [], []
        return leaving
