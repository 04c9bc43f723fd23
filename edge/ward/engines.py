"""The engines that a ward's examinations share: one for each release that is in use, which is nearly always one."""

import threading
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from ..bundle.folder import Bundle
from ..core.clock import Clock
from ..inference.engines import EngineSpec
from ..inference.sharing import EngineShare, SharedEngine
from ..inference.supervisor import Running
from ..inference.worker import Worker
from ..pipeline.feed import Reading
from ..pipeline.monitor import Monitor
from ..sources import Source


class EnginePool:
    def __init__(self) -> None:
        self._engines: dict[tuple[Path, str], SharedEngine] = {}
        self._users: Counter[Path] = Counter()
        self._lock = threading.Lock()

    def engine(self, spec: EngineSpec) -> SharedEngine:
        with self._lock:
            if (key := (spec.bundle.path.resolve(), f"{spec} {spec.built().sha256}")) not in self._engines:
                self._engines[key] = SharedEngine(partial(Worker, spec, batches=True), Clock())
            return self._engines[key]

    def hold(self, bundle: Bundle) -> None:
        with self._lock:
            self._users[bundle.path.resolve()] += 1

    def release(self, bundle: Bundle) -> None:
        """A release's engines, its screen's too, are closed with its last user."""
        with self._lock:
            self._users[path := bundle.path.resolve()] -= 1
            unused = [] if self._users[path] else [key for key in self._engines if key[0].is_relative_to(path)]
            closing = [self._engines.pop(key) for key in unused]
        for engine in closing:
            engine.close()


class SharingMonitor(Monitor):
    def __init__(self, pool: EnginePool, bundle: Bundle, source: Source, out: Path, **options: Any) -> None:
        self._pool = pool
        super().__init__(bundle, source, out, realtime=True, **options)

    def _running(self, spec: EngineSpec, reading: Reading, realtime: bool, waits: bool) -> Running:
        return EngineShare(self._pool.engine(spec), reading.period, waits, self._stop)
