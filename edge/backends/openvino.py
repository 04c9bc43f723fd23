"""OpenVINO: the fastest path on x86-64 CPUs."""

from __future__ import annotations

import io
import platform
from pathlib import Path
from typing import Any

from .. import runtimes
from ..bundle import Bundle
from ..errors import is_installed
from ..frames import Floats, Image
from ..lazy import onnx
from ..manifest import Precision
from .base import Engine
from .cpu import CpuBackend

# Left to itself, OpenVINO computes in BF16 or FP16 where the processor has them.
_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
_PRECISIONS = {"u8": "int8", "i8": "int8", "f32": "fp32"}


class OpenVinoEngine(Engine):
    def __init__(self, compiled: Any, size: int) -> None:
        super().__init__(size)
        self._request = compiled.create_infer_request()

    def _run(self, batch: Image) -> tuple[Floats, Floats]:
        outputs = self._request.infer({"frame": batch})
        return outputs["logits"], outputs["cam"]


class OpenVinoBackend(CpuBackend):
    name = "openvino"
    suffix = ".blob"

    def problem(self) -> str | None:
        if is_installed("openvino"):
            return None
        if platform.machine() != "x86_64":
            return "it is installed on x86-64 only: use onnxruntime"
        return "openvino is not installed: run pip install openvino"

    def _compile(self, model: bytes, size: int) -> Any:
        core = runtimes.openvino().Core()
        network = core.read_model(model)
        network.reshape([1, size, size, 3])
        return core.compile_model(network, "CPU", _CONFIG)

    def from_graph(self, model: onnx.ModelProto, size: int) -> Engine:
        return OpenVinoEngine(self._compile(self.adapted(model).SerializeToString(), size), size)

    def write_engine(self, model: bytes, size: int, engine: Path) -> list[str]:
        compiled = self._compile(model, size)
        blob = io.BytesIO()
        compiled.export_model(blob)
        engine.write_bytes(blob.getbuffer())
        kernels = (operation.get_rt_info() for operation in compiled.get_runtime_model().get_ops())
        types = [
            info["runtimePrecision"].astype(str) for info in kernels if info["layerType"].astype(str) == "Convolution"
        ]
        return [_PRECISIONS.get(kind, kind) for kind in types]

    def load(self, bundle: Bundle, precision: Precision, engine: Path) -> Engine:
        compiled = runtimes.openvino().Core().import_model(engine.read_bytes(), "CPU", _CONFIG)
        return OpenVinoEngine(compiled, bundle.manifest.preprocessing.size)
