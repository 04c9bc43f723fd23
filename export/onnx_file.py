"""Opening a user's ONNX file, and refusing one that is not a classifier of single pictures."""

from __future__ import annotations

import ast
import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..edge.backends import runtimes
from ..edge.bundle.graphs import GraphIndex
from ..edge.core.errors import HanetError, first_line, listing
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats
from .foreign import ForeignModel

ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
RESHAPING = ("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Dropout", "Cast")
_CLASS_KEYS = ("classes", "class_names", "names", "labels", "label_names", "id2label")
_OUTPUT_NAMES = ("logits", "probabilities", "probs", "output")
_MAX_BYTES = 1 << 30


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def last_operation(index: GraphIndex, tensor: str) -> str:
    """The tensor that this one is, but for its shape."""
    while index.made_by(tensor) in RESHAPING:
        tensor = index.producer[tensor].input[0]
    return tensor


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # protobuf and the external data's reader have errors of their own.
        raise HanetError(f"{path} cannot be read as ONNX: {first_line(error)}") from error
    if not model.graph.node:
        raise HanetError(f"{path} is not an ONNX model: it holds no graph")
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_BYTES:
        raise HanetError(f"{path} is past the limit of 1 GB of weights")
    constants = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in constants]:  # As old exporters list them.
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return model


def _keep_the_class_scores(model: onnx.ModelProto, name: str) -> None:
    names = [value.name for value in model.graph.output]
    chosen = next((own for usual in _OUTPUT_NAMES for own in names if own.lower() == usual), names[0])
    detects = any(word in own.lower() for own in names for word in ("box", "anchor", "detection"))
    if detects or (len(names) > 1 and chosen.lower() not in _OUTPUT_NAMES):
        raise HanetError(
            f"{name} has the outputs {listing(names)}, as a detector has. It must be a classifier, with one"
        )
    for value in [value for value in model.graph.output if value.name != chosen]:
        model.graph.output.remove(value)


def _input_shape(model: onnx.ModelProto, name: str, size: int | None) -> list[int]:
    """With the batch and any free side filled in."""
    if len(model.graph.input) != 1:
        names = listing([value.name for value in model.graph.input])
        raise HanetError(f"{name} has {len(model.graph.input)} inputs ({names}), and must have one: the picture")
    tensor = model.graph.input[0].type.tensor_type
    if tensor.elem_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        raise HanetError(f"{name} takes {kind} input: export it with a float input")
    if tensor.elem_type == onnx.TensorProto.FLOAT16:
        raise HanetError(f"{name} is in FP16, and the gate needs an FP32 reference: export it in FP32")
    shape = [max(dim.dim_value, 0) for dim in tensor.shape.dim]
    shown = " x ".join(str(side or "N") for side in shape)
    if len(shape) != 4 or shape[0] > 1 or 3 not in (shape[1], shape[3]):
        raise HanetError(
            f"{name} takes {shown}; expected N x 3 x H x W or N x H x W x 3, with a batch of 1 or a free one"
        )
    sides = {side for side in (shape[2:] if shape[1] == 3 else shape[1:3]) if side}
    if len(sides) > 1 or (sides and size and size not in sides):
        raise HanetError(
            f"{name} takes {shown}, " + ("and frames are square" if len(sides) > 1 else f"but --size is {size}")
        )
    if not (side := size or next(iter(sides), 0)):
        raise HanetError(f"{name} takes pictures of any size: give the one that it was trained on with --size")
    return [1, 3, side, side] if shape[1] == 3 else [1, side, side, 3]


def _class_names(model: onnx.ModelProto) -> list[str] | None:
    """From metadata that holds a list, a mapping from the index, or names separated by commas."""
    metadata = {entry.key.lower(): entry.value for entry in model.metadata_props}
    if (text := next((metadata[key] for key in _CLASS_KEYS if key in metadata), None)) is None:
        return None
    with suppress(ValueError, SyntaxError, TypeError):
        names = ast.literal_eval(text)
        return [
            str(name) for name in ([names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names)
        ]
    return [name.strip() for name in text.split(",")]


def open_onnx(path: Path, size: int | None) -> ForeignModel:
    model = _load(path)
    sha256 = hashlib.sha256(model.SerializeToString()).hexdigest()
    _keep_the_class_scores(model, path.name)
    shape, index = _input_shape(model, path.name, size), GraphIndex(model)
    own = {(function.domain, function.name) for function in model.functions}
    custom = {
        f"{n.domain}.{n.op_type}"
        for n in index.nodes
        if n.domain not in ("", "ai.onnx") and (n.domain, n.op_type) not in own
    }
    if custom:
        raise HanetError(f"{path.name} uses {listing(sorted(custom))}, which is no standard ONNX operator")
    if index.of_type("DequantizeLinear") or index.of_type("QLinearConv"):
        raise HanetError(
            f"{path.name} is quantised already, and the gate needs an FP32 reference: give the float model"
        )
    try:
        session = runtimes.session(model.SerializeToString())
    except Exception as error:  # onnxruntime's errors share no base class.
        raise HanetError(f"onnxruntime cannot run {path.name}: {first_line(error)}") from error
    given = model.graph.input[0]

    def run(planar: Floats) -> Floats:
        picture = planar if shape[1] == 3 else planar.transpose(0, 2, 3, 1)
        return np.asarray(session.run(None, {given.name: np.ascontiguousarray(picture)})[0])

    for dim, side in zip(given.type.tensor_type.shape.dim, shape, strict=True):
        dim.dim_value = side
    ending = index.made_by(last_operation(index, model.graph.output[0].name))
    activation = ending if ending in ACTIVATIONS else None
    # The file's own name may be a patient's or a study's, so the bundle does not get it.
    return ForeignModel("ONNX model", shape[2], run, lambda: model, sha256, _class_names(model), activation=activation)
