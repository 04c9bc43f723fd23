"""`export --check`: trying the other values of what a checkpoint does not record. A wrong one loads cleanly."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ..edge import Progress, prepare
from ..edge.bundle.manifest import Layer, Preprocessing
from ..edge.imaging.frames import Floats, Image
from ..evaluation.labels import LabelledSet, Sample
from ..evaluation.metrics import Flags, Judged, estimate
from .network import FrameModel, Net

FRAMES_PER_CLASS = 48
CLEARLY_BETTER = 0.03
_IMAGENET = Preprocessing()
_NORMALISATIONS = (
    (_IMAGENET.mean, _IMAGENET.std),
    (_IMAGENET.mean[::-1], _IMAGENET.std[::-1]),
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
)


@dataclass(frozen=True)
class Trial:
    options: str
    """What differs from the export's own options; empty for those."""
    auc: float
    clearly_better: bool


def _chosen(data: LabelledSet) -> list[Sample]:
    samples, random = data.judged(), np.random.default_rng(0)
    classes = ([sample for sample in samples if sample.kind == kind] for kind in ("ulcer", "normal"))
    return [group[place] for group in classes for place in random.permutation(len(group))[:FRAMES_PER_CLASS]]


def _preprocessings(own: Preprocessing) -> Iterator[tuple[list[str], Preprocessing]]:
    """The export's own first. Reversed ImageNet statistics go only with BGR."""
    for channels in dict.fromkeys((own.channels, "rgb", "bgr")):
        usual = [pair for pair in _NORMALISATIONS if channels == "bgr" or pair != _NORMALISATIONS[1]]
        for mean, std in dict.fromkeys([(own.mean, own.std), *usual]):
            options = [] if channels == own.channels else [f"--channels {channels}"]
            if (mean, std) != (own.mean, own.std):
                options.append(f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}")
            yield options, own.model_copy(update={"channels": channels, "mean": mean, "std": std})


@torch.inference_mode()
def _pooled(net: Net, preprocessing: Preprocessing, frames: Iterator[Image]) -> dict[Layer, Floats]:
    model = FrameModel(net, preprocessing)
    rows = [
        [fused.mean((0, 2, 3)).numpy() for fused in net.fused_maps(model.normalise(torch.tensor(f[None])))]
        for f in frames
    ]
    return dict(zip(net.network.order, map(np.stack, zip(*rows, strict=True)), strict=True))


def _trial(options: list[str], truth: Flags, margins: Floats, own: Judged) -> Trial:
    other = Judged(truth, np.nan_to_num(margins), 0)
    auc, ones = other.auc(np.ones(len(truth))), np.ones(len(truth))
    clear = auc - own.auc(ones) >= CLEARLY_BETTER
    if clear:
        gain = estimate(lambda weights: {"auc": other.auc(weights) - own.auc(weights)}, [None] * len(truth))["auc"]
        clear = gain.low is not None and gain.low > 0
    return Trial(" ".join(options), auc, clear)


def try_conventions(net: Net, preprocessing: Preprocessing, data: LabelledSet, progress: Progress) -> list[Trial]:
    """Every combination of class index, layer order, channel order and usual normalisation: the export's own first,
    then the best, where of two within 0.01 of each other the one with fewer changes leads.
    """
    samples, network = _chosen(data), net.network
    truth = np.array([sample.kind == "ulcer" for sample in samples])
    weight = net.linear.weight.numpy()
    trials: list[Trial] = []
    own = None
    for changes, candidate in _preprocessings(preprocessing):
        label = f"Trying {' '.join(changes) or 'the given options'}"
        frames = (prepare(sample.read(), candidate.size) for sample in progress.track(samples, label, len(samples)))
        pooled = _pooled(net, candidate, frames)
        for order, index in itertools.product(
            itertools.permutations(network.order), (network.ulcer_index, 1 - network.ulcer_index)
        ):
            margins = np.hstack([pooled[layer] for layer in order]) @ (weight[index] - weight[1 - index])
            own = own or Judged(truth, np.nan_to_num(margins), 0)
            options = [] if order == network.order else [f"--order {','.join(order)}"]
            if index != network.ulcer_index:
                options.append(f"--ulcer-index {index}")
            trials.append(_trial(options + changes, truth, margins, own))
    return [trials[0], *sorted(trials[1:], key=lambda t: (not t.clearly_better, 0.01 * t.options.count("--") - t.auc))]
