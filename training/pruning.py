"""`prune`: from a bundle and unlabelled frames to a narrower network's bundle."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calibration.int8 import scratch_folder
from ..edge import Bundle, HanetError, Progress
from ..edge.bundle.folder import WEIGHTS
from ..edge.bundle.model import Network
from ..export.checkpoint import load_network
from ..export.network import FrameModel, HAnet
from .augmentation import quick_augmentation
from .channels import Costs, choose_channels
from .frames import as_pixels
from .refitting import narrowed, refit
from .start import from_a_bundle
from .students import Unlabelled, write_student

CHOOSING_FRAMES, FITTING_FRAMES = 128, 384
_MOST_USES = 3
_BATCH_PIXELS = 4 * 224**2


def prune(
    bundle: Bundle, data: Unlabelled, keep: float, out: Path, progress: Progress, multiple: int = 16
) -> dict[str, Any]:
    """Keep at most that share of the multiplications."""
    start = from_a_bundle(bundle, progress) if (bundle.path / WEIGHTS).exists() else None
    if not (start and (recorded := start.recorded) and isinstance(recorded.network, Network)):
        raise HanetError(
            f"{bundle.path} is {bundle.manifest.model_name}, and only a HAnet or a ResNet that was exported from a "
            "checkpoint of its own can be pruned: `hanet distil` makes one from any model"
        )
    wide, view = (
        load_network(start.weights, recorded.network),
        recorded.preprocessing.model_copy(update={"scaling": "bilinear"}),
    )
    assert isinstance(wide, HAnet)
    (costs := Costs(wide, view.size, multiple)).check(keep)
    normalise, rows = FrameModel(wide, view).normalise, max(1, _BATCH_PIXELS // view.size**2)
    with scratch_folder() as scratch, torch.random.fork_rng(devices=[]):
        frames = data.sample(FITTING_FRAMES, view, scratch, progress)

        def batches(count: int, label: str) -> Iterator[Tensor]:
            """Augmented, which also lets a few frames serve more than once."""
            firsts = range(0, min(count, _MOST_USES * len(frames)), rows)
            for first in progress.track(firsts, label, len(firsts)):
                batch = torch.from_numpy(np.stack([frames[(first + row) % len(frames)].load() for row in range(rows)]))
                varied = 255 * quick_augmentation(as_pixels(batch, batch.device)).permute(0, 2, 3, 1)
                yield normalise(varied).contiguous(memory_format=torch.channels_last)

        torch.manual_seed(0)
        kept = choose_channels(wide, lambda: batches(CHOOSING_FRAMES, "Weighing channels"), costs, keep)
        narrow = narrowed(wide, kept)
        refit(wide, narrow, kept, batches(FITTING_FRAMES, "Preparing frames"), scratch, progress)
    weights = {name: tensor.contiguous() for name, tensor in narrow.state_dict().items()}
    write_student(
        bundle,
        start,
        recorded.model_copy(update={"network": narrow.network, "preprocessing": view}),
        weights,
        frames,
        data,
        out,
        progress,
    )
    before, after = costs.at(costs.widths), costs.at({group: len(channels) for group, channels in kept.items()})
    return {"frames": len(frames), "multiplications_before": before, "multiplications": after, "kept": after / before}
