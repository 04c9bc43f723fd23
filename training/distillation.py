"""`distil`: from a bundle and unlabelled frames to a smaller bundle that is calibrated and names its teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..calibration.int8 import DEFAULT_FRAMES, quantise, scratch_folder
from ..calibration.sampling import DARKNESS_FLOOR, StoredFrame, sample_frames
from ..edge import Bundle, Crop, Progress, Source, choose_engine
from ..edge.bundle.folder import write_manifest
from ..edge.bundle.manifest import Teacher
from ..edge.core.errors import require
from ..edge.core.files import refuse_occupied, staged_folder
from ..edge.imaging.frames import resize
from ..evaluation.labels import LabelledSet
from ..evaluation.profile import PROFILE_FRAMES
from ..export import export_bundle
from .settings import Settings

STUDENT_SIZE = 128
STUDENT_FRAMES = 4000


@dataclass(frozen=True)
class Lessons:
    """What a student learns from. A set's labels are never read."""

    data: Sequence[LabelledSet | Source]
    frames: int = STUDENT_FRAMES
    crop: Crop | None = None
    darkness_floor: float = DARKNESS_FLOOR


@dataclass(frozen=True)
class Distilled:
    bundle: Bundle
    frames: int
    losses: list[float]


def _scaled_down(frame: StoredFrame, size: int) -> StoredFrame:
    np.save(path := frame.path.with_suffix(".small.npy"), resize(frame.load(), size))
    return replace(frame, path=path)


def distil(
    teacher: Bundle, lessons: Lessons, out: Path, arch: str | None, settings: Settings, device: str, progress: Progress
) -> Distilled:
    teacher.require_trained()
    refuse_occupied(out)
    require("export")
    from .student import Student

    student, manifest = Student(teacher, arch, settings, device, progress), teacher.manifest
    with staged_folder(out, public=True) as folder, scratch_folder() as scratch:
        view, crop = manifest.preprocessing, lessons.crop
        frames = sample_frames(
            lessons.data, lessons.frames, view, scratch, progress, crop, None, lessons.darkness_floor
        )
        progress.note(f"{student.title} learns the scores of {manifest.title}, on {len(frames)} frames.")
        with choose_engine(teacher, progress=progress).open(progress) as engine:
            losses = student.fit(engine, frames, scratch / "student.safetensors")
        exported = export_bundle(scratch / "student.safetensors", folder, progress=progress).bundle.manifest
        named = Teacher(name=manifest.title, model_sha256=manifest.model_sha256, threshold=teacher.threshold)
        write_manifest(folder, exported.model_copy(update={"teacher": named}))
        small = [_scaled_down(frame, exported.preprocessing.size) for frame in frames[:PROFILE_FRAMES]]
        quantise(Bundle(folder), small, DEFAULT_FRAMES, scratch, crop, progress)
    return Distilled(Bundle(out), len(frames), losses)
