"""Fitting one convolution's weights, as integers or in float, to what the FP32 network computes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..edge.imaging.frames import Floats

WEIGHT_TOP = 63
"""Seven bits, for the processors that would overflow with eight. All others get twice as many steps."""
DAMPING = 0.002
SCARCE_DAMPING = 0.1
"""With as many inputs as patches, as in the last layers at a small size. A fit would otherwise follow the noise."""
_CHUNK_VALUES = 1 << 24
_BLOCK = 64
_MOST_INPUTS = 8192
"""A wider layer's covariance would take gigabytes, as VGG's first linear one does. Its weights are simply rounded."""


@dataclass(frozen=True)
class IntegerConv:
    integers: NDArray[np.int8]
    scales: Floats
    """One for each output channel."""
    bias: Floats
    narrow: "IntegerConv | None" = None
    """The same layer with 7-bit weights, at twice the scales."""


class ConvFit:
    """Least squares from the input patches that an INT8 or a pruned network really has to the original's outputs.

    Each layer thereby undoes what it can of the error made before it. Only sums are kept, never the patches.
    """

    def __init__(self, weight: Floats, groups: int = 1) -> None:
        self._shape, self._groups = weight.shape, groups
        self._weight = weight.reshape(len(weight), -1).T.astype(np.float32)
        inputs, outputs = self._weight.shape
        self._fitted = inputs <= _MOST_INPUTS and groups == 1
        self._gram, self._cross = (np.zeros((inputs, width) if self._fitted else 0) for width in (inputs, outputs))
        self._patch_sum, self._error_sum, self._count = np.zeros(inputs * groups), np.zeros(outputs), 0
        self._pending: list[tuple[Floats, Floats]] = []

    def add(self, patches: Floats, targets: Floats) -> None:
        self._pending.append((patches, targets))
        if len(self._pending) * patches.size >= _CHUNK_VALUES:
            self._accumulate()

    def _product(self, patches: Floats, weight: Floats) -> Floats:
        """Each group's inputs reach that group's outputs alone."""
        by_group = patches.reshape(len(patches), self._groups, -1).transpose(1, 0, 2)
        products = by_group @ weight.reshape(len(weight), self._groups, -1).transpose(1, 0, 2)
        return np.reshape(products.transpose(1, 0, 2), (len(patches), -1))

    def _accumulate(self) -> None:
        if not self._pending:
            return
        patches, targets = (np.concatenate(part) for part in zip(*self._pending, strict=True))
        self._pending.clear()
        errors = targets - self._product(patches, self._weight)
        if self._fitted:
            self._gram += patches.T @ patches
            self._cross += patches.T @ errors
        self._patch_sum += patches.sum(0, dtype=np.float64)
        self._error_sum += errors.sum(0, dtype=np.float64)
        self._count += len(patches)

    def _bias(self, weight: Floats) -> Floats:
        """That which leaves these weights no mean error."""
        moved = self._product(self._patch_sum[None] / self._count, self._weight - weight)[0]
        return np.asarray(self._error_sum / self._count + moved, np.float32)

    def refitted(self) -> tuple[Floats, Floats]:
        """The weights in float, and the bias."""
        self._accumulate()
        weight = self._weight.copy()
        if self._fitted:
            order, _, wanted = self._least_squares()
            weight[order] = wanted
        return np.ascontiguousarray(weight.T).reshape(self._shape), self._bias(weight)

    def solve(self) -> IntegerConv:
        self._accumulate()
        if self._fitted:
            both, scales = self._rounded(*self._least_squares())
        else:
            scales = _scales(self._weight)
            both = np.rint(np.hstack([2 * self._weight, self._weight]) / np.tile(scales, 2)).astype(np.int8)

        def layer(integers: NDArray[np.int8], steps: Floats, narrow: IntegerConv | None) -> IntegerConv:
            shaped = np.ascontiguousarray(integers.T).reshape(self._shape)
            return IntegerConv(shaped, steps, self._bias(integers * steps), narrow)

        wide, narrow = np.hsplit(both, 2)
        return layer(wide, scales / 2, layer(narrow, scales, None))

    def _least_squares(self) -> tuple[NDArray[np.intp], Floats, Floats]:
        """An order of the inputs and, in that order, their covariance's Cholesky factor and the best weights."""
        from scipy.linalg import cho_solve, cholesky

        patch_mean, error_mean = self._patch_sum / self._count, self._error_sum / self._count
        covariance = self._gram
        covariance -= np.outer(self._patch_sum, patch_mean)
        cross = self._cross - np.outer(self._patch_sum, error_mean)
        variances = covariance.diagonal().copy()
        # The floor outweighs the FP32 sums' rounding where the inputs hardly vary.
        floor = 1e-5 * self._count * (patch_mean @ patch_mean) / len(patch_mean) ** 0.5 + 1e-12
        damping = max(DAMPING, SCARCE_DAMPING * len(variances) / self._count)
        covariance[np.diag_indices_from(covariance)] += max(damping * variances.mean(), floor)
        # Rounding runs from the last row up, so the inputs that vary most get the most rows to make up for them.
        order = np.argsort(variances, kind="stable")
        factor = cholesky(covariance[np.ix_(order, order)].T, lower=True, overwrite_a=True, check_finite=False)
        return order, factor, self._weight[order] + cho_solve((factor, True), cross[order], check_finite=False)

    @staticmethod
    def _rounded(order: NDArray[np.intp], factor: Floats, wanted: Floats) -> tuple[NDArray[np.int8], Floats]:
        """The 8-bit and the 7-bit weights side by side, and the scales of the second."""
        steps = wanted / (scales := _scales(wanted))
        integers, tops = np.empty((len(steps), 2 * len(scales)), np.int8), np.repeat([127, WEIGHT_TOP], len(scales))
        integers[order] = round_with_compensation(np.hstack([2 * steps, steps]), factor, tops)
        return integers, scales


def _scales(weights: Floats) -> Floats:
    peaks = np.abs(weights).max(0)
    return np.asarray(np.maximum(peaks, 1e-6 * peaks.max() + 1e-20) / WEIGHT_TOP, np.float32)


def round_with_compensation(weights: Floats, factor: Floats, tops: NDArray[np.integer]) -> NDArray[np.int8]:
    """Round one input's weights at a time, each making up for the errors so far (Frantar et al., GPTQ, 2022).

    `weights` is inputs x outputs, and `factor` is the lower Cholesky factor L of the inputs' covariance. The output
    error is |L' E|^2 for weight errors E, and row i of L' E holds only rows i and later of E: so, going upwards,
    each row is rounded to cancel it.
    """
    integers, errors = np.empty_like(weights), np.zeros_like(weights)
    for end in range(len(weights), 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        carried = factor[end:, start:end].T @ errors[end:]
        for row in range(end - 1, start - 1, -1):
            owed = carried[row - start] + factor[row + 1 : end, row] @ errors[row + 1 : end]
            integers[row] = np.rint(weights[row] + owed / factor[row, row]).clip(-tops, tops)
            errors[row] = weights[row] - integers[row]
    return integers.astype(np.int8)
