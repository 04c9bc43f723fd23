"""Labelled frames, each with its class, as batches."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..edge import HanetError, Progress
from ..edge.bundle.model import Classes, Preprocessing
from ..edge.core.errors import listing
from ..edge.core.machine import cpu_count
from ..edge.imaging.frames import Floats, Image
from ..evaluation.gate import judge
from ..evaluation.labels import LabelledSet, Sample
from ..evaluation.metrics import Flags
from ..evaluation.scoring import Frames
from .learner import Learner


def batch_count(frames: int, batch: int) -> int:
    """Batches are evenly sized, because a last batch of one frame has no statistics to be normalised by."""
    return max(1, frames // batch)


def as_pixels(frames: Tensor, device: torch.device) -> Tensor:
    """N x 3 x H x W in 0..1."""
    return frames.to(device, non_blocking=True).permute(0, 3, 1, 2).float().div_(255)


@dataclass(frozen=True)
class TrainingSet(Dataset[tuple[Image, Floats]]):
    """Some of a set's frames. They come from its cache of decoded frames."""

    frames: Frames
    places: NDArray[np.intp]
    targets: Floats
    """For every frame of the set, each class's share. A frame that shows two classes is half of each."""

    @classmethod
    def read(cls, data: LabelledSet, classes: Classes, view: Preprocessing, progress: Progress) -> "TrainingSet":
        frames = Frames(data.for_training(classes), view, progress, classes=classes)
        shown = np.array([np.isin(classes.names, s.classes(classes.names)) for s in frames.samples], np.float32)
        return cls(frames, np.arange(len(shown)), shown / shown.sum(1, keepdims=True))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> tuple[Image, Floats]:
        return self.frames[self.places[index]], self.targets[self.places[index]]

    def only(self, samples: Sequence[Sample]) -> "TrainingSet":
        wanted = set(samples)
        return replace(self, places=np.flatnonzero([sample in wanted for sample in self.frames.samples]))

    @property
    def samples(self) -> list[Sample]:
        return [self.frames.samples[place] for place in self.places]

    @property
    def truth(self) -> Flags:
        return self.frames.truth[self.places]

    @property
    def counts(self) -> dict[str, int]:
        return dict(zip(self.frames.classes.names, (self.targets[self.places] > 0).sum(0).tolist(), strict=True))

    def require_every_class(self) -> None:
        if absent := [name for name, count in self.counts.items() if not count]:
            labels = sorted({sample.label for sample in self.frames.data.samples})
            raise HanetError(
                f"no frame to train on is labelled {listing(absent)}; the labels are {listing(labels, 20)}"
            )

    def oversampled(self) -> "TrainingSet":
        """A class that is n times as rare as the commonest is repeated the square root of n times."""
        counts = np.maximum(list(self.counts.values()), 1)
        repeats = ((self.targets[self.places] > 0) * np.rint(np.sqrt(counts.max() / counts))).max(1)
        return replace(self, places=self.places.repeat(repeats.astype(int)))

    def teach(self, learner: Learner, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Any]:
        seen = [(*learner.step(pixels, targets), targets) for pixels, targets in batches]
        losses, scored, shares = (
            torch.cat([*map(torch.atleast_1d, part)]).cpu().numpy() for part in zip(*seen, strict=True)
        )
        classes = self.frames.classes
        truth = np.asarray(shares[:, np.isin(classes.names, classes.flagged)].any(1))
        return {"loss": float(losses.mean()), "training_auc": judge(truth, scored, 0.5).auc(np.ones(len(truth)))}

    def typical(self, batch: int, device: torch.device) -> Iterator[Tensor]:
        return (pixels for pixels, _ in self.batches(batch, device, shuffle=True))

    def batches(self, batch: int, device: torch.device, *, shuffle: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """Pixels and targets."""
        order = torch.randperm(len(self)) if shuffle else torch.arange(len(self))
        groups = [group.tolist() for group in order.tensor_split(batch_count(len(self), batch))]
        on_gpu = device.type == "cuda"
        # Each worker keeps a few batches in /dev/shm, which is 64 MB in a Docker container.
        batches_of_room = shutil.disk_usage("/dev/shm").free // (2 * batch * self[0][0].size) if on_gpu else 0
        workers = min(8, cpu_count(), batches_of_room // 4)
        context = "fork" if workers else None  # The cache is an open file with no name.
        for frames, targets in DataLoader(
            self, batch_sampler=groups, num_workers=workers, pin_memory=on_gpu, multiprocessing_context=context
        ):
            yield as_pixels(frames, device), targets.to(device, non_blocking=True)
