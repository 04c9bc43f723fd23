"""Cross-layer equalisation: the FP32 graph computes the same function, and loses less when it is quantised."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from ..edge.backends import runtimes
from ..edge.bundle.graphs import GraphBuilder, GraphIndex, attribute, is_layer
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats, Image
from .scheme import quantised_tensors

_MOST_GAIN = 16
_GAINS_KEY = "hanet.channel_gains"


def _streams(fp32: GraphIndex) -> dict[str, str]:
    """Names the stream of each backbone tensor. Tensors that ReLU, MaxPool or a residual Add join share channels."""
    streams, adds = {}, {add.name for add in fp32.residual_adds()}
    for node in fp32.nodes:
        if node.op_type == "Conv" and is_layer(node):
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
    streams, builder = _streams(fp32), GraphBuilder(fp32.opset)
    builder.nodes, builder.constants = list(fp32.nodes), dict(fp32.constants)
    tensors = sorted(quantised_tensors(fp32) & streams.keys()) + (smoothed := _smoothed(fp32, streams))
    if not tensors:
        return {}
    outputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in tensors]
    session = runtimes.plain_session(builder.model(fp32.model.graph.input, outputs).SerializeToString())

    def extremes(frame: Image) -> list[Floats]:
        channels = (
            value.swapaxes(0, 1).reshape(value.shape[1], -1) for value in session.run(tensors, {"frame": frame[None]})
        )
        return [np.stack([-values.min(1), values.max(1)]) for values in channels]

    filled, gains = defaultdict(list), dict[str, Floats]()
    for tensor, per_frame in zip(tensors, zip(*map(extremes, frames), strict=True), strict=True):
        if tensor in smoothed:
            gains |= _smoothing(fp32, tensor, *np.max(per_frame, axis=0))
        else:
            typical = np.percentile(np.max(per_frame, axis=1), 90, axis=0)
            filled[streams[tensor]].append(typical / max(typical.max(), 1e-30))
    # A gain makes the next layer's weights uneven, so it is taken in full only at the stem, whose rounding costs most.
    stem = fp32.layers()[0].name
    return gains | {
        stream: np.max(shares, axis=0).clip(min=1 / _MOST_GAIN) ** (-1 if stream == stem else -0.5)
        for stream, shares in filled.items()
    }


def _stem(fp32: GraphIndex) -> onnx.NodeProto | None:
    """The first convolution, if it alone reads the input and pads it evenly."""
    stem, *others = fp32.consumers["input"]
    plain = stem.op_type == "Conv" and is_layer(stem) and attribute(stem, "group", 1) == 1
    return stem if plain and not others and len(set(attribute(stem, "pads"))) == 1 else None


def _smoothed(fp32: GraphIndex, streams: Mapping[str, str]) -> list[str]:
    """The layers' inputs whose gain cannot move into the weights before them, as after SiLU or a normalisation."""
    exempt = {*streams, *(add.input[1] for add in fp32.residual_adds()), "input" if _stem(fp32) else ""}
    inputs = {layer.input[0] for layer in fp32.layers()} - exempt
    return sorted(name for name in inputs if fp32.made_by(name) not in ("Relu", "MaxPool", "AveragePool", "Concat"))


def _smoothing(fp32: GraphIndex, tensor: str, below: Floats, above: Floats) -> dict[str, Floats]:
    """A shift and a gain for each channel, as in SmoothQuant (Xiao et al., 2023). Padding rules out the shift."""
    readers = [node for node in fp32.consumers[tensor] if is_layer(node)]
    padded = any(any(attribute(node, "pads", ())) for node in readers)
    shift = np.zeros_like(above) if padded else (above - below) / 2
    reach = np.maximum(above - shift, below + shift)
    # Even before a depthwise convolution the whole gain is too much: a channel that was seldom active then clips.
    shares = (reach / max(reach.max(), 1e-30)).clip(min=1 / _MOST_GAIN)
    return {f"{tensor}.shift": shift, f"{tensor}.gain": shares**-0.5}


def _by_input(values: Floats, layer: onnx.NodeProto, weight: Floats) -> Floats:
    """One value for each input channel, shaped to multiply the layer's weights."""
    groups = attribute(layer, "group", 1)
    rows = np.repeat(values.reshape(groups, -1), len(weight) // groups, axis=0)
    return rows.reshape(rows.shape + (1,) * (weight.ndim - 2))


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


def _smooth(builder: GraphBuilder, x: str, shift: Floats, gain: Floats, rank: int) -> str:
    shape = (1, -1, 1, 1)[:rank]
    if f"{x}.smoothing_gain" not in builder.constants:
        scaled = builder.node("Mul", [x, builder.constant(f"{x}.smoothing_gain", gain.reshape(shape))], f"{x}.scaled")
        if shift.any():
            offset = builder.constant(f"{x}.smoothing_offset", (-shift * gain).reshape(shape))
            builder.node("Add", [scaled, offset], f"{x}.shifted")
    return f"{x}.shifted" if shift.any() else f"{x}.scaled"


def equalised(fp32: GraphIndex, gains: Mapping[str, Floats]) -> GraphIndex:
    """The graph with an exact input and equalised channels. It carries its gains, so that a repair can remake it."""
    streams, builder, stem = _streams(fp32), GraphBuilder(), _stem(fp32)

    def gain_of(tensor: str, channels: int) -> Floats:
        return gains.get(streams.get(tensor, ""), np.ones(channels))

    for node in fp32.nodes:
        if not is_layer(node):
            builder.copy(node, node.input)
            continue
        x, (weight, bias) = node.input[0], (fp32.array(name).astype(np.float64) for name in node.input[1:])
        within = tuple(range(1, weight.ndim))
        if stem and node.name == stem.name:
            weight *= fp32.array("input.gain")
            bias += (weight * _exact_input(builder, fp32, stem)).sum(within)
        elif f"{x}.gain" in gains:
            shift, gain = gains[f"{x}.shift"], gains[f"{x}.gain"]
            bias += (weight * _by_input(shift, node, weight)).sum(within)
            weight /= _by_input(gain, node, weight)
            builder.copy(node, [_smooth(builder, x, shift, gain, weight.ndim), *node.input[1:]])
        else:
            weight /= _by_input(gain_of(x, weight.shape[1] * attribute(node, "group", 1)), node, weight)
            builder.copy(node, node.input)
        gain = gain_of(node.name, len(weight))
        builder.constant(node.input[1], weight * np.expand_dims(gain, within))
        builder.constant(node.input[2], bias * gain)
    pools = (pool for pool in fp32.of_type("GlobalAveragePool") if pool.name.endswith(".pooled"))
    read = {pool.name.removesuffix(".pooled"): pool.input[0] for pool in pools}
    fused = {layer: gain_of(tensor, fp32.array(f"{layer}.evidence").size) for layer, tensor in read.items()}
    if fused:  # A HAnet's own head undoes its gains.
        builder.constant("fc.weight", fp32.array("fc.weight") / np.concatenate(list(fused.values())))
    for layer, gain in fused.items():
        builder.constant(f"{layer}.evidence", fp32.array(f"{layer}.evidence") / gain[:, None, None])
    model = builder.derived_from(fp32)
    onnx.helper.set_model_props(model, {_GAINS_KEY: json.dumps({name: gain.tolist() for name, gain in gains.items()})})
    return GraphIndex(model)


def stored_gains(int8: onnx.ModelProto) -> dict[str, Floats]:
    stored = {entry.key: entry.value for entry in int8.metadata_props}[_GAINS_KEY]
    return {name: np.array(gain) for name, gain in json.loads(stored).items()}
