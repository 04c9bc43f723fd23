"""One engine for several live runs. Each has one frame waiting at most, so they take turns."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..backends.base import Prediction
from ..core.clock import Clock
from ..imaging.frames import Image
from .running import Answer, EngineError, RestartingError
from .supervisor import Supervisor
from .worker import Worker

_BATCH_S = 0.1
"""The longest that a frame should wait for the others of its batch."""
_BURST = 4
"""Frames by which a run may be ahead of its rate, and still go first."""
_RETRY_S = 0.2


@dataclass(eq=False)
class _Turn:
    frame: Image
    flooding: bool
    alone: bool
    answer: "Future[Prediction]" = field(default_factory=Future)


class SharedEngine:
    """Frames that come at their capsule's rate go first, in their order. A run that sends more gets the time left."""

    def __init__(self, start: Callable[[], Worker], clock: Clock) -> None:
        self.clock, self._closed = clock, threading.Event()
        self._supervisor = Supervisor(start, realtime=True, waits=False, clock=clock, stop=self._closed)
        try:
            max_batch = self._supervisor.ready()
        except BaseException:
            self._supervisor.close()
            raise
        self._most = max(2, min(max_batch, int(_BATCH_S / max(self._supervisor.frame_s, 1e-4))))
        self._waiting: list[_Turn] = []
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="hanet-engine", daemon=True)
        self._thread.start()

    def submit(self, frame: Image, *, flooding: bool, alone: bool) -> Answer:
        with self._changed:
            if self._closed.is_set():
                raise EngineError("the engine is closed")
            self._waiting.append(request := _Turn(frame, flooding, alone))
            self._changed.notify()
        return request.answer.result

    def _next_batch(self) -> list[_Turn]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed.is_set())
            due = [request for request in self._waiting if not request.flooding][: self._most] or self._waiting[:1]
            due = due[:1] if any(request.alone for request in due) else due
            batch = due[: 1 << len(due).bit_length() >> 1]
            self._waiting = [request for request in self._waiting if request not in batch]
        return batch

    def _serve(self) -> None:
        while batch := self._next_batch():
            try:
                together = self._supervisor.submit([request.frame for request in batch])()
            except Exception as error:  # Whatever it is, the runs must not be left waiting.
                for request in batch:
                    request.answer.set_exception(error)
            else:
                for row, request in enumerate(batch):
                    outputs = (None if each is None else each[row : row + 1] for each in vars(together).values())
                    request.answer.set_result(Prediction(*outputs))  # type: ignore[arg-type]

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify()
        self._thread.join()
        self._supervisor.close()


@dataclass
class EngineShare:
    """One run's use of a shared engine, a frame at a time. One that is tried again after a failure goes alone."""

    engine: SharedEngine
    period: float
    waits: bool
    stop: threading.Event
    close: Callable[[], None]
    _due: float = 0.0
    _failed: bool = False

    def ready(self) -> int:
        return 1

    def submit(self, frames: list[Image]) -> Answer:
        (frame,), now = frames, self.engine.clock.now()
        flooding = self._due > now + _BURST * self.period
        self._due = self._due if flooding else max(self._due, now) + self.period
        pending = self.engine.submit(frame, flooding=flooding, alone=self._failed)

        def answer() -> Prediction:
            try:
                prediction = pending()
            except RestartingError as error:
                raise RestartingError(str(error), awaited=self.waits and not self.stop.wait(_RETRY_S)) from error
            except EngineError:
                self._failed = self.waits
                raise
            self._failed = False
            return prediction

        return answer
