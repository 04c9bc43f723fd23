"""The bundle of a network that was made from another's: calibrated, and with its teacher named."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..calibration.int8 import calibrate, scratch_folder
from ..calibration.sampling import DARKNESS_FLOOR, StoredFrame, sample_frames, used
from ..edge import Bundle, Crop, Progress, Source
from ..edge.bundle.folder import write_manifest
from ..edge.bundle.manifest import Teacher
from ..edge.bundle.model import Preprocessing
from ..edge.core.files import staged_folder
from ..evaluation.labels import LabelledSet
from ..export import export_bundle
from ..export.recorded import Recorded
from .start import Start


@dataclass(frozen=True)
class Unlabelled:
    """Frames to fit a network on. A set's labels are never read."""

    data: Sequence[LabelledSet | Source]
    crop: Crop | None = None
    darkness_floor: float = DARKNESS_FLOOR

    @property
    def drawn_from(self) -> LabelledSet | Source | Sequence[LabelledSet | Source]:
        """Of a lone set, no more frames are read than are needed."""
        return self.data[0] if len(self.data) == 1 else self.data

    def sample(self, most: int, view: Preprocessing, folder: Path, progress: Progress) -> list[StoredFrame]:
        return sample_frames(self.drawn_from, most, view, folder, progress, self.crop, None, self.darkness_floor)


def write_student(
    teacher: Bundle,
    start: Start,
    recorded: Recorded,
    weights: dict[str, Tensor],
    learnt: list[StoredFrame],
    frames: Unlabelled,
    out: Path,
    progress: Progress,
) -> Bundle:
    """`weights` began as `start`. The student inherits all that its teacher has seen, so that its gate refuses that."""
    own = teacher.manifest
    marks: dict[str, bool] = {"synthetic": own.synthetic or start.synthetic, "untrained": own.untrained}
    with staged_folder(out, public=True) as folder, scratch_folder() as scratch:
        content = start.checkpoint(recorded, weights, own.learnt | used(learnt), own.validated, **marks)
        (checkpoint := scratch / "student.safetensors").write_bytes(content)
        exported = export_bundle(checkpoint, folder, progress=progress).bundle.manifest
        named = Teacher(
            name=own.title,
            model_sha256=own.model_sha256,
            threshold=teacher.threshold,
            by_class=dict(own.readout.by_class),
        )
        write_manifest(folder, exported.model_copy(update={"teacher": named}))
        calibrate(
            Bundle(folder), frames.drawn_from, crop=frames.crop, darkness_floor=frames.darkness_floor, progress=progress
        )
    return Bundle(out)
