"""Running engines over a labelled set, one frame in memory at a time."""

import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..edge import Bundle, Crop, HanetError, Progress
from ..edge.backends import cpu_backend
from ..edge.backends.base import Engine
from ..edge.bundle.manifest import Used
from ..edge.bundle.model import Classes, Preprocessing
from ..edge.bundle.profile import Profile
from ..edge.bundle.readout import score_of
from ..edge.core.errors import listing
from ..edge.imaging.descriptors import appearance
from ..edge.imaging.field import shown
from ..edge.imaging.frames import Floats, Image, blank_reason, cropped, encode_jpeg, frame_hash, prepare, resize
from ..edge.inference.engines import EngineSpec
from .labels import LabelledSet, case_hash
from .localisation import Pointed
from .metrics import Flags
from .profile import PROFILE_FRAMES, profile_of

MAX_KEPT_BYTES = 4 << 30


class Scored(NamedTuple):
    log_odds: Floats
    labels: NDArray[np.str_]
    profile: Profile | None = None
    by_class: Floats | None = None
    """The log odds of each flagged class."""
    pointed: Mapping[int, Pointed] = {}

    def flags(self, threshold: float) -> Flags:
        return score_of(self.log_odds) >= threshold


class Frames:
    """A set's lesion and normal frames, all known to be readable.

    Each is decoded once and then waits in a temporary file, up to 4 GB or half the free space. Any more are decoded
    again when they are needed.
    """

    def __init__(
        self,
        data: LabelledSet,
        preprocessing: Preprocessing,
        progress: Progress,
        crop: Crop | None = None,
        classes: Classes | None = None,
    ) -> None:
        """Decode every frame first: that takes seconds, and scoring a set that cannot be used takes minutes."""
        self.classes = classes or Classes()
        data = data.for_classes(self.classes)
        self.data, self.samples, self.preprocessing, self.crop = data, data.judged(), preprocessing, crop
        self.name, self.counts = data.name, data.counts()
        for note in data.notes:
            progress.note(note)
        if others := Counter(sample.label for sample in data.samples if sample.kind == "other"):
            labels = [f"{count} {label!r}" for label, count in others.most_common()]
            progress.note(f"Left out of {data.name}: {listing(labels, 20)}")
        if data.duplicates:
            progress.note(f"Counted once in {data.name}: {listing(data.duplicates, 3)}")
        self._kept = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lives as long as this object)
        weakref.finalize(self, self._kept.close)
        room = min(MAX_KEPT_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        self.hashes, blank, self.areas = [], [], np.array([sample.area or 0.0 for sample in self.samples])
        self._shapes: dict[int, tuple[int, int]] = {}
        """Of the pictures whose lesions have places."""
        for sample in progress.track(self.samples, f"Checking {data.name}", len(self.samples)):
            self.hashes.append(frame_hash(image := sample.read()))
            frame, place = preprocessing.prepare(cropped(image, crop)), len(self.hashes) - 1
            if sample.kind == "lesion" and (lesion := sample.lesion(self.classes, *image.shape[:2])) is not None:
                self._shapes[place] = image.shape[:2]
                self.areas[place] = sample.area or cropped(lesion.view(np.uint8), crop).mean()
            if blank_reason(preprocessing.small_copy(frame), preprocessing.mask_share):
                blank.append(sample)
            if len(self.hashes) * frame.size <= room:
                self._kept.write(frame.data)
        if blank:
            raise HanetError(f"{data.name} has blank frames, which a run never scores: {listing(blank, 3)}")

    def __getitem__(self, place: int) -> Image:
        side = self.preprocessing.size
        frame = np.empty((side, side, 3), np.uint8)
        if os.preadv(self._kept.fileno(), [frame.data], int(place) * frame.size) == frame.size:
            return frame
        return self.preprocessing.prepare(cropped(self.samples[place].read(), self.crop))

    def __iter__(self) -> Iterator[Image]:
        return (self[place] for place in range(len(self.samples)))

    def origin(self, place: int) -> tuple[str, str]:
        """A frame's name, and its file as the labels give it."""
        return self.samples[place].name, self.samples[place].file

    def picture(self, place: int) -> bytes:
        return encode_jpeg(resize(shown(self[place], self.preprocessing.mask_diameter), 240))

    @property
    def truth(self) -> Flags:
        return np.array([sample.kind == "lesion" for sample in self.samples])

    @property
    def cases(self) -> list[str | None]:
        return [sample.case for sample in self.samples]

    def _lesion(self, place: int) -> Flags | None:
        """As the model sees the picture."""
        shape = self._shapes.get(place)
        if not shape or (lesion := self.samples[place].lesion(self.classes, *shape)) is None:
            return None
        return prepare(cropped(lesion * np.uint8(255), self.crop), self.preprocessing.size) > 127

    @property
    def used(self) -> Used:
        return Used.of(self.hashes, (s.case_hash for s in self.samples), (case_hash(s.video) for s in self.samples))

    @property
    def by_class(self) -> dict[str, Flags]:
        """The frames of each flagged class, if there are several such classes."""
        flagged = self.classes.flagged if len(self.classes.flagged) > 1 else ()
        return {name: self.truth & [name in s.classes(self.classes.names) for s in self.samples] for name in flagged}

    def log_odds(self, engine: Engine, label: str, progress: Progress) -> Floats:
        return self.scored(engine, label, progress).log_odds

    def scored(self, engine: Engine, label: str, progress: Progress, profiled: bool = False) -> Scored:
        log_odds, logits, appearances, embeddings, pointed = [], [], [], [], {}
        drawn = set(np.linspace(0, len(self.samples) - 1, PROFILE_FRAMES * profiled).astype(int).tolist())
        readout = engine.readout
        for place, frame in enumerate(progress.track(self, label, len(self.samples))):
            prediction, sample = engine.infer(frame[None]), self.samples[place]
            log_odds.append(prediction.log_odds[0])
            logits.append(prediction.logits[0])
            if sample.kind == "lesion" and (readout.output or place in self._shapes):
                cam = prediction.cam[0]
                pointed[place] = Pointed.of(cam, readout.region(cam), self._lesion(place), sample.case)
            if place in drawn:
                appearances.append(appearance(self.preprocessing.small_copy(frame)))
                embeddings += [] if prediction.embedding is None else [prediction.embedding[0]]
        labels = np.array(list(map(readout.label, readout.scores(rows := np.array(logits)))))
        profile = profile_of(np.array(appearances), np.array(embeddings))
        return Scored(np.array(log_odds), labels, profile, readout.log_odds(rows), pointed)


def reference_spec(bundle: Bundle) -> EngineSpec:
    """The FP32 graph on the CPU, which `export` checked against PyTorch. It needs neither torch nor a GPU."""
    return EngineSpec(bundle, cpu_backend(), "fp32")


def reference_log_odds(bundle: Bundle, frames: Frames, progress: Progress) -> Floats:
    return reference_scores(bundle, frames, progress, profiled=False).log_odds


def reference_scores(bundle: Bundle, frames: Frames, progress: Progress, profiled: bool = True) -> Scored:
    bundle.require_trained()
    with reference_spec(bundle).open(progress) as engine:
        scored = frames.scored(engine, "Scoring with the FP32 reference", progress, profiled)
    if broken := [frames.samples[place] for place in np.flatnonzero(~np.isfinite(scored.log_odds))]:
        raise HanetError(f"the FP32 reference gives no finite score for {listing(broken, 3)}")
    return scored
