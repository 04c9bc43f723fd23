"""Keeping an engine running: one that raises, hangs or dies is replaced."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..backends.base import Prediction
from ..core.clock import Clock
from ..core.errors import HanetError
from ..imaging.frames import Image
from ..sources.base import FAULT_AFTER_S
from .running import Answer, EngineError, RestartingError
from .worker import Worker

LOAD_TIMEOUT_S = 300.0
"""TensorRT-RTX compiles its kernels when it first loads, and cuDNN tries each of its own."""
_SCAN_TIMEOUT_S = 30.0
_PROMPT_RESTARTS = 3
_AWAITED_RESTARTS = 9
"""After this many in a row, no frame waits for the next, or a dead engine would take days over a recording."""
_PAUSE_S = 10.0
"""Between restarts, once the prompt ones have not helped."""


class Supervisor:
    """With `waits`, `submit` waits for a restart. A stream does so only for a watched folder, and then for ever."""

    def __init__(
        self, start: Callable[[], Worker], *, realtime: bool, waits: bool, clock: Clock, stop: threading.Event
    ) -> None:
        self._endless = waits and realtime
        self._start, self.waits, self._clock, self._stop = start, waits, clock, stop
        self.worker: Worker | None = start()
        self._since, self._failures, self._cause = clock.now(), 0, ""
        self._timeout_s = FAULT_AFTER_S if realtime else _SCAN_TIMEOUT_S
        self.frame_s = 0.0

    def ready(self) -> int:
        """An engine that cannot load even once is bad input, not a fault."""
        assert self.worker is not None
        if not self.worker.ready(LOAD_TIMEOUT_S):
            raise HanetError(f"the engine did not load in {LOAD_TIMEOUT_S:.0f} s")
        self.frame_s = self.worker.engine_s
        return self.worker.max_batch

    def submit(self, frames: list[Image]) -> Answer:
        try:
            worker = self._loaded()
        except (EngineError, OSError) as error:
            self._replace(str(error))
            raise RestartingError(f"the engine failed: {error}", awaited=self._endless) from error
        if worker is None:
            raise RestartingError(f"the engine is restarting, after it failed: {self._cause}")
        with self._watching(worker):
            pending = worker.submit(frames, max(self._timeout_s, 10 * self.frame_s * len(frames)))

        def answer() -> Prediction:
            with self._watching(worker):
                prediction = pending()
            self._failures = 0
            return prediction

        return answer

    @contextmanager
    def _watching(self, worker: Worker) -> Iterator[None]:
        try:
            yield
        except (EngineError, OSError) as error:
            if worker is self.worker:  # Each batch that it had fails, and it is replaced once.
                self._replace(str(error))
            raise EngineError(f"the engine failed: {error}") from error

    def _loaded(self) -> Worker | None:
        if self.worker is None and (self._endless or (self.waits and self._failures <= _AWAITED_RESTARTS)):
            self._clock.wait_until(self._since + _PAUSE_S, self._stop)
        if self.worker is None and self._clock.now() >= self._since + _PAUSE_S - 1e-3:
            self.worker, self._since = self._start(), self._clock.now()
        while self.worker and not self.worker.ready(0.2 if self.waits else 0):
            if self._clock.now() - self._since > LOAD_TIMEOUT_S:
                raise EngineError(f"it did not load in {LOAD_TIMEOUT_S:.0f} s")
            if not self.waits or self._stop.is_set():
                return None
        return self.worker

    def _replace(self, cause: str) -> None:
        if self.worker:
            self.worker.kill()
        self.worker, self._since, self._failures, self._cause = None, self._clock.now(), self._failures + 1, cause
        if self._failures <= _PROMPT_RESTARTS:
            self._since -= _PAUSE_S

    def close(self) -> None:
        if self.worker:
            self.worker.close()
