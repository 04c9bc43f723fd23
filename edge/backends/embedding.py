"""Making an engine give the network's pooled features too. A bundle's graphs keep their two outputs."""

from __future__ import annotations

import numpy as np

from ..bundle.graphs import GraphBuilder, GraphIndex
from ..core.lazy import onnx

EMBEDDING = "embedding"
_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze")


def with_embedding(model: onnx.ModelProto) -> onnx.ModelProto:
    """With one more output, if it ends in a float linear layer: that layer's input.

    Each feature is scaled by the length of its weights, which undoes whatever gain INT8's equalisation gave it.
    """
    index, builder = GraphIndex(model), GraphBuilder()
    head = index.producer.get("classes") or index.producer["logits"]
    while head.op_type in _RESHAPING:
        head = index.producer[head.input[0]]
    if head.op_type not in ("Gemm", "Conv") or head.input[1] not in index.constants:
        return model
    weight = index.array(head.input[1]).astype(np.float32)
    lengths = np.linalg.norm(weight.reshape(len(weight), -1), axis=0)
    flat = builder.node("Flatten", [head.input[0]], f"{EMBEDDING}.flat")
    floats = builder.node("Cast", [flat], f"{EMBEDDING}.float", to=onnx.TensorProto.FLOAT)
    builder.node("Mul", [floats, builder.constant(f"{EMBEDDING}.lengths", lengths[None])], EMBEDDING)
    wider = onnx.ModelProto()
    wider.CopyFrom(model)
    wider.graph.node.extend(builder.nodes)
    wider.graph.initializer.extend(builder.constants.values())
    wider.graph.output.append(
        onnx.helper.make_tensor_value_info(EMBEDDING, onnx.TensorProto.FLOAT, [None, len(lengths)])
    )
    return wider
