"""`distil`: from a bundle and unlabelled frames to a smaller bundle that is calibrated and names its teacher.

The teacher runs as its engine, so any bundle can teach.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..calibration.int8 import scratch_folder
from ..calibration.sampling import StoredFrame
from ..edge import Bundle, HanetError, Progress
from ..edge.backends.base import Engine
from ..edge.bundle.folder import WEIGHTS
from ..edge.bundle.model import Classes, Preprocessing
from ..edge.imaging.frames import Image
from ..edge.inference.engines import EngineSpec
from ..export.architectures import architecture, check_size, timm_name
from .augmentation import mixed_up, quick_augmentation
from .fitting import Fitter
from .frames import as_pixels, batch_count
from .learner import Learner
from .settings import Settings
from .start import read_start
from .students import Unlabelled, write_student
from .trainer import open_work, pick_device


def _classes(taught: Classes) -> Classes:
    """A graph gives each class's own logit only if several are flagged. Otherwise the rest are learnt as one."""
    if len(taught.flagged) > 1 or (len(taught.names) == 2 and not taught.multi_label):
        return taught
    return Classes(names=("normal", taught.lesion), flagged=taught.flagged)


def choose_student(teacher: Bundle, arch: str | None, settings: Settings, device: str, progress: Progress) -> Fitter:
    """It starts from `settings.weights`, such as a pruned bundle, or else from the teacher's if those fit."""
    manifest, network = teacher.manifest, architecture(arch or "hanet18")
    own = read_start(str(teacher.path), network, progress) if (teacher.path / WEIGHTS).exists() else None
    taught = own.recorded.network if own and own.recorded else None
    network = architecture(taught.name) if taught and not arch else network
    inherits = own and taught and timm_name(taught) == timm_name(network) and not settings.weights
    start = own if own and inherits else read_start(settings.weights, network, progress)
    network = architecture(start.recorded.network.name) if start.recorded and not arch else network
    usual = manifest.preprocessing
    usual = (
        start.recorded.preprocessing
        if start.recorded
        else Preprocessing(size=usual.size, mask_diameter=usual.mask_diameter)
    )
    view = settings.view.applied_to(usual.model_copy(update={"scaling": "bilinear"}))
    check_size(network, view.size)
    if view.size > manifest.preprocessing.size - bool(inherits):
        raise HanetError(f"--size is {view.size}, and the teacher is {manifest.title}: give a smaller size")
    return Fitter(start, network, view, _classes(manifest.classes), settings, pick_device(device), progress)


def _mirrored(squares: NDArray[Any]) -> NDArray[Any]:
    """About the rising diagonal, which is a flip and a quarter turn."""
    return squares[:, ::-1, ::-1].swapaxes(1, 2)


@dataclass(frozen=True)
class _Taught:
    """Frames at the teacher's size, and what it makes of them."""

    teacher: Engine
    frames: Sequence[StoredFrame]
    view: Preprocessing

    def __len__(self) -> int:
        return len(self.frames)

    def oversampled(self) -> "_Taught":
        return self

    def _varied(self, batch: int, device: torch.device) -> Iterator[tuple[Image, Tensor]]:
        """Augmented frames at the teacher's size, and as the student's pixels."""
        for group in torch.randperm(len(self)).tensor_split(batch_count(len(self), batch)):
            plain = np.stack([self.frames[place].load() for place in group.tolist()])
            varied = mixed_up(quick_augmentation(as_pixels(torch.from_numpy(plain), device)))
            large = varied.mul_(255).round_().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
            yield large, as_pixels(torch.from_numpy(np.stack([self.view.prepare(frame) for frame in large])), device)

    def typical(self, batch: int, device: torch.device) -> Iterator[Tensor]:
        return (pixels for _, pixels in self._varied(batch, device))

    def batches(self, batch: int, device: torch.device, *, shuffle: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Pixels, with the teacher's logits and heat maps: the mean of those for the frame and for its mirror image.

        A capsule has no left or right, so the two differ by noise alone, which the student need not learn.
        """
        for large, pixels in self._varied(batch, device):
            own, other = (self.teacher.infer(frames) for frames in (large, _mirrored(large)))
            logits, cam = (own.logits + other.logits) / 2, (own.cam + _mirrored(other.cam)) / 2
            cam = cam[:, :1, :1] if self.teacher.readout.output else cam  # A region is no evidence to be imitated.
            yield pixels, torch.from_numpy(logits).to(device), torch.from_numpy(cam).to(device)

    def teach(self, learner: Learner, batches: Iterable[tuple[Tensor, Tensor, Tensor]]) -> dict[str, Any]:
        return {"loss": float(torch.stack([learner.imitate(*batch) for batch in batches]).mean())}


def distil(
    teacher: EngineSpec, student: Fitter, data: Unlabelled, out: Path, *, most: int, resume: bool = False
) -> dict[str, Any]:
    """The student learns from at most `most` frames. Until it is done, its progress is kept beside `out`."""
    manifest, progress, work = teacher.bundle.manifest, student.progress, out.with_name(f"{out.name}.progress")
    with scratch_folder() as scratch:
        frames = data.sample(most, manifest.preprocessing, scratch, progress)
        same = {"arch": student.network.name, "weights": student.start.sha256, "teacher": manifest.model_sha256}
        open_work(work, student.settings, (frame.digest for frame in frames), resume, crop=str(data.crop), **same)
        title = f"{student.network.name} at {student.view.size} pixels"
        progress.note(f"{title} learns the scores of {manifest.title}, on {len(frames)} frames.")
        with teacher.open(progress) as engine:
            weights, history = student.fit(_Taught(engine, frames, student.view), None, work)
    write_student(teacher.bundle, student.start, student.recorded, weights, frames, data, out, progress)
    shutil.rmtree(work)
    return {"frames": len(frames), "losses": [row["loss"] for row in history]}
