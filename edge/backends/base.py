"""The two interfaces that every backend implements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..bundle.folder import Bundle
from ..bundle.manifest import Precision
from ..bundle.readout import Readout, score_of
from ..core.errors import CheckFailedError, HanetError, listing
from ..core.machine import cpu_name
from ..imaging.frames import Floats, Image
from ..imaging.heat_maps import moved_back

MAX_BATCH = 64
UNKNOWN = "unknown"
"""The precision of a convolution of which the backend says nothing that can be read."""


def largest_batch(size: int) -> int:
    """A power of two, from 8 frames of 1024 pixels to 64 of 360. The limit is the memory that batches wait in."""
    return min(MAX_BATCH, 1 << max(3, ((8 << 20) // size**2).bit_length() - 1))


def halves(batch: Image, lane: int) -> list[Image]:
    """For a GPU's two lanes of up to `lane` frames: one is uploaded or downloaded while the other computes."""
    return np.array_split(batch, 2) if len(batch) >= min(8, lane + 1) else [batch]


def padded(rows: int, lane: int) -> int:
    """A GPU keeps a graph for each size of batch, so there are few: 1, 4, 16, and a whole lane."""
    return min(lane, 1 << 2 * (((rows - 1).bit_length() + 1) // 2))


@dataclass(frozen=True)
class Prediction:
    logits: Floats
    """N x 2, with the flagged classes at index 1. If there are several of those, the model's own logits follow."""
    cam: Floats
    """N x h x w: each place's evidence for a flag. It is 1 x 1 for a model that has no heat map."""
    embedding: Floats | None = None
    """N x d: the pooled features that the last layer reads, if the engine gives them."""

    @property
    def log_odds(self) -> Floats:
        with np.errstate(invalid="ignore"):
            return self.logits[:, 1].astype(np.float64) - self.logits[:, 0]

    @property
    def scores(self) -> Floats:
        return score_of(self.log_odds)


class Engine(AbstractContextManager["Engine"]):
    """A loaded engine. Any thread may use it, one at a time."""

    max_batch = 1
    preparing_s = 0.0
    """Of the last call, what went into normalising frames. Our own engines do that inside their graph."""
    heat_map_offset: tuple[float, float] | None = None
    """The bundle's, which `infer` undoes."""
    readout = Readout()
    """The bundle's, whose thresholds by class `infer` applies."""

    def __init__(self, size: int) -> None:
        self.size = size

    def infer(self, frames: Image) -> Prediction:
        """Score uint8 RGB frames, N x size x size x 3. The results are the caller's to keep."""
        if frames.dtype != np.uint8 or frames.shape[1:] != (self.size, self.size, 3) or not len(frames):
            got = " x ".join(map(str, frames.shape))
            raise HanetError(
                f"the engine takes uint8 frames, N x {self.size} x {self.size} x 3; got {frames.dtype}, {got}"
            )
        batches = (frames[start : start + self.max_batch] for start in range(0, len(frames), self.max_batch))
        outputs = zip(*(self._run(np.ascontiguousarray(batch)) for batch in batches), strict=True)
        logits, cam, *rest = map(np.concatenate, outputs)
        cam = moved_back(cam, self.heat_map_offset) if self.heat_map_offset else cam
        return Prediction(self.readout.shifted(logits), cam, *rest)

    def log_odds(self, frame: Image) -> float:
        return float(self.infer(frame[None]).log_odds[0])

    @abstractmethod
    def _run(self, batch: Image) -> tuple[Floats, ...]:
        """Logits, heat maps and perhaps embeddings, in arrays that nothing else writes to.

        There are at most `max_batch` frames, and they are contiguous.
        """

    def close(self) -> None:
        """Free what the garbage collector cannot, which is GPU memory."""

    def __exit__(self, *exception: object) -> None:
        self.close()


class Backend(ABC):
    """Builds and loads one runtime's engines. Nothing heavy is imported until one of those two is asked for."""

    name: ClassVar[str]
    suffix: ClassVar[str | None]
    """Of its engine files; None if it runs the weights as they are."""

    gives_embedding: ClassVar[bool] = False
    """Whether its engines also give the network's pooled features, where the network has any."""

    layer_information: str | None = None
    """The runtime's own account of the last engine that it built, if it gives one."""

    @abstractmethod
    def problem(self) -> str | None:
        """Why it cannot run engines here, and what to install."""

    def gpu_problem(self) -> str | None:
        """Why it cannot use the GPU that is there, although it is installed."""
        return None

    def can_load(self, bundle: Bundle) -> bool:
        return True

    def build_problem(self) -> str | None:
        return self.problem()

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def precisions(self) -> tuple[Precision, ...]:
        """What it really computes in on this machine, fastest first."""

    def processor(self) -> str:
        """What its engines run on. A verdict holds for this alone."""
        return cpu_name()

    def target(self) -> str:
        """What its engines are built for."""
        return self.processor()

    @abstractmethod
    def compile(self, bundle: Bundle, precision: Precision, engine: Path) -> dict[str, int]:
        """Write the engine, and return how many convolutions it has in each precision."""

    @abstractmethod
    def load(self, bundle: Bundle, precision: Precision, engine: Path) -> Engine: ...


def check_compiled(backend: str, asked: Mapping[str, str], got: Mapping[str, str]) -> dict[str, int]:
    """Refuse an engine with a convolution that is shown to be in another precision than the graph asked for."""
    if wrong := [f"{name} ({got[name]}, not {kind})" for name, kind in asked.items() if got.get(name, kind) != kind]:
        raise CheckFailedError(
            f"{backend} did not compile {len(wrong)} of {len(asked)} convolutions as asked: {listing(wrong, 3)}"
        )
    return dict(Counter(got.get(name, UNKNOWN) for name in asked))
