"""Fitting one convolution's integer weights to what the FP32 network computes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..edge.imaging.frames import Floats

WEIGHT_TOP = 63
"""Seven bits: without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits, and eight would saturate."""
DAMPING = 0.002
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


class ConvFit:
    """Least squares from the input patches that the INT8 network really has to the outputs that FP32 has.

    Each layer thereby undoes what it can of the error made before it. Only sums are kept, never the patches.
    """

    def __init__(self, weight: Floats) -> None:
        self._shape = weight.shape
        self._weight = weight.reshape(len(weight), -1).T.astype(np.float32)
        inputs, outputs = self._weight.shape
        self._fitted = inputs <= _MOST_INPUTS
        self._gram, self._cross = (np.zeros((inputs, width) if self._fitted else 0) for width in (inputs, outputs))
        self._patch_sum, self._error_sum, self._count = np.zeros(inputs), np.zeros(outputs), 0
        self._pending: list[tuple[Floats, Floats]] = []

    def add(self, patches: Floats, targets: Floats) -> None:
        self._pending.append((patches, targets))
        if len(self._pending) * patches.size >= _CHUNK_VALUES:
            self._accumulate()

    def _accumulate(self) -> None:
        if not self._pending:
            return
        patches, targets = (np.concatenate(part) for part in zip(*self._pending, strict=True))
        self._pending.clear()
        errors = targets - patches @ self._weight
        if self._fitted:
            self._gram += patches.T @ patches
            self._cross += patches.T @ errors
        self._patch_sum += patches.sum(0, dtype=np.float64)
        self._error_sum += errors.sum(0, dtype=np.float64)
        self._count += len(patches)

    def solve(self) -> IntegerConv:
        self._accumulate()
        patch_mean, error_mean = self._patch_sum / self._count, self._error_sum / self._count
        if self._fitted:
            integers, scales = self._fit(patch_mean, error_mean)
        else:
            scales = _scales(self._weight)
            integers = np.rint(self._weight / scales).astype(np.int8)
        bias = error_mean + patch_mean @ (self._weight - integers * scales)
        return IntegerConv(np.ascontiguousarray(integers.T).reshape(self._shape), scales, bias.astype(np.float32))

    def _fit(self, patch_mean: Floats, error_mean: Floats) -> tuple[NDArray[np.int8], Floats]:
        from scipy.linalg import cho_solve, cholesky

        covariance = self._gram
        covariance -= np.outer(self._patch_sum, patch_mean)
        cross = self._cross - np.outer(self._patch_sum, error_mean)
        variances = covariance.diagonal().copy()
        # The floor outweighs the FP32 sums' rounding where the inputs hardly vary.
        floor = 1e-5 * self._count * (patch_mean @ patch_mean) / len(patch_mean) ** 0.5 + 1e-12
        covariance[np.diag_indices_from(covariance)] += max(DAMPING * variances.mean(), floor)
        # Rounding runs from the last row up, so the inputs that vary most get the most rows to make up for them.
        order = np.argsort(variances, kind="stable")
        factor = cholesky(covariance[np.ix_(order, order)].T, lower=True, overwrite_a=True, check_finite=False)
        wanted = self._weight[order] + cho_solve((factor, True), cross[order], check_finite=False)
        integers, scales = np.empty(wanted.shape, np.int8), _scales(wanted)
        integers[order] = round_with_compensation(wanted / scales, factor)
        return integers, scales


def _scales(weights: Floats) -> Floats:
    peaks = np.abs(weights).max(0)
    return np.asarray(np.maximum(peaks, 1e-6 * peaks.max() + 1e-20) / WEIGHT_TOP, np.float32)


def round_with_compensation(weights: Floats, factor: Floats) -> NDArray[np.int8]:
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
            integers[row] = np.rint(weights[row] + owed / factor[row, row]).clip(-WEIGHT_TOP, WEIGHT_TOP)
            errors[row] = weights[row] - integers[row]
    return integers.astype(np.int8)
