"""A classifier that is not one of ours, whatever it was saved as."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats


@dataclass(frozen=True)
class ForeignModel:
    """`run` and `to_onnx` are at the size that it was opened for. What its files do not record is None."""

    name: str
    size: int
    run: Callable[[Floats], Floats]
    """In its own framework: from one normalised frame, 1 x 3 x size x size, to its outputs."""
    to_onnx: Callable[[], onnx.ModelProto]
    sha256: str
    classes: Sequence[str] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    activation: str | None = None
    """The ONNX operator that it ends in, if its outputs are not logits."""
    multi_label: bool = False
    state_dict: str | None = None
    weights: bytes | None = None
    """A checkpoint for the bundle to keep, if `hanet train` can go on from it."""
