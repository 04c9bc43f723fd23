"""onnxruntime: the CPU path that installs everywhere."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..bundle.folder import Bundle
from ..bundle.manifest import Precision
from ..bundle.model import Preprocessing
from ..core.errors import is_installed
from ..core.lazy import onnx
from ..imaging.frames import Floats, Image
from . import runtimes
from .base import Engine
from .cpu import CpuBackend, CpuEngine
from .cpu_graph import PIXELS

_PRECISIONS = {"QLinearConv": "int8", "Conv": "fp32", "FusedConv": "fp32", "NhwcFusedConv": "fp32"}


class OnnxRuntimeEngine(CpuEngine):
    def __init__(self, session: Any, preprocessing: Preprocessing) -> None:
        (given,) = session.get_inputs()
        super().__init__(preprocessing, given.shape[1] if given.name == PIXELS else None)
        self._session, self._name, self._input = session, given.name, self._canvas()

    def _run(self, batch: Image) -> tuple[Floats, ...]:
        return tuple(self._session.run(None, {self._name: self._draw(batch[0], self._input)}))


class OnnxRuntimeBackend(CpuBackend):
    name = "onnxruntime"
    suffix = ".onnx"
    integer_outputs = True

    def problem(self) -> str | None:
        if not is_installed("onnxruntime"):
            return "onnxruntime is not installed: run pip install onnxruntime"
        return runtimes.onnxruntime_problem()

    def from_graph(self, model: onnx.ModelProto, preprocessing: Preprocessing) -> Engine:
        return OnnxRuntimeEngine(runtimes.session(self.adapted(model).SerializeToString()), preprocessing)

    def write_engine(self, model: bytes, engine: Path) -> list[str]:
        options = runtimes.session_options()
        options.optimized_model_filepath = str(engine)
        runtimes.session(model, options)
        nodes = onnx.load(engine, format="protobuf").graph.node
        return [_PRECISIONS[node.op_type] for node in nodes if node.op_type in _PRECISIONS]

    def load(self, bundle: Bundle, precision: Precision, engine: Path) -> Engine:
        return OnnxRuntimeEngine(runtimes.plain_session(str(engine)), bundle.manifest.preprocessing)
