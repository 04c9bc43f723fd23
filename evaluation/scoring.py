"""Running engines over a labelled set, one frame in memory at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..edge import Bundle, Crop, HanetError, Progress, prepare
from ..edge.backends import cpu_backend
from ..edge.backends.base import Engine
from ..edge.bundle.manifest import Preprocessing, Used
from ..edge.core.errors import listing
from ..edge.imaging.frames import Floats, Image, blank_reason, cropped, frame_hash, small_copy
from ..edge.inference.engines import EngineSpec
from .labels import LabelledSet, Sample, case_hash
from .metrics import Flags


@dataclass(frozen=True)
class Frames:
    """A set's ulcer and normal frames, all known to be readable."""

    data: LabelledSet
    samples: Sequence[Sample]
    hashes: Sequence[str]
    preprocessing: Preprocessing
    crop: Crop | None = None

    @classmethod
    def check(
        cls, data: LabelledSet, preprocessing: Preprocessing, progress: Progress, crop: Crop | None = None
    ) -> "Frames":
        """Decode every frame first: that takes seconds, and scoring a set that cannot be used takes minutes."""
        samples = data.judged()
        for note in data.notes:
            progress.note(note)
        if others := Counter(sample.label for sample in data.samples if sample.kind == "other"):
            progress.note(
                f"Left out of {data.name}: {listing([f'{n} {label!r}' for label, n in others.most_common()], 20)}"
            )
        if data.duplicates:
            progress.note(f"Counted once in {data.name}: {listing(data.duplicates, 3)}")
        hashes, blank = [], []
        for sample in progress.track(samples, "Checking frames", len(samples)):
            image = sample.read()
            hashes.append(frame_hash(image))
            if blank_reason(small_copy(prepare(cropped(image, crop), preprocessing.size)), preprocessing.mask_share):
                blank.append(sample)
        if blank:
            raise HanetError(f"{data.name} has blank frames, which a run never scores: {listing(blank, 3)}")
        return cls(data, samples, hashes, preprocessing, crop)

    def __getitem__(self, place: int) -> Image:
        return prepare(cropped(self.samples[place].read(), self.crop), self.preprocessing.size)

    def __iter__(self) -> Iterator[Image]:
        return (self[place] for place in range(len(self.samples)))

    @property
    def truth(self) -> Flags:
        return np.array([sample.kind == "ulcer" for sample in self.samples])

    @property
    def cases(self) -> list[str | None]:
        return [sample.case for sample in self.samples]

    @property
    def areas(self) -> Floats:
        return np.array([sample.area or 0.0 for sample in self.samples])

    @property
    def used(self) -> Used:
        return Used.of(self.hashes, (s.case_hash for s in self.samples), (case_hash(s.video) for s in self.samples))

    def margins(self, engine: Engine, label: str, progress: Progress) -> Floats:
        return np.array([engine.margin(frame) for frame in progress.track(self, label, len(self.samples))])


def reference_spec(bundle: Bundle) -> EngineSpec:
    """The FP32 graph on the CPU, which `export` checked against PyTorch. It needs neither torch nor a GPU."""
    return EngineSpec(bundle, cpu_backend(), "fp32")


def reference_margins(bundle: Bundle, frames: Frames, progress: Progress) -> Floats:
    bundle.require_trained()
    with reference_spec(bundle).open(progress) as engine:
        margins = frames.margins(engine, "Scoring with the FP32 reference", progress)
    if broken := [sample for sample, margin in zip(frames.samples, margins, strict=True) if not np.isfinite(margin)]:
        raise HanetError(f"the FP32 reference gives no finite score for {listing(broken, 3)}")
    return margins
