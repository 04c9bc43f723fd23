"""The engines that a ward's examinations share: one for each release that is in use, which is nearly always one."""

import threading
from collections import Counter
from functools import partial

from ..core.clock import Clock
from ..inference.engines import EngineSpec
from ..inference.sharing import EngineShare, SharedEngine
from ..inference.worker import Worker


class EnginePool:
    """An engine is loaded for its first share, and closed with its last."""

    def __init__(self) -> None:
        self._engines: dict[str, SharedEngine] = {}
        self._shares: Counter[str] = Counter()
        self._lock = threading.Lock()

    def share(self, period: float, spec: EngineSpec, waits: bool, stop: threading.Event) -> EngineShare:
        key = f"{spec.bundle.path.resolve()} {spec} {spec.built().sha256}"
        with self._lock:
            if key not in self._engines:
                self._engines[key] = SharedEngine(partial(Worker, spec, batches=True), Clock())
            self._shares[key] += 1
            return EngineShare(self._engines[key], period, waits, stop, partial(self._release, key))

    def _release(self, key: str) -> None:
        with self._lock:
            self._shares[key] -= 1
            unused = None if self._shares[key] else self._engines.pop(key)
        if unused:
            unused.close()
