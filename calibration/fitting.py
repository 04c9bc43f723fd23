"""Fitting a scheme layer by layer, with the FP32 network and the INT8 one advancing side by side.

Each frame's activations wait on disk between layers, so memory holds one frame's at a time, and each layer
runs once for each frame instead of once for every later layer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..edge import HanetError, Progress
from ..edge.backends import runtimes
from ..edge.bundle.graphs import GraphBuilder, GraphIndex, attribute, is_layer
from ..edge.core import machine
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Floats, Image
from .ranges import Histogram
from .rounding import ConvFit
from .scheme import Scheme, quantised_tensors

PATCHES = 800
_HEADROOM = 1.5
"""A shift centres each channel on the range of a few dozen frames, which other frames will exceed on both sides."""
Tensors = dict[str, NDArray[Any]]


class _Spool:
    """Every frame's value of the tensors that later layers still need."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self.types: dict[str, int] = {}

    def put(self, tensor: str, frame: int, value: NDArray[Any]) -> None:
        self.types[tensor] = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        np.save(self._folder / f"{tensor}@{frame}.npy", value)

    def get(self, tensor: str, frame: int) -> NDArray[Any]:
        value: NDArray[Any] = np.load(self._folder / f"{tensor}@{frame}.npy")
        return value

    def drop(self, tensor: str) -> None:
        del self.types[tensor]
        for path in self._folder.glob(f"{tensor}@*.npy"):
            path.unlink()

    def stretch(self, graph: GraphBuilder, fp32: GraphIndex, outputs: Mapping[str, int]) -> Callable[[int], Tensors]:
        """A function that computes `outputs` for a frame, from the spooled tensors."""
        graph.nodes = [node for node in graph.nodes if node.output[0] not in self.types]
        graph.constants = {**fp32.constants, **graph.constants}
        described = onnx.helper.make_tensor_value_info
        model = graph.model([], [described(name, kind, None) for name, kind in outputs.items()])
        inputs = {name for node in model.graph.node for name in node.input if name in self.types}
        model.graph.input.extend(described(name, self.types[name], None) for name in inputs)
        options = runtimes.session_options()
        # Plain float arithmetic on the quantised values, so that the fit does not depend on this CPU's integer kernels.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        session = runtimes.session(model.SerializeToString(), options)

        def run(frame: int) -> Tensors:
            given = {name: self.get(name, frame) for name in inputs}
            return dict(zip(outputs, session.run(list(outputs), given), strict=True))

        return run


def patches_at(x: NDArray[Any], conv: onnx.NodeProto, rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """The inputs of a convolution's outputs at these positions, one row each, in the order of its weights."""
    if conv.op_type == "Gemm":
        return np.asarray(x[rows])
    kernel, strides, pads = (attribute(conv, name) for name in ("kernel_shape", "strides", "pads"))
    padded = np.pad(x[0], ((0, 0), pads[::2], pads[1::2]))
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel, axis=(1, 2))
    return np.reshape(windows.transpose(1, 2, 0, 3, 4)[rows * strides[0], columns * strides[1]], (len(rows), -1))


def _segments(fp32: GraphIndex) -> list[list[onnx.NodeProto]]:
    """The nodes that any convolution's fit depends on, cut before each convolution."""
    needed = {node.name for node in (*fp32.layers(), *fp32.residual_adds())}
    for node in reversed(fp32.nodes):
        needed.update(node.input if needed.intersection(node.output) else ())
    segments: list[list[onnx.NodeProto]] = [[]]
    for node in (node for node in fp32.nodes if needed.intersection(node.output)):
        if is_layer(node):
            segments.append([])
        segments[-1].append(node)
    return segments


