"""Cross-layer equalisation: the FP32 graph computes the same function, and loses less when it is quantised."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from ..edge.backends import runtimes
from ..edge.bundle.graphs import GraphBuilder, GraphIndex, attribute
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats, Image
from .scheme import quantised_tensors

_MOST_GAIN = 16
_GAINS_KEY = "hanet.channel_gains"


def _streams(fp32: GraphIndex) -> dict[str, str]:
    """Names the stream of each backbone tensor. Tensors that ReLU, MaxPool or a residual Add join share channels."""
    streams, adds = {}, {add.name for add in fp32.residual_adds()}
    for node in fp32.nodes:
        if node.op_type == "Conv":
            streams[node.name] = node.name
        elif node.op_type in ("Relu", "MaxPool") and node.input[0] in streams:
            streams[node.name] = streams[node.input[0]]
        elif node.name in adds and node.input[1] in streams:
            streams[node.name] = streams[node.input[0]] = streams[node.input[1]]
    # Only a convolution or the head can undo a gain, so a stream that anything else reads is left out.
    escaping = {
        streams[name]
        for node in fp32.nodes
        for name in node.input
        if name in streams and node.name not in streams and not node.name.endswith((".pooled", ".weighted"))
    }
    return {tensor: stream for tensor, stream in streams.items() if stream not in escaping}


def channel_gains(fp32: GraphIndex, frames: Iterable[Image]) -> dict[str, Floats]:
    """For each stream, the gain that lets each channel fill the range which all of a tensor's channels must share."""
    streams, builder = _streams(fp32), GraphBuilder()
    builder.nodes, builder.constants = list(fp32.nodes), dict(fp32.constants)
    tensors = sorted(quantised_tensors(fp32) & streams.keys())
    names = [builder.node("GlobalMaxPool", [builder.node("Abs", [t], f"{t}.size")], f"{t}.peak") for t in tensors]
    outputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    session = runtimes.session(builder.model(fp32.model.graph.input, outputs).SerializeToString())
    peaks = zip(*(session.run(names, {"frame": frame[None]}) for frame in frames), strict=True)
    filled = defaultdict(list)
    for tensor, per_frame in zip(tensors, peaks, strict=True):
        typical = np.percentile(per_frame, 90, axis=0).ravel()
        filled[streams[tensor]].append(typical / max(typical.max(), 1e-30))
    # A gain makes the next layer's weights uneven, so it is taken in full only at the stem, whose rounding costs most.
    stem = fp32.of_type("Conv")[0].name
    return {
        stream: np.max(shares, axis=0).clip(min=1 / _MOST_GAIN) ** (-1 if stream == stem else -0.5)
        for stream, shares in filled.items()
    }


def _exact_input(builder: GraphBuilder, fp32: GraphIndex, stem: onnx.NodeProto) -> Floats:
    """Give the stem each pixel minus 128, which int8 holds exactly, and move the normalisation into its weights.

    The stem's padding stood for the mean pixel, which is no longer 0, so it becomes a Pad of its own.
    """
    mean, pad = fp32.array("input.mean"), attribute(stem, "pads")[0]
    x = builder.node("Sub", ["input.masked", builder.constant("input.level", mean.round())], "input.levelled")
    x = builder.node("Pad", [x, builder.constant("input.pads", [0, 0, pad, pad] * 2, np.int64)], "input.padded")
    x = builder.node("Add", [x, builder.constant("input.offset", mean.round() - 128)], "input.pixels")
    geometry = {name: attribute(stem, name) for name in ("kernel_shape", "strides")}
    builder.node("Conv", [x, *stem.input[1:]], stem.name, pads=[0] * 4, **geometry)
    return np.asarray(128 - mean)


def equalised(fp32: GraphIndex, gains: Mapping[str, Floats]) -> GraphIndex:
    """The graph with an exact input and equalised channels. It carries its gains, so that a repair can remake it."""
    streams, builder, stem = _streams(fp32), GraphBuilder(), fp32.of_type("Conv")[0]

    def gain_of(tensor: str, channels: int) -> Floats:
        return gains.get(streams.get(tensor, ""), np.ones(channels))

    for node in fp32.nodes:
        if node.op_type != "Conv":
            builder.copy(node, node.input)
            continue
        weight, bias = (fp32.array(name).astype(np.float64) for name in node.input[1:])
        if node.name == stem.name:
            weight *= fp32.array("input.gain")
            bias += (weight * _exact_input(builder, fp32, stem)).sum((1, 2, 3))
        else:
            weight /= gain_of(node.input[0], weight.shape[1])[:, None, None]
            builder.copy(node, node.input)
        gain = gain_of(node.name, len(weight))
        builder.constant(node.input[1], weight * gain[:, None, None, None])
        builder.constant(node.input[2], bias * gain)
    read = {pool.name.removesuffix(".pooled"): pool.input[0] for pool in fp32.of_type("GlobalAveragePool")}
    fused = {layer: gain_of(tensor, fp32.array(f"{layer}.evidence").size) for layer, tensor in read.items()}
    builder.constant("fc.weight", fp32.array("fc.weight") / np.concatenate(list(fused.values())))
    for layer, gain in fused.items():
        builder.constant(f"{layer}.evidence", fp32.array(f"{layer}.evidence") / gain[:, None, None])
    model = builder.derived_from(fp32)
    onnx.helper.set_model_props(model, {_GAINS_KEY: json.dumps({name: gain.tolist() for name, gain in gains.items()})})
    return GraphIndex(model)


def stored_gains(int8: onnx.ModelProto) -> dict[str, Floats]:
    stored = {entry.key: entry.value for entry in int8.metadata_props}[_GAINS_KEY]
    return {name: np.array(gain) for name, gain in json.loads(stored).items()}
