"""An INT8 graph's two sets of weights. Its nodes read the 7-bit set, which overflows on no processor.

The 8-bit set lies beside it, unread, for a builder that knows it to be safe. Earlier formats had them the other way.
"""

from __future__ import annotations

import copy
from typing import Literal

from ..core.lazy import onnx
from .graphs import GraphIndex


def with_weights(given: onnx.ModelProto, bits: Literal[7, 8]) -> onnx.ModelProto:
    """A copy that reads that set. A layer with only one set stays as it is."""
    index = GraphIndex(model := copy.deepcopy(given))
    for name in (layer.name for layer in index.layers() if f"{layer.name}.levels{bits}" in index.constants):
        for part in (f"{name}.levels", f"{name}.bias"):
            index.constants[part].name, index.constants[f"{part}{bits}"].name = f"{part}{15 - bits}", part
        scales = index.array(tensor := f"{name}.weight_scales")
        index.constants[tensor].CopyFrom(onnx.numpy_helper.from_array(scales * 2 if bits == 7 else scales / 2, tensor))
    return model
