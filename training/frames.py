"""Labelled frames as batches, with the paper's augmentation."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..edge.core.machine import cpu_count
from ..edge.imaging.frames import Image, prepare
from ..evaluation.labels import Sample


def augment(frame: Image, random: np.random.Generator) -> Image:
    """A turn of 0 to 90 degrees about the mask's centre, and each flip with probability 0.5."""
    side = len(frame)
    turn = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, random.uniform(0, 90), 1)
    across, down = random.choice([1, -1], 2)
    return np.ascontiguousarray(cv2.warpAffine(frame, turn, (side, side))[::down, ::across], np.uint8)


class _FrameDataset(Dataset[tuple[Image, int]]):
    def __init__(self, samples: Sequence[Sample], size: int, seed: Sequence[int] | None) -> None:
        self._samples, self._size, self._seed = samples, size, seed

    def __getitem__(self, index: int) -> tuple[Image, int]:
        sample = self._samples[index]
        frame = prepare(sample.read(), self._size)
        frame = frame.copy() if self._seed is None else augment(frame, np.random.default_rng([*self._seed, 1, index]))
        return frame, int(sample.kind == "ulcer")


def batches(
    samples: Sequence[Sample], size: int, batch: int, device: torch.device, seed: Sequence[int] | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Shuffled and augmented if there is a seed, on which alone that depends. Frames are read as they are needed."""
    order = np.arange(len(samples)) if seed is None else np.random.default_rng([*seed, 0]).permutation(len(samples))
    # Evenly sized, because a last batch of one frame has no statistics to be normalised by.
    groups = [group.tolist() for group in np.array_split(order, batch_count(len(samples), batch))]
    on_gpu = device.type == "cuda"
    loader = DataLoader(
        _FrameDataset(samples, size, seed),
        batch_sampler=groups,
        num_workers=min(8, cpu_count()) if on_gpu else 0,
        pin_memory=on_gpu,
    )
    for frames, labels in loader:
        yield frames.to(device, non_blocking=True), labels.to(device, non_blocking=True)


def batch_count(frames: int, batch: int) -> int:
    return max(1, frames // batch)
