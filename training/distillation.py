"""`distil`: from a bundle and unlabelled frames to a smaller bundle that is calibrated and names its teacher.

The teacher runs as its engine, so any bundle can teach.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calibration.int8 import DEFAULT_FRAMES, quantise, scratch_folder
from ..calibration.sampling import StoredFrame, sample_frames, used
from ..edge import Bundle, CheckFailedError, Crop, HanetError, Progress, Source, choose_engine
from ..edge.backends.base import Engine
from ..edge.bundle.folder import WEIGHTS, write_manifest
from ..edge.bundle.manifest import Classes, Preprocessing, Teacher
from ..edge.core.files import staged_folder
from ..edge.imaging.frames import Image, resize
from ..evaluation.labels import LabelledSet
from ..evaluation.profile import PROFILE_FRAMES
from ..export import export_bundle
from ..export.architectures import architecture, check_size, timm_name
from .augmentation import quick_augmentation
from .fitting import STATISTICS_BATCHES, Fitter, epoch_summary
from .frames import as_pixels, batch_count
from .settings import Settings
from .start import read_start
from .trainer import pick_device


def _classes(taught: Classes) -> Classes:
    """A graph gives each class's own logit only if several are flagged. Otherwise the rest are learnt as one."""
    if len(taught.flagged) > 1 or (len(taught.names) == 2 and not taught.multi_label):
        return taught
    return Classes(names=("normal", taught.lesion), flagged=taught.flagged)


def choose_student(teacher: Bundle, arch: str | None, settings: Settings, device: str, progress: Progress) -> Fitter:
    """It starts from the teacher's weights if those fit its network, and otherwise from `settings.weights`."""
    manifest, network = teacher.manifest, architecture(arch or "hanet18")
    own = read_start(str(teacher.path), network, progress) if (teacher.path / WEIGHTS).exists() else None
    taught = own.recorded.network if own and own.recorded else None
    network = architecture(taught.name) if taught and not arch else network
    inherits = own and taught and timm_name(taught) == timm_name(network) and not settings.weights
    start = own if own and inherits else read_start(settings.weights, network, progress)
    usual = manifest.preprocessing
    if not inherits:
        usual = Preprocessing(size=usual.size, mask_diameter=usual.mask_diameter)
    view, classes = settings.view.applied_to(usual), _classes(manifest.classes)
    check_size(network, view.size)
    if view.size > manifest.preprocessing.size or (inherits and view.size == manifest.preprocessing.size):
        raise HanetError(f"--size is {view.size}, and the teacher is {manifest.title}: give a smaller size")
    return Fitter(start, network, view, classes, settings, pick_device(device), progress)


def _batches(student: Fitter, frames: Sequence[StoredFrame]) -> Iterator[tuple[Image, Tensor]]:
    """Augmented frames at the teacher's size, and as the student's pixels."""
    for group in torch.randperm(len(frames)).tensor_split(batch_count(len(frames), student.settings.batch)):
        plain = np.stack([frames[place].load() for place in group.tolist()])
        varied = quick_augmentation(as_pixels(torch.from_numpy(plain), student.device))
        large = varied.mul_(255).round_().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
        small = np.stack([resize(frame, student.view.size) for frame in large])
        yield large, as_pixels(torch.from_numpy(small), student.device)


def _teach(
    student: Fitter, teacher: Engine, frames: Sequence[StoredFrame], title: str
) -> tuple[dict[str, Tensor], list[float]]:
    """The weights, and each epoch's loss."""
    (stage,), batch, progress, losses = student.stages, student.settings.batch, student.progress, []
    steps, began = batch_count(len(frames), batch), time.perf_counter()
    learner = student.learner(stage, student.weights)
    for epoch in range(stage.epochs):
        label, seen = f"{title}: epoch {epoch + 1} of {stage.epochs}", []
        learner.begin_epoch(epoch, steps)
        for large, pixels in progress.track(_batches(student, frames), label, steps):
            taught = teacher.infer(large)
            logits, cam = (torch.from_numpy(each).to(student.device) for each in (taught.logits, taught.cam))
            seen.append(learner.imitate(pixels, logits, cam))
        losses.append(float(torch.stack(seen).mean()))
        if not math.isfinite(losses[-1]):
            raise CheckFailedError(f"distillation diverged in epoch {epoch + 1}: lower --learning-rate")
        left = (time.perf_counter() - began) * (stage.epochs / (epoch + 1) - 1)
        progress.note(epoch_summary({"loss": losses[-1]}, left))
    learner.recompute_statistics(pixels for _, pixels in _batches(student, frames[: STATISTICS_BATCHES * batch]))
    return learner.weights(), losses


def _scaled_down(frame: StoredFrame, size: int) -> StoredFrame:
    np.save(path := frame.path.with_suffix(".small.npy"), resize(frame.load(), size))
    return replace(frame, path=path)


def distil(
    teacher: Bundle,
    student: Fitter,
    data: Sequence[LabelledSet | Source],
    out: Path,
    *,
    most: int,
    crop: Crop | None,
    darkness_floor: float,
) -> dict[str, Any]:
    """The student learns from at most `most` frames. A set's labels are never read."""
    manifest, progress = teacher.manifest, student.progress
    title = f"{student.network.name} at {student.view.size} pixels"
    with staged_folder(out, public=True) as folder, scratch_folder() as scratch:
        frames = sample_frames(data, most, manifest.preprocessing, scratch, progress, crop, None, darkness_floor)
        progress.note(f"{title} learns the scores of {manifest.title}, on {len(frames)} frames.")
        with choose_engine(teacher, progress=progress).open(progress) as engine, torch.random.fork_rng(devices=[]):
            weights, losses = _teach(student, engine, frames, title)
        checkpoint, synthetic = scratch / "student.safetensors", manifest.synthetic or student.start.synthetic
        learnt = (manifest.trained - manifest.validated) | used(frames)
        checkpoint.write_bytes(student.checkpoint(weights, learnt, manifest.validated, synthetic))
        exported = export_bundle(checkpoint, folder, progress=progress).bundle.manifest
        named = Teacher(name=manifest.title, model_sha256=manifest.model_sha256, threshold=teacher.threshold)
        write_manifest(folder, exported.model_copy(update={"teacher": named}))
        small = [_scaled_down(frame, student.view.size) for frame in frames[:PROFILE_FRAMES]]
        quantise(Bundle(folder), small, DEFAULT_FRAMES, scratch, crop, progress)
    return {"frames": len(frames), "losses": losses}
