"""An engine as a run sees it, whether it is in this process, in one of its own, or shared with other runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from ..backends.base import Engine, Prediction
from ..core.errors import HanetError
from ..imaging.frames import Image

Answer: TypeAlias = Callable[[], Prediction]
"""Waits for a batch's prediction, or raises an `EngineError`."""


class EngineError(HanetError):
    """The engine raised an error, did not answer, or died."""


class RestartingError(EngineError):
    """The frame was not tried. If the restart is `awaited`, the frame is to be submitted until it is."""

    def __init__(self, message: str, awaited: bool = False) -> None:
        super().__init__(message)
        self.awaited = awaited


class Running(Protocol):
    waits: bool
    """Whether a frame can wait for a restart, to be tried once more. Otherwise later frames would be held up."""

    def ready(self) -> int:
        """Waits until it has loaded. Returns how many frames are worth sending at once."""

    def submit(self, frames: list[Image]) -> Answer: ...

    def close(self) -> None: ...


@dataclass
class InProcess:
    engine: Engine
    waits: bool = False

    def ready(self) -> int:
        return self.engine.max_batch

    def submit(self, frames: list[Image]) -> Answer:
        prediction = self.engine.infer(np.stack(frames))
        return lambda: prediction

    def close(self) -> None:
        self.engine.close()
