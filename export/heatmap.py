"""The resampling that puts each fused layer's class activation map on one grid."""

import numpy as np
from numpy.typing import NDArray


def resampling(source: int, target: int) -> NDArray[np.float32]:
    """The target x source matrix of overlaps between two grids of cells.

    Its rows sum to 1 and its columns to target / source, so `R @ map @ R.T` keeps the mean at any ratio of sizes.
    """
    old, new = np.linspace(0, target, source + 1), np.arange(target + 1.0)
    overlap = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
    return np.asarray(overlap.clip(min=0), np.float32)
