"""Measuring a network's preprocessing. Each BatchNorm remembers the mean and variance of what it saw in training.

A candidate's *distance* is the Kullback-Leibler divergence of each channel's Gaussian from the remembered one: the
median over a layer's channels, and the geometric mean over the layers. A plain mean would be ruled by the last layers,
which tell more of what the frames show than of how they were prepared. No label is used.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor, nn

from ..edge import HanetError, Progress
from ..edge.bundle.manifest import Setting
from ..edge.bundle.model import Preprocessing
from ..edge.imaging.frames import Image, disc, prepare
from .foreign import normalised
from .preprocessing import (
    CLIP,
    PAPER_MASK,
    SETTINGS,
    USUAL_COLOURS,
    WHOLE_FIELD,
    Known,
    as_options,
    differences,
    known_of,
    view_of,
)

_SIZES = (64, 96, 128, 160, 192, 224, 256, 288, 320, 384, 448, 480, 512, 576, 640)
_MASKS = (Fraction(0), WHOLE_FIELD, Fraction(1), PAPER_MASK, Fraction(3, 4))
_COMMON_SIZES, _COMMON_MASKS = (224, 480), (0, WHOLE_FIELD, PAPER_MASK)
_HANDICAP = 1.25
"""Neighbouring sizes and masks nearly tie, so the distance of a less common value counts this many times."""
CLEARLY_FURTHER = 1.2
FURTHEST = 0.01
"""Beyond it, the frames are not like those that the statistics came from."""
_FROZEN = 0.03
"""Beyond it, the statistics tell nothing at all."""
FEWEST_FRAMES = 16
_ROUGH_FRAMES, _BATCH = 8, 8
_EXPLORED = 3
_ROUNDS = ((32, 6), (96, 3))
"""After the search: on how many frames how many of the nearest are compared."""
_BLACK = 3
_BEATEN = 2
_HOPELESS = 3
"""A candidate that is this many times as far as the best needs no closer look."""
_Moments = dict[nn.BatchNorm2d, list[Tensor]]


class _TooFarError(Exception):
    """Ends a pass through the network early."""


def _geometric_mean(values: Collection[float]) -> float:
    return math.exp(sum(math.log(max(value, 1e-12)) for value in values) / len(values))


class Statistics:
    def __init__(self, net: nn.Module, pictures: Sequence[Image]) -> None:
        self._net, self.pictures = net, pictures
        self._seen: dict[Preprocessing, tuple[int, _Moments]] = {}
        norms = (module for module in net.modules() if isinstance(module, nn.BatchNorm2d))
        self.norms = [norm for norm in norms if norm.running_var is not None]

    @staticmethod
    def _divergence(norm: nn.BatchNorm2d, batches: list[Tensor]) -> float:
        moments = torch.cat(batches).mean(0)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        ratio = ((moments[1] - moments[0] ** 2).clamp(min=0) + norm.eps) / (spread := norm.running_var + norm.eps)
        each = (ratio - ratio.log() - 1 + (moments[0] - norm.running_mean) ** 2 / spread) / 2
        return float(each.nan_to_num(math.inf, math.inf).median())

    @torch.inference_mode()
    def distance(self, view: Preprocessing, frames: int, limit: float = math.inf) -> float:
        """On the first `frames` pictures. Infinite once it is past `limit`, as most wrong colours are at once."""
        done, seen = self._seen.pop(view, (0, defaultdict(list)))
        found: dict[nn.BatchNorm2d, float] = {}

        def watch(norm: nn.BatchNorm2d, given: tuple[Tensor]) -> None:
            seen[norm].append(torch.stack([given[0].mean((2, 3)), given[0].square().mean((2, 3))], 1))
            if limit < math.inf:
                found[norm] = self._divergence(norm, seen[norm])
                if _geometric_mean(found.values()) > limit:
                    raise _TooFarError

        hooks = [norm.register_forward_pre_hook(watch) for norm in self.norms]
        try:
            for start in range(done, min(frames, len(self.pictures)), _BATCH):
                batch = np.concatenate([normalised(picture, view) for picture in self.pictures[start : start + _BATCH]])
                self._net(torch.from_numpy(batch).contiguous(memory_format=torch.channels_last))
        except (_TooFarError, RuntimeError, ValueError, AssertionError):  # The rest are sizes that it cannot take.
            return math.inf
        finally:
            for hook in hooks:
                hook.remove()
        self._seen[view] = max(done, frames), seen
        return _geometric_mean([self._divergence(norm, moments) for norm, moments in seen.items()])

    def not_ruled_out(self, own: Preprocessing, others: Sequence[Preprocessing]) -> list[Preprocessing]:
        """Where the statistics fit `own`, one that is clearly further is wrong, however well it happens to score."""
        if (limit := self.distance(own, FEWEST_FRAMES)) > _FROZEN:
            return list(others)
        return [v for v in others if self.distance(v, FEWEST_FRAMES, _HOPELESS * limit) < CLEARLY_FURTHER * limit]


@dataclass(frozen=True)
class Measured:
    view: Preprocessing
    fits: bool
    """Whether the statistics tell anything."""
    doubt: str | None
    """Why it cannot be relied on."""


class _Search:
    """Settings interact, so it tries the neighbours of each of the best few candidates, until none of those is new."""

    def __init__(self, statistics: Statistics, fixed: Known) -> None:
        self._statistics, self._fixed = statistics, fixed
        small = np.stack([prepare(picture, 64) for picture in statistics.pictures])
        # A mask over what is black already cannot be told from none.
        self._masks = [m for m in _MASKS if not m or small[:, ~disc(64, 64, float(64 * m))].mean() > _BLACK]
        pixels = small.reshape(-1, 3) / 255
        self.own_statistics = tuple(tuple(each.round(3).tolist()) for each in (pixels.mean(0), pixels.std(0) + 1e-3))
        self._colours: list[Known] = [*USUAL_COLOURS, {"normalisation": self.own_statistics, "channels": "rgb"}]
        self.handicaps: dict[Preprocessing, float] = {}
        self._known: dict[Preprocessing, Known] = {}

    def _candidates(self, around: Known, changes: Sequence[Known]) -> Iterator[Preprocessing]:
        for known in (around | change | self._fixed for change in changes):
            with suppress(HanetError):  # A stated mask does not suit every size.
                view = view_of(known)
                odd: dict[Setting, bool] = {
                    "size": view.size not in _COMMON_SIZES,
                    "mask": known["mask"] not in _COMMON_MASKS,
                    "normalisation": known["normalisation"] in (CLIP, self.own_statistics),
                }
                self._known[view] = known
                self.handicaps[view] = _HANDICAP ** sum(odd[each] for each in odd if each not in self._fixed)
                yield view

    def _neighbours(self, view: Preprocessing) -> Iterator[Preprocessing]:
        place = int(np.searchsorted(_SIZES, view.size))
        sizes: list[Known] = [{"size": size} for size in _SIZES[max(place - 2, 0) : place + 3]]
        masks: list[Known] = [{"mask": mask} for mask in self._masks]
        return self._candidates(self._known[view], [*self._colours, *masks, *sizes])

    def nearest(self, progress: Progress) -> list[tuple[Preprocessing, float]]:
        """The best few, each with its distance times its handicap."""
        rough: dict[Preprocessing, float] = {}
        starts: list[Known] = [
            {"size": size, "mask": mask}
            for size in (96, 224, 480)
            for mask in {_MASKS[0], PAPER_MASK}.intersection(self._masks)
        ]
        waiting = list(self._candidates(self._colours[0], starts))
        while waiting:
            for view in dict.fromkeys(waiting):
                limit = _HOPELESS * min(rough.values(), default=math.inf)
                distance = self._statistics.distance(view, _ROUGH_FRAMES, limit)
                rough[view] = distance * self.handicaps[view]
            ranked = sorted(rough, key=rough.__getitem__)
            unexplored = ([each for each in self._neighbours(view) if each not in rough] for view in ranked[:_EXPLORED])
            waiting = next(filter(None, unexplored), [])
        for frames, kept in _ROUNDS:
            ranked = sorted(rough, key=rough.__getitem__)[:kept]
            close = [view for view in ranked if rough[view] < _BEATEN * rough[ranked[0]]]
            if frames == _ROUNDS[0][0] or (close[1:] and rough[ranked[0]] < _BEATEN * FURTHEST):
                close = ranked[: max(len(close), 2)]
                rough = {
                    view: self._statistics.distance(view, frames) * self.handicaps[view]
                    for view in progress.track(close, f"Comparing the nearest {len(close)}", len(close))
                }
        return sorted(rough.items(), key=lambda each: each[1])


def measure(statistics: Statistics, fixed: Known, progress: Progress) -> Measured:
    """The settings that are not `fixed`."""
    wanted: Collection[Setting] = [setting for setting in SETTINGS if setting not in fixed]
    progress.note(f"Measuring the model's {', '.join(wanted)} from its BatchNorm statistics...")
    search, pictures = _Search(statistics, fixed), statistics.pictures
    (view, cost), *others = search.nearest(progress)
    distance, ratio = cost / search.handicaps[view], others[0][1] / max(cost, 1e-9) if others else math.inf
    doubt = None
    if len(pictures) < FEWEST_FRAMES:
        doubt = f"{len(pictures)} frames are too few to measure on, which takes {FEWEST_FRAMES}"
    elif not distance <= FURTHEST:
        doubt = (
            f"its BatchNorm statistics fit no usual setting on these frames (the distance is {distance:.4f}, and the "
            f"limit {FURTHEST}), as when they were frozen or the camera is another"
        )
    elif not ratio >= CLEARLY_FURTHER:
        doubt = "its BatchNorm statistics fit several settings about as well on these frames"
    elif known_of(view)["normalisation"] == search.own_statistics:
        doubt = "it seems to be normalised by its training frames' own statistics, which these only come close to"
    else:
        clarity = "nothing else comes near"
        if math.isfinite(ratio):
            rival = as_options(others[0][0], differences(view, others[0][0]))
            clarity = f"the next best, {rival}, counts as {ratio:.1f} times as far"
        found = as_options(view, wanted)
        progress.note(f"Found {found}. Its distance from the statistics is {distance:.4f}, and {clarity}.")
    return Measured(view, distance <= _FROZEN, doubt)
