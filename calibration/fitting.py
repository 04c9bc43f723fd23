"""Fitting a scheme layer by layer, with the FP32 network and the INT8 one advancing side by side.

Each frame's activations wait on disk between layers, so memory holds one frame's at a time, and each layer
runs once for each frame instead of once for every later layer.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ..edge import runtimes
from ..edge.errors import HanetError
from ..edge.frames import Floats, Image
from ..edge.graphs import GraphBuilder, GraphIndex, attribute
from ..edge.progress import Progress
from .ranges import Histogram
from .rounding import ConvFit
from .scheme import Scheme, quantised_tensors

PATCHES = 800
Tensors = dict[str, NDArray[Any]]


class _Spool:
    """Every frame's value of the tensors that later layers still need."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.types: dict[str, int] = {}

    def put(self, tensor: str, frame: int, value: NDArray[Any]) -> None:
        self.types[tensor] = helper.np_dtype_to_tensor_dtype(value.dtype)
        np.save(self._folder / f"{tensor}@{frame}.npy", value)

    def get(self, tensor: str, frame: int) -> NDArray[Any]:
        value: NDArray[Any] = np.load(self._folder / f"{tensor}@{frame}.npy")
        return value

    def drop(self, tensor: str) -> None:
        del self.types[tensor]
        for path in self._folder.glob(f"{tensor}@*.npy"):
            path.unlink()

    def stretch(
        self, graph: GraphBuilder, fp32: GraphIndex, outputs: Mapping[str, int], known: Collection[str]
    ) -> Callable[[int], Tensors]:
        """A function that computes `outputs` for a frame, from the nearest of the `known` spooled tensors."""
        graph.nodes = [node for node in graph.nodes if node.output[0] not in known]
        graph.constants = {**fp32.constants, **graph.constants}
        model = graph.model([], [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()])
        inputs = {name for node in model.graph.node for name in node.input if name in known}
        model.graph.input.extend(helper.make_tensor_value_info(name, self.types[name], None) for name in inputs)
        options = runtimes.session_options()
        # Plain float arithmetic on the rounded values, so that the fit does not depend on this CPU's integer kernels.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        session = runtimes.session(model.SerializeToString(), options)

        def run(frame: int) -> Tensors:
            given = {name: self.get(name, frame) for name in inputs}
            return dict(zip(outputs, session.run(list(outputs), given), strict=True))

        return run


def patches_at(x: NDArray[Any], conv: onnx.NodeProto, rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """The inputs of a convolution's outputs at these positions, one row each, in the order of its weights."""
    kernel, stride, pad = (attribute(conv, name)[0] for name in ("kernel_shape", "strides", "pads"))
    padded = np.pad(x[0], ((0, 0), (pad, pad), (pad, pad)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel), axis=(1, 2))
    return np.reshape(windows.transpose(1, 2, 0, 3, 4)[rows * stride, columns * stride], (len(rows), -1))


class _Fitter:
    def __init__(self, fp32: GraphIndex, frames: Iterable[Image], scratch: Path) -> None:
        self.fp32 = fp32
        self.skips = {add.input[0]: add.input[1] for add in fp32.residual_adds()}
        self.scheme = Scheme()
        self.quantised = quantised_tensors(fp32)
        self.spool = _Spool(scratch)
        self.random = np.random.default_rng(0)
        self.frames = []
        # The conditioned graph's input is whole pixel levels, which a scale of 1 keeps exactly.
        pixels = fp32.of_type("Conv")[0].input[0]
        self.scheme.scales[pixels] = 1.0
        for number, frame in enumerate(frames):
            self.spool.put("frame", number, frame[None])
            self.frames.append(number)
        self.follow(pixels)

    def next_quantised(self, tensor: str) -> str | None:
        """Where the values of `tensor` are next rounded: after its Add, ReLU or MaxPool. None at the network's end."""
        while tensor not in self.quantised:
            readers = [node for node in self.fp32.consumers[tensor] if node.op_type in ("Add", "Relu", "MaxPool")]
            if not readers:
                return None
            tensor = readers[0].output[0]
        return tensor

    def advance(self, conv: onnx.NodeProto) -> None:
        """Run the FP32 network past `conv`, fit its weights and the next scale, then let the INT8 network follow."""
        result = self.next_quantised(conv.name)
        outputs = dict.fromkeys([conv.name, result or conv.name], TensorProto.FLOAT)
        reference = self.spool.stretch(Scheme().write(self.fp32), self.fp32, outputs, self.spool.types)
        fit, histogram = ConvFit(self.fp32.array(conv.input[1])), Histogram()
        for frame in self.frames:
            tensors = reference(frame)
            if not np.isfinite(tensors[conv.name]).all():
                raise HanetError(f"the FP32 network overflows at {conv.name} on these frames")
            fit.add(*self.examples(conv, tensors[conv.name][0], frame))
            if result:
                histogram.add(tensors[result])
                self.spool.put(result, frame, tensors[result])
        self.scheme.convs[conv.name] = fit.solve()
        if result:
            self.scheme.scales[result] = histogram.scale()
            self.follow(result)

    def follow(self, tensor: str) -> None:
        """Spool the INT8 network's levels of `tensor`. The float tensors in the spool are the FP32 network's."""
        levels = f"{tensor}.q"
        own = [name for name, kind in self.spool.types.items() if kind != TensorProto.FLOAT]
        rounded = self.spool.stretch(self.scheme.write(self.fp32), self.fp32, {levels: TensorProto.INT8}, own)
        for frame in self.frames:
            self.spool.put(levels, frame, rounded(frame)[levels])

    def examples(self, conv: onnx.NodeProto, output: Floats, frame: int) -> tuple[Floats, Floats]:
        """Input patches from the INT8 network, and the outputs that would put it back on the FP32 network's track."""
        positions = output[0].size
        chosen = np.sort(self.random.choice(positions, min(PATCHES, positions), replace=False))
        rows, columns = np.divmod(chosen, output.shape[2])
        targets = output[:, rows, columns]
        if skip := self.skips.get(conv.name):
            exact, levels = (self.spool.get(name, frame)[0][:, rows, columns] for name in (skip, f"{skip}.q"))
            targets = targets + exact - levels * np.float32(self.scheme.scales[skip])
        source = conv.input[0]
        patches = patches_at(self.spool.get(f"{source}.q", frame), conv, rows, columns)
        return patches * np.float32(self.scheme.scales[source]), targets.T

    def forget(self, remaining: Sequence[onnx.NodeProto]) -> None:
        needed = {name for conv in remaining for name in (conv.input[0], self.skips.get(conv.name))}
        for tensor in list(self.spool.types):
            if tensor.removesuffix(".q") not in needed:
                self.spool.drop(tensor)


def fit_scheme(fp32: GraphIndex, frames: Iterable[Image], scratch: Path, progress: Progress) -> Scheme:
    fitter = _Fitter(fp32, frames, scratch)
    convs = fp32.of_type("Conv")
    for done, conv in enumerate(progress.track(convs, "Fitting layers", len(convs)), 1):
        fitter.advance(conv)
        fitter.forget(convs[done:])
    return fitter.scheme
