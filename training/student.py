"""Fitting a small network to a bundle's scores. The teacher runs as its engine, so any bundle can teach."""

import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from ..calibration.sampling import StoredFrame, used
from ..edge import Bundle, CheckFailedError, HanetError, Progress
from ..edge.backends.base import Engine
from ..edge.bundle.folder import WEIGHTS
from ..edge.bundle.manifest import Classes, Network, Preprocessing
from ..edge.imaging.frames import Image, resize
from ..export.architectures import architecture, check_size, timm_name
from ..export.recorded import KEY, TRAINED_KEY, Recorded
from .augmentation import quick_augmentation
from .fitting import STATISTICS_BATCHES, Fitter
from .settings import Settings
from .start import read_start
from .trainer import pick_device


def _classes(taught: Classes) -> Classes:
    """A graph gives each class's own logit only if several are flagged. Otherwise the rest are learnt as one."""
    if len(taught.flagged) > 1 or (len(taught.names) == 2 and not taught.multi_label):
        return taught
    return Classes(names=("normal", taught.lesion), flagged=taught.flagged)


class Student:
    """It starts from the teacher's weights if those fit its network, and otherwise from `settings.weights`."""

    def __init__(self, teacher: Bundle, arch: str | None, settings: Settings, device: str, progress: Progress) -> None:
        manifest, network = teacher.manifest, architecture(arch or "hanet18")
        own = read_start(str(teacher.path), network, progress) if (teacher.path / WEIGHTS).exists() else None
        taught = own.recorded.network if own and own.recorded else None
        network = architecture(taught.name) if taught and not arch else network
        inherits = own and taught and timm_name(taught) == timm_name(network) and not settings.weights
        self._start = own if own and inherits else read_start(settings.weights, network, progress)
        usual = manifest.preprocessing
        if not inherits:
            usual = Preprocessing(size=usual.size, mask_diameter=usual.mask_diameter)
        view, classes = settings.view.applied_to(usual), _classes(manifest.classes)
        check_size(network, view.size)
        if view.size > manifest.preprocessing.size or (inherits and view.size == manifest.preprocessing.size):
            raise HanetError(f"--size is {view.size}, and the teacher is {manifest.title}: give a smaller size")
        if len(classes.names) == 2 and isinstance(network, Network):
            network = network.model_copy(update={"ulcer_index": classes.names.index(classes.flagged[0])})
        self._recorded = Recorded(network=self._start.fitted(network), preprocessing=view, classes=classes)
        self._fitter, self._teacher = Fitter(settings, view, classes, pick_device(device), progress), manifest
        self.title = f"{network.name} at {view.size} pixels"

    def _batches(self, frames: Sequence[StoredFrame]) -> Iterator[Image]:
        """Augmented, at the teacher's size."""
        for group in torch.randperm(len(frames)).tensor_split(max(1, len(frames) // self._fitter.settings.batch)):
            varied = quick_augmentation(self._pixels(np.stack([frames[place].load() for place in group.tolist()])))
            yield varied.mul_(255).round_().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()

    def _pixels(self, frames: Image) -> Tensor:
        return torch.from_numpy(frames).to(self._fitter.device).permute(0, 3, 1, 2).float().div_(255)

    def _scaled_down(self, frames: Image) -> Tensor:
        return self._pixels(np.stack([resize(frame, self._recorded.preprocessing.size) for frame in frames]))

    def fit(self, teacher: Engine, frames: Sequence[StoredFrame], checkpoint: Path) -> list[float]:
        """Write the checkpoint, and return each epoch's loss."""
        settings, progress, losses = self._fitter.settings, self._fitter.progress, []
        (stage,) = settings.stages(self._recorded.network, True)
        steps, began = max(1, len(frames) // settings.batch), time.perf_counter()
        with torch.random.fork_rng(devices=[]):
            learner = self._fitter.learner(stage, self._start.weights_for(self._recorded.classes))
            for epoch in range(stage.epochs):
                label, seen = f"{self.title}: epoch {epoch + 1} of {stage.epochs}", []
                learner.begin_epoch(epoch, steps)
                for batch in progress.track(self._batches(frames), label, steps):
                    taught, device = teacher.infer(batch), self._fitter.device
                    logits, cam = (torch.from_numpy(each).to(device) for each in (taught.logits, taught.cam))
                    seen.append(learner.imitate(self._scaled_down(batch), logits, cam))
                losses.append(float(torch.stack(seen).mean()))
                if not math.isfinite(losses[-1]):
                    raise CheckFailedError(f"distillation diverged in epoch {epoch + 1}: lower --learning-rate")
                left = math.ceil((time.perf_counter() - began) * (stage.epochs / (epoch + 1) - 1) / 60)
                progress.note(f"  loss {losses[-1]:.4f}" + (f"; about {left} min left" if left else ""))
            batches = self._batches(frames[: STATISTICS_BATCHES * settings.batch])
            learner.recompute_statistics(map(self._scaled_down, batches))
        trained = self._teacher.trained | self._start.trained | used(list(frames))
        metadata = {KEY: self._recorded.model_dump_json(), TRAINED_KEY: trained.model_dump_json()}
        synthetic = {"synthetic": "true"} if self._teacher.synthetic or self._start.synthetic else {}
        checkpoint.write_bytes(save(learner.weights(), metadata | synthetic))
        return losses
