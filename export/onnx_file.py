"""Opening a user's ONNX file, and refusing one that is no classifier, segmenter or detector of single pictures."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from ..edge.backends import runtimes
from ..edge.bundle.folder import Bundle
from ..edge.bundle.graphs import GraphBuilder, GraphIndex
from ..edge.core.errors import HanetError, explained, listing
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats
from .foreign import Described, ForeignModel
from .onnx_metadata import describe_onnx
from .options import ExportOptions
from .preprocessing import NAMED, Known
from .regions import RegionOutput

ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
RESHAPING = ("Identity", "Flatten", "Reshape", "Squeeze", "Unsqueeze", "Dropout", "Cast")
_OUTPUT_NAMES = ("logits", "probabilities", "probs", "output")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MOVING = (*RESHAPING, "Transpose", "Resize", "Upsample", "Slice", "DepthToSpace")
_LINEAR = ("Conv", "ConvTranspose", "BatchNormalization", "Add", "Sub", "Mul", "MatMul", "Gemm")
_MAX_BYTES = 1 << 30


def last_operation(index: GraphIndex, tensor: str, passing: Collection[str] = RESHAPING) -> str:
    """The tensor that this one is, but for its shape."""
    while index.made_by(tensor) in passing:
        tensor = index.producer[tensor].input[0]
    return tensor


def _load(path: Path) -> onnx.ModelProto:
    # protobuf and the external data's reader have errors of their own.
    with explained(f"{path} cannot be read as ONNX", Exception):
        model = onnx.load(path, format="protobuf")
    if not model.graph.node:
        raise HanetError(f"{path} is not an ONNX model: it holds no graph")
    if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _MAX_BYTES:
        raise HanetError(f"{path} is past the limit of 1 GB of weights")
    constants = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in constants]:  # As old exporters list them.
        model.graph.input.remove(value)
    model.ir_version = max(model.ir_version, 4)
    return model


def _widen(model: onnx.ModelProto) -> None:
    """From FP16 to FP32, which holds every such value exactly. The gate needs its reference in FP32."""
    half, full, graph = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, model.graph
    nodes: Iterable[onnx.NodeProto] = [*graph.node, *(node for function in model.functions for node in function.node)]
    attributes = [entry for node in nodes for entry in node.attribute]
    for tensor in (*graph.initializer, *(entry.t for entry in attributes if entry.HasField("t"))):
        if tensor.data_type == half:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f4"), tensor.name))
    for entry in attributes:
        if entry.name in ("to", "dtype") and entry.i == half:
            entry.i = full
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == half:
            value.type.tensor_type.elem_type = full


def _keep_one_output(model: onnx.ModelProto, name: str, is_classifier: bool) -> None:
    names = [value.name for value in model.graph.output]
    chosen = next((own for usual in _OUTPUT_NAMES for own in names if own.lower() == usual), names[0])
    detects = any(word in own.lower() for own in names for word in ("box", "anchor", "detection"))
    if (detects and (is_classifier or names[1:])) or (names[1:] and chosen.lower() not in _OUTPUT_NAMES):
        raise HanetError(
            f"{name} has the outputs {listing(names)}, as a detector has. It must have one: class scores, a mask "
            "with --output mask, or Ultralytics' boxes with --output boxes"
        )
    for value in [value for value in model.graph.output if value.name != chosen]:
        model.graph.output.remove(value)


def _input_shape(model: onnx.ModelProto, name: str) -> tuple[bool, tuple[int, int] | None]:
    """Whether its channels come last, and its height and width unless they are free."""
    if len(model.graph.input) != 1:
        names = listing([value.name for value in model.graph.input])
        raise HanetError(f"{name} has {len(model.graph.input)} inputs ({names}), and must have one: the picture")
    tensor = model.graph.input[0].type.tensor_type
    if tensor.elem_type != onnx.TensorProto.FLOAT:
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        raise HanetError(f"{name} takes {kind} input: export it with a float input")
    shape = [max(dim.dim_value, 0) for dim in tensor.shape.dim]
    shown = " x ".join(str(side or "N") for side in shape)
    if len(shape) != 4 or shape[0] > 1 or 3 not in (shape[1], shape[3]):
        raise HanetError(
            f"{name} takes {shown}; expected N x 3 x H x W or N x H x W x 3, with a batch of 1 or a free one"
        )
    height, width = shape[2:] if shape[1] == 3 else shape[1:3]
    return shape[1] != 3, (height or width, width or height) if height or width else None


def _likeliest(index: GraphIndex, last: bool) -> Known:
    """A graph that begins with arithmetic normalises its own input. Keras, whose channels come last, usually does."""
    first = [node for node in index.consumers[index.model.graph.input[0].name] if node.op_type in _ARITHMETIC]
    peaks = [np.abs(index.array(name)).max() for node in first for name in node.input if name in index.constants]
    return NAMED["0-1" if peaks and 0.01 < peaks[0] < 10 else "0-255" if peaks or last else "imagenet"]


def _region_output(index: GraphIndex, options: ExportOptions, described: Described) -> RegionOutput | None:
    if options.output == "mask":
        ending = index.made_by(last_operation(index, index.model.graph.output[0].name, _MOVING))
        if ending not in (*ACTIVATIONS, *_LINEAR):
            raise HanetError(f"its mask ends in {ending}: export it as logits, or ending in a sigmoid or a softmax")
        needed = "Sigmoid" if options.multi_label else "Softmax"
        return RegionOutput("mask", None if ending in ("Sigmoid", "Softmax") else needed)
    if not (options.output or described.detects):
        return None
    if index.of_type("NonMaxSuppression") or index.of_type("GridSample"):
        raise HanetError(
            "a detector with NMS or deformable attention inside cannot be read: give a YOLO, with nms=False"
        )
    listed = len(options.classes or described.classes or ()) if index.of_type("TopK") else 0
    return RegionOutput("boxes", listed_classes=listed)


def open_onnx(path: Path, options: ExportOptions) -> ForeignModel:
    model = _load(path)
    sha256 = hashlib.sha256(model.SerializeToString()).hexdigest()
    metadata = {entry.key.lower(): entry.value.strip() for entry in model.metadata_props}
    described = describe_onnx(path, metadata)
    _keep_one_output(model, path.name, not (options.output or described.detects))
    _widen(model)
    (last, shape), index = _input_shape(model, path.name), GraphIndex(model)
    own = {(function.domain, function.name) for function in model.functions}
    operators = {(node.domain, node.op_type) for node in index.nodes}
    if custom := {f"{domain}.{kind}" for domain, kind in operators - own if domain not in ("", "ai.onnx")}:
        raise HanetError(f"{path.name} uses {listing(sorted(custom))}, which is no standard ONNX operator")
    if index.of_type("DequantizeLinear") or index.of_type("QLinearConv"):
        raise HanetError(
            f"{path.name} is quantised already, and the gate needs an FP32 reference: give the float model"
        )
    # onnxruntime's errors share no base class.
    with explained(f"onnxruntime cannot run {path.name}", Exception):
        session = runtimes.session(model.SerializeToString())
    given, regions = model.graph.input[0], _region_output(index, options, described)

    def run(planar: Floats) -> Floats:
        picture = np.ascontiguousarray(planar.transpose(0, 2, 3, 1) if last else planar)
        with explained(f"{path.name} cannot take {planar.shape[-1]} pixels", Exception):
            output = np.asarray(session.run(None, {given.name: picture})[0])
        return regions.logits(output, planar.shape[2:]) if regions else output

    def to_onnx(*sides: int) -> onnx.ModelProto:
        for dim, side in zip(given.type.tensor_type.shape.dim, (1, *sides, 3) if last else (1, 3, *sides), strict=True):
            dim.dim_value = side
        return model

    ending = index.made_by(last_operation(index, model.graph.output[0].name))
    activation = ending if ending in ACTIVATIONS and not regions else None
    # The file's own name may be a patient's or a study's, so the bundle does not get it.
    name = f"ONNX model {sha256[:8]}"
    likeliest = _likeliest(index, last)
    return ForeignModel(name, run, to_onnx, sha256, described, shape, likeliest, activation, regions=regions)


def plain_graph(bundle: Bundle) -> onnx.ModelProto:
    """A bundle's FP32 network alone: one normalised RGB frame in, logits out, and no heat map."""
    fp32, size = GraphIndex(onnx.load(bundle.graph_path("fp32"))), bundle.manifest.preprocessing.size
    builder = GraphBuilder(fp32.opset)
    builder.nodes, builder.constants = [node for node in fp32.nodes if node.name != "input"], fp32.constants
    given, made = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("input", [1, 3, size, size]), ("logits", None))
    )
    return builder.model([given], [made])


def open_bundle(bundle: Bundle) -> ForeignModel:
    """Its score is the bundle's. The graph gives the flagged classes one logit, and the others another."""
    graph, view, classes = plain_graph(bundle), bundle.manifest.preprocessing, bundle.manifest.classes
    session, step = runtimes.session(graph.SerializeToString()), -1 if view.channels == "bgr" else 1
    flagged = np.isin(classes.names, classes.flagged)
    shares = np.where(flagged, flagged.sum(), (~flagged).sum())

    def run(planar: Floats) -> Floats:
        pair = session.run(None, {"input": np.ascontiguousarray(planar[:, ::step])})[0][0]
        return np.asarray(pair[flagged.astype(int)] - (0 if classes.multi_label else np.log(shares)))

    return ForeignModel(bundle.manifest.model_name, run, lambda *_: graph, "", shape=(view.size, view.size))
