"""Keeping an engine running: one that raises, hangs or dies is replaced."""

import threading
from collections.abc import Callable
from typing import Protocol

from ..backends.base import Prediction
from ..core.clock import Clock
from ..core.errors import HanetError
from ..imaging.frames import Image
from ..sources.base import FAULT_AFTER_S
from .worker import EngineError, Worker

LOAD_TIMEOUT_S = 300.0
"""TensorRT-RTX compiles its kernels when it first loads, and cuDNN tries each of its own."""
_SCAN_TIMEOUT_S = 30.0
_PROMPT_RESTARTS = 3
_AWAITED_RESTARTS = 9
"""After this many in a row, no frame waits for the next, or a dead engine would take days over a recording."""
_PAUSE_S = 10.0
"""Between restarts, once the prompt ones have not helped."""


class RestartingError(EngineError):
    """The frame was not tried."""


class Running(Protocol):
    """An engine as a run sees it."""

    max_batch: int

    def wait_for_the_first(self) -> object: ...

    def send_ahead(self, frames: list[Image]) -> None: ...

    def infer(self, frames: list[Image], retrying: Callable[[str], object]) -> Prediction: ...

    def close(self) -> None: ...


class Supervisor:
    """With `waits`, a frame waits for a restart and is tried once more. Without, it fails at once, so that later
    frames are not held up. A stream waits only if its frames are files in a watched folder, and then without a limit.
    """

    def __init__(
        self, start: Callable[[], Worker], *, realtime: bool, waits: bool, clock: Clock, stop: threading.Event
    ) -> None:
        self._endless = waits and realtime
        self._start, self._waits, self._clock, self._stop = start, waits, clock, stop
        self._worker: Worker | None = start()
        self._since, self._failures, self._cause = clock.now(), 0, ""
        self._timeout_s = FAULT_AFTER_S if realtime else _SCAN_TIMEOUT_S
        self._frame_s, self.max_batch = 0.0, 1

    def wait_for_the_first(self) -> Worker:
        """An engine that cannot load even once is bad input, not a fault."""
        assert self._worker is not None
        if not self._worker.ready(LOAD_TIMEOUT_S):
            raise HanetError(f"the engine did not load in {LOAD_TIMEOUT_S:.0f} s")
        self._frame_s, self.max_batch = self._worker.engine_s, self._worker.max_batch
        return self._worker

    def send_ahead(self, frames: list[Image]) -> None:
        """Let a sound engine start on a batch that `infer` will be given later."""
        if self._worker and not self._failures:
            self._worker.send_ahead(frames)

    def infer(self, frames: list[Image], retrying: Callable[[str], object] = lambda reason: None) -> Prediction:
        """`retrying` hears of a failure before the frame waits for its next try. A batch gets one try."""
        tries = 2 if self._waits and len(frames) == 1 else 1
        while True:
            worker = None
            try:
                if (worker := self._loaded()) is None:
                    break
                prediction = worker.infer(frames, max(self._timeout_s, 10 * self._frame_s * len(frames)))
            except (EngineError, OSError) as error:
                self._replace(str(error))
                if worker or not self._endless:
                    tries -= 1
                if not tries:
                    raise (EngineError if worker else RestartingError)(f"the engine failed: {error}") from error
                retrying(f"the engine failed: {error}")
            else:
                self._failures = 0
                return prediction
        raise RestartingError(f"the engine is restarting, after it failed: {self._cause}")

    def _loaded(self) -> Worker | None:
        if self._worker is None and (self._endless or (self._waits and self._failures <= _AWAITED_RESTARTS)):
            self._clock.wait_until(self._since + _PAUSE_S, self._stop)
        if self._worker is None and self._clock.now() >= self._since + _PAUSE_S - 1e-3:
            self._worker, self._since = self._start(), self._clock.now()
        while self._worker and not self._worker.ready(0.2 if self._waits else 0):
            if self._clock.now() - self._since > LOAD_TIMEOUT_S:
                raise EngineError(f"it did not load in {LOAD_TIMEOUT_S:.0f} s")
            if not self._waits or self._stop.is_set():
                return None
        return self._worker

    def _replace(self, cause: str) -> None:
        if self._worker:
            self._worker.kill()
        self._worker, self._since, self._failures, self._cause = None, self._clock.now(), self._failures + 1, cause
        if self._failures <= _PROMPT_RESTARTS:
            self._since -= _PAUSE_S

    def close(self) -> None:
        if self._worker:
            self._worker.close()