class _LayerFitter:
    def __init__(self, fp32: GraphIndex, frames: Iterable[Image], scratch: Path) -> None:
        self.fp32 = fp32
        # Later layers make up for the errors of one set of weights, the 8-bit or the 7-bit. A HAnet at 480 pixels loses
        # too much with the other set, so it is fitted for the one that this processor runs.
        self.narrow = "fc.weight" in fp32.constants and machine.saturates_int8()
        self.skips = {add.input[0]: add.input[1] for add in fp32.residual_adds()}
        self.quantised = quantised_tensors(fp32)
        # The equalised graph's input is whole pixel values, which a scale of 1 keeps exactly.
        self.scheme = Scheme({"input.pixels": 1.0} if "input.pixels" in self.quantised else {})
        self.exact, self.int8 = _Spool(scratch / "fp32"), _Spool(scratch / "int8")
        self.random = np.random.default_rng(0)
        self.frames = []
        for number, frame in enumerate(frames):
            for spool in (self.exact, self.int8):
                spool.put("frame", number, frame[None])
            self.frames.append(number)

    def advance(self, segment: Sequence[onnx.NodeProto], results: Sequence[str]) -> None:
        """Run the FP32 network through a segment, and fit its convolution and the scales of its results."""
        conv = segment[0]
        fit = ConvFit(self.fp32.array(conv.input[1]), attribute(conv, "group", 1)) if is_layer(conv) else None
        outputs = dict.fromkeys([conv.name, *results] if fit else results, onnx.TensorProto.FLOAT)
        reference = self.exact.stretch(Scheme().write(self.fp32, segment), self.fp32, outputs)
        histograms = {name: Histogram() for name in results if name in self.quantised - self.scheme.scales.keys()}
        for frame in self.frames:
            tensors = reference(frame)
            if fit:
                if not np.isfinite(tensors[conv.name]).all():
                    raise HanetError(f"the FP32 network overflows at {conv.name} on these frames")
                output = tensors[conv.name]
                fit.add(*self.examples(conv, output[0] if output.ndim == 4 else output.T[..., None], frame))
            for name, histogram in histograms.items():
                histogram.add(tensors[name])
            for name in results:
                self.exact.put(name, frame, tensors[name])
        if fit:
            self.scheme.convs[conv.name] = fit.solve()
        for name, histogram in histograms.items():
            self.scheme.scales[name] = histogram.scale() * (_HEADROOM if name.endswith(".shifted") else 1)

    def follow(self, segment: Sequence[onnx.NodeProto], results: Sequence[str]) -> None:
        """Run the INT8 network through it. A quantised result is spooled as integers."""
        outputs = {f"{name}.q": onnx.TensorProto.INT8 for name in results if name in self.quantised}
        outputs |= {name: onnx.TensorProto.FLOAT for name in results if name not in self.quantised}
        followed = self.scheme.narrowed() if self.narrow else self.scheme
        run = self.int8.stretch(followed.write(self.fp32, segment), self.fp32, outputs)
        for frame in self.frames:
            for name, value in run(frame).items():
                self.int8.put(name, frame, value)

    def examples(self, conv: onnx.NodeProto, output: Floats, frame: int) -> tuple[Floats, Floats]:
        """Input patches from the INT8 network, and the outputs that would put it back on the FP32 network's track."""
        positions = output[0].size
        chosen = np.sort(self.random.choice(positions, min(PATCHES, positions), replace=False))
        rows, columns = np.divmod(chosen, output.shape[2])
        targets = output[:, rows, columns]
        if (skip := self.skips.get(conv.name, "")) in self.exact.types:
            scale = np.float32(self.scheme.scales[skip])
            error = self.exact.get(skip, frame) - self.int8.get(f"{skip}.q", frame) * scale
            targets = targets + np.broadcast_to(error, (1, *output.shape))[0][:, rows, columns]
        source = conv.input[0]
        patches = patches_at(self.int8.get(f"{source}.q", frame), conv, rows, columns)
        return patches * np.float32(self.scheme.scales[source]), targets.T

    def keep_only(self, needed: Collection[str]) -> None:
        for spool in (self.exact, self.int8):
            for tensor in [tensor for tensor in spool.types if tensor.removesuffix(".q") not in needed]:
                spool.drop(tensor)


def fit_scheme(fp32: GraphIndex, frames: Iterable[Image], scratch: Path, progress: Progress) -> Scheme:
    fitter, segments = _LayerFitter(fp32, frames, scratch), _segments(fp32)
    for done, segment in enumerate(progress.track(segments, "Fitting layers", len(segments)), 1):
        needed = {name for later in segments[done:] for node in later for name in node.input}
        results = [name for node in segment for name in node.output if name in needed]
        fitter.advance(segment, results)
        if results:
            fitter.follow(segment, results)
        fitter.keep_only(needed)
    return fitter.scheme
