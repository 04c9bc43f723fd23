"""Fitting the profile by which a run tells unfamiliar frames."""

from collections.abc import Callable, Iterable

import numpy as np

from ..edge import Bundle, Progress
from ..edge.backends import cpu_backend
from ..edge.bundle.profile import Profile, Spread
from ..edge.core.lazy import onnx
from ..edge.imaging.descriptors import appearance
from ..edge.imaging.frames import Floats, Image
from ..edge.pipeline.familiarity import DETAIL, Distance

PROFILE_FRAMES = 300
_FEWEST = 20
_AXES, _FOLDS = 32, 4
_KNOWN_PERCENTILE = 99
_MARGIN = 1.1
"""Other patients' frames lie a little further out than those of the known ones."""
_LEAST_SCALE = np.array([1.0] * 3 + [0.05] * 4 + [0.15] * 2)
"""However alike the known frames are. Compression alone changes the colours' fine detail by a few times this."""
_LEAST_DISTANCE = 4.65
"""The 99th percentile of the Mahalanobis distance in nine normal dimensions."""


def _whitening(appearances: Floats) -> Floats:
    from sklearn.covariance import ledoit_wolf

    mean, scale = appearances.mean(0), np.maximum(appearances.std(0), _LEAST_SCALE)
    covariance = ledoit_wolf((appearances - mean) / scale)[0]
    np.fill_diagonal(covariance, covariance.diagonal().clip(min=1) + 1e-3)
    return np.vstack([mean, scale, np.linalg.inv(np.linalg.cholesky(covariance))])


def _principal_axes(embeddings: Floats) -> Floats:
    mean, scale = embeddings.mean(0), embeddings.std(0)
    scale += 0.1 * scale.mean() + 1e-12  # A feature that is nearly always zero must not decide alone.
    axes = np.linalg.svd((embeddings - mean) / scale, full_matrices=False)[2]
    return np.vstack([mean, scale, axes[: max(1, min(_AXES, len(axes) // 4))]])


def _spread(
    vectors: Floats, fit: Callable[[Floats], Floats], length: Callable[[Distance, Floats], float], least: float
) -> Spread:
    """The limit is from frames that were held out of the fit, since a fit lies close to its own."""
    folds = np.array_split(np.arange(len(vectors)), _FOLDS)
    fits = (Distance(fit(np.delete(vectors, fold, 0))) for fold in folds)
    lengths = [length(known, vector) for known, fold in zip(fits, folds, strict=True) for vector in vectors[fold]]
    return Spread.of(fit(vectors), _MARGIN * max(float(np.percentile(lengths, _KNOWN_PERCENTILE)), least))


def profile_of(appearances: Floats, embeddings: Floats) -> Profile | None:
    """None from too few frames to show what is usual."""
    if len(appearances) < _FEWEST:
        return None
    appearances = appearances.astype(np.float64)
    detail, has_features = appearances[:, DETAIL], len(embeddings) >= _FEWEST and np.isfinite(embeddings).all()
    return Profile(
        frames=len(appearances),
        appearance=_spread(appearances, _whitening, Distance.whitened, _LEAST_DISTANCE),
        least_detail=float(min(detail.min(), detail.mean() - 3 * detail.std()) - 0.05),
        embedding=_spread(embeddings, _principal_axes, Distance.residual, 1.0) if has_features else None,
    )


def fit_profile(
    bundle: Bundle, frames: Iterable[Image], count: int, progress: Progress
) -> tuple[Profile | None, Floats]:
    """With the frames' scores, which the same pass gives."""
    appearances, embeddings, scores = [], [], []
    with cpu_backend().from_graph(onnx.load(bundle.graph_path("fp32")), bundle.manifest.preprocessing) as engine:
        for frame in progress.track(frames, "Making the profile", count):
            appearances.append(appearance(bundle.manifest.preprocessing.small_copy(frame)))
            scores.append((prediction := engine.infer(frame[None])).scores[0])
            if prediction.embedding is not None:
                embeddings.append(prediction.embedding[0])
    return profile_of(np.array(appearances), np.array(embeddings)), np.array(scores)
