"""Moving heat maps by parts of a cell, and from one grid to another."""

import functools

import numpy as np

from .frames import Floats


@functools.lru_cache(maxsize=8)
def _reading(cells: int, offset: float) -> Floats:
    """The matrix that reads each cell from `offset` of the side further on, linearly. Past the edge it reads 0."""
    places = np.arange(cells) + offset * cells
    return np.asarray((1 - np.abs(places[:, None] - np.arange(cells))).clip(min=0), np.float32)


def moved_back(maps: Floats, offset: tuple[float, float]) -> Floats:
    """N x h x w maps, moved left and up by these shares of the side. Each keeps its mean, which gives the score.

    The strip that is left behind gets the map's least evidence. Repeating the edge there would stretch a coarse map.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        above = maps - maps.min((1, 2), keepdims=True)
        moved = _reading(maps.shape[1], offset[1]) @ above @ _reading(maps.shape[2], offset[0]).T
        return np.asarray(moved + (maps - moved).mean((1, 2), keepdims=True))


def resampling(source: int, target: int) -> Floats:
    """The target x source matrix of overlaps between two grids of cells.

    Its rows sum to 1 and its columns to target / source, so `R @ map @ R.T` keeps the mean at any ratio of sizes.
    """
    old, new = np.linspace(0, target, source + 1), np.arange(target + 1.0)
    overlap = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
    return np.asarray(overlap.clip(min=0), np.float32)
