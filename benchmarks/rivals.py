"""What a user would run instead: each runtime's stock tools, with their defaults, on a plainly exported network."""

import importlib
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ..edge import Bundle, HanetError
from ..edge.backends import runtimes
from ..edge.backends.base import Engine
from ..edge.bundle.manifest import Precision
from ..edge.bundle.model import Imported, Preprocessing
from ..edge.core.errors import require
from ..edge.core.machine import cpu_count
from ..edge.imaging.frames import Floats, Image, masked
from ..export.onnx_file import plain_graph
from .results import Latency

_COPIES = "--includeDataTransfers"
EAGER, ONNXRUNTIME, NNCF = "PyTorch eager", "stock onnxruntime", "OpenVINO with NNCF"
COMPILED = "torch.compile"
RIVALS: tuple[tuple[str, Precision], ...] = (
    (EAGER, "fp32"),
    (ONNXRUNTIME, "fp32"),
    (ONNXRUNTIME, "int8"),
    (NNCF, "int8"),
)


def _planar(frames: Image, pre: Preprocessing) -> Floats:
    mean, std = (np.array(values, np.float32)[:, None, None] for values in pre.rgb_statistics)
    planar = np.stack([masked(frame, pre.mask_diameter).transpose(2, 0, 1) for frame in frames]).astype(np.float32, "C")
    return np.asarray((planar - mean) / std)


class _StockEngine(Engine):
    def __init__(self, run: Callable[[Floats], Floats], preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing.size)
        self._stock, self._preprocessing = run, preprocessing

    def _run(self, batch: Image) -> tuple[Floats, Floats]:
        start = time.perf_counter()
        planar = _planar(batch, self._preprocessing)
        self.preparing_s = time.perf_counter() - start
        return self._stock(planar), np.zeros((len(batch), 1, 1), np.float32)


@dataclass(frozen=True)
class Rival:
    name: str
    bundle: Bundle
    file: Path

    @property
    def size(self) -> int:
        return self.bundle.manifest.preprocessing.size

    def open(self) -> Engine:
        preprocessing = self.bundle.manifest.preprocessing
        if self.name in (EAGER, COMPILED):
            from ..export.eager import EagerEngine

            return EagerEngine(self.bundle, compiled=self.name == COMPILED)
        if self.name == NNCF:
            request = runtimes.openvino().Core().compile_model(self.file, "CPU").create_infer_request()
            return _StockEngine(lambda planar: request.infer([planar])[0], preprocessing)
        # Its default counts the host's cores, even in a container that may use fewer, which would not be fair.
        options = runtimes.onnxruntime().SessionOptions()
        options.intra_op_num_threads = cpu_count()
        session = runtimes.session(str(self.file), options)
        return _StockEngine(lambda planar: session.run(None, {"input": planar})[0], preprocessing)


def make_rival(name: str, precision: str, bundle: Bundle, frames: Sequence[Callable[[], Image]], folder: Path) -> Rival:
    """`frames` load what it is calibrated on."""
    if name in (EAGER, COMPILED):
        require("export")
        return Rival(name, bundle, bundle.weights_path())
    if not (plain := folder / "plain.onnx").exists():
        plain.write_bytes(plain_graph(bundle).SerializeToString())
    if precision == "fp32":
        return Rival(name, bundle, plain)
    preprocessing = bundle.manifest.preprocessing
    if name == NNCF:
        require("rivals")
        openvino, file = runtimes.openvino(), folder / "nncf.xml"
        os.environ["NNCF_CI"] = "1"  # Its own switch for sending no usage data.
        with redirect_stdout(sys.stderr):
            nncf = importlib.import_module("nncf")
            nncf.set_log_level(logging.ERROR)
            data = nncf.Dataset(frames, lambda load: _planar(load()[None], preprocessing))
            openvino.save_model(nncf.quantize(openvino.Core().read_model(plain), data), file, compress_to_fp16=False)
        return Rival(name, bundle, file)
    runtimes.onnxruntime()
    batches = ({"input": _planar(load()[None], preprocessing)} for load in frames)
    importlib.import_module("onnxruntime.quantization").quantize_static(
        plain, file := folder / "static.onnx", SimpleNamespace(get_next=lambda: next(batches, None)), per_channel=True
    )
    return Rival(name, bundle, file)


def trtexec_latency(program: str, bundle: Bundle, precision: Precision, folder: Path) -> Latency:
    """NVIDIA's own build and run of our graph, with its copies, as it times itself."""
    size, times = bundle.manifest.preprocessing.size, folder / f"trtexec-{precision}.json"
    options = ["--stronglyTyped", "--noTF32", "--useCudaGraph"]
    if not isinstance(bundle.manifest.network, Imported):  # It refuses shapes for a graph that has its own.
        options.append(f"--shapes=frame:1x{size}x{size}x3")
    # TensorRT 11 leaves the copies out unless it is asked, and 10 does not know the option.
    if _COPIES.encode() in subprocess.run([program, "--help"], capture_output=True, check=False).stdout:
        options.append(_COPIES)
    command = [program, f"--onnx={bundle.graph_path(precision)}", f"--exportTimes={times}", *options]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        errors = [line for line in (done.stderr + done.stdout).splitlines() if "[E]" in line]
        raise HanetError(f"trtexec failed: {errors[0] if errors else f'exit status {done.returncode}'}")
    return Latency.of([run["latencyMs"] / 1000 for run in json.loads(times.read_text())])
