"""OpenVINO: the fastest path on x86-64 CPUs."""

from __future__ import annotations

import io
import os
import platform
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle.folder import Bundle
from ..bundle.manifest import Precision
from ..bundle.model import Preprocessing
from ..core.errors import HanetError, is_installed
from ..core.lazy import onnx
from ..core.machine import cpu_count
from ..imaging.frames import Floats, Image
from . import runtimes
from .base import MAX_BATCH, Engine
from .cpu import CpuBackend, CpuEngine
from .cpu_graph import PIXELS

# Left to itself, OpenVINO computes in BF16 or FP16 where the processor has them. Pinning threads gains nothing.
_CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
_MOST_STREAMS = 8
_PRECISIONS = {"u8": "int8", "i8": "int8", "f32": "fp32"}


def _config() -> dict[str, Any]:
    """It knows which cores it may use, but not a container's quota."""
    limited = cpu_count() < len(os.sched_getaffinity(0))
    return _CONFIG | ({"INFERENCE_NUM_THREADS": cpu_count()} if limited else {})


class OpenVinoEngine(CpuEngine):
    """All the cores share a lone frame. Of a batch, each takes frames of its own, and so never waits for another.

    `load` gives the compiled model, with these settings changed. The one for batches is not loaded until one comes.
    """

    max_batch = MAX_BATCH

    def __init__(self, load: Callable[[dict[str, Any]], Any], preprocessing: Preprocessing) -> None:
        compiled = load({})
        given = compiled.input()
        super().__init__(preprocessing, given.shape[1] if PIXELS in given.get_names() else None)
        self._load, self._streams = load, min(cpu_count(), _MOST_STREAMS)
        self._alone, self._together = [self._request(compiled)], list[tuple[Any, Image]]()

    def _request(self, compiled: Any) -> tuple[Any, Image]:
        """With the memory that it reads its frame from."""
        request, canvas = compiled.create_infer_request(), self._canvas()
        request.set_input_tensor(runtimes.openvino().Tensor(canvas, shared_memory=True))
        return request, canvas

    def _run(self, batch: Image) -> tuple[Floats, ...]:
        in_streams = len(batch) >= self._streams > 1
        if in_streams and not self._together:
            # With several requests for each stream, none waits for Python to hand it the next frame.
            compiled = self._load({"NUM_STREAMS": self._streams})
            self._together = [self._request(compiled) for _ in range(2 * self._streams)]
        requests, results = self._together if in_streams else self._alone, []
        for row in range(len(batch) + len(requests)):
            request, canvas = requests[row % len(requests)]
            if row >= len(requests):
                request.wait()
                results.append([tensor.data.copy() for tensor in request.output_tensors])
            if row < len(batch):
                self._draw(batch[row], canvas)
                request.start_async() if in_streams else request.infer(share_outputs=True)
        return tuple(map(np.concatenate, zip(*results, strict=True)))


class OpenVinoBackend(CpuBackend):
    name = "openvino"
    suffix = ".blob"

    def problem(self) -> str | None:
        advice = (
            "run pip install openvino" if platform.machine() == "x86_64" else "it is for x86-64, so use onnxruntime"
        )
        return None if is_installed("openvino") else f"openvino is not installed: {advice}"

    def compiled(self, model: bytes, settings: dict[str, Any]) -> Any:
        core = runtimes.openvino().Core()
        try:
            network = core.read_model(model)
        except Exception as error:  # Its front ends have error classes of their own.
            lacking = re.search(r"No conversion rule found for operations?: (.*)", str(error))
            cause = f"it lacks the operator {lacking[1]}" if lacking else str(error).strip().splitlines()[-1]
            raise HanetError(f"openvino cannot run this model: {cause}. Try --backend onnxruntime") from error
        network.reshape([1, *list(network.input().partial_shape)[1:]])
        # Its "snippets" would take each residual Add for themselves, which then is not fused into its convolution.
        # A transformer needs them, since they fuse its attention.
        attends = any(operation.get_type_name() == "Softmax" for operation in network.get_ops())
        snippets = {} if attends else {"SNIPPETS_MODE": "DISABLE"}
        return core.compile_model(network, "CPU", _config() | snippets | settings)

    def from_graph(self, model: onnx.ModelProto, preprocessing: Preprocessing) -> Engine:
        return OpenVinoEngine(partial(self.compiled, self.adapted(model).SerializeToString()), preprocessing)

    def write_engine(self, model: bytes, engine: Path) -> list[str]:
        compiled = self.compiled(model, {})
        blob = io.BytesIO()
        compiled.export_model(blob)
        engine.write_bytes(blob.getbuffer())
        kernels = (operation.get_rt_info() for operation in compiled.get_runtime_model().get_ops())
        types = [
            info["runtimePrecision"].astype(str) for info in kernels if info["layerType"].astype(str) == "Convolution"
        ]
        return [_PRECISIONS.get(kind, kind) for kind in types]

    def load(self, bundle: Bundle, precision: Precision, engine: Path) -> Engine:
        def imported(settings: dict[str, Any]) -> Any:
            return runtimes.openvino().Core().import_model(bundle.read_engine(engine), "CPU", _config() | settings)

        return OpenVinoEngine(imported, bundle.manifest.preprocessing)
