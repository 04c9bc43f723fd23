"""TensorRT on Jetson and workstation GPUs, and TensorRT-RTX, which builds with no GPU."""

import importlib
import json
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import ClassVar

from ..bundle.folder import Bundle
from ..bundle.graphs import GraphIndex
from ..bundle.int8_rules import convolution_precisions
from ..bundle.manifest import Precision
from ..core import machine
from ..core.errors import CheckFailedError, first_line, install_command, is_installed
from ..core.files import sha256_text
from ..core.lazy import onnx
from . import tensorrt_builder
from .base import Backend, Engine, check_compiled
from .cuda import cuda_package, open_cuda
from .tensorrt_runner import TensorRtEngine

_NO_GPU = "no NVIDIA GPU with a working driver was found"
_RTX_GENERATIONS = (80, 86, 89, 120, 121)


def _cause(failed: "subprocess.CompletedProcess[str]") -> str:
    if failed.returncode == -signal.SIGKILL:
        return "The builder was killed, most likely for lack of memory: stop other programs, or add swap"
    lines = failed.stderr.strip().splitlines() or [f"The builder ended with status {failed.returncode}"]
    last = f"The builder died ({signal.strsignal(-failed.returncode)})" if failed.returncode < 0 else lines[-1]
    return next((line for line in lines if line.startswith("TensorRT: ")), last)


def _driver_problem(package: str) -> str | None:
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
    return machine.driver_problem(int(package.partition("-cu")[2] or version.split(".")[0]), f"{package} {version}")


class TensorRtBackend(Backend):
    name = "tensorrt"
    gives_embedding = True
    suffix = ".plan"
    module: ClassVar[str] = "tensorrt"
    install: ClassVar[str] = (
        f"run {install_command('tensorrt-cu13')} (or tensorrt-cu12; on a Jetson, jetpack6 or jetpack7, "
        "in a venv made with --system-site-packages)"
    )

    def _missing(self, *modules: str) -> str | None:
        return next((f"{name} is not installed: {self.install}" for name in modules if not is_installed(name)), None)

    def problem(self) -> str | None:
        if missing := self._missing(self.module, cuda_package() or "cuda.bindings"):
            return missing
        if not machine.gpu_name():
            return machine.gpu_problem() or _NO_GPU
        try:
            self.version()
        except (ImportError, OSError) as error:
            advice = "run sudo apt install nvidia-l4t-dla-compiler" if "libnvdla" in str(error) else self.install
            return f"{self.module} is installed, but does not load ({first_line(error)}): {advice}"
        if self.module == "tensorrt" and tuple(map(int, self.version().split(".")[:2])) < (10, 3):
            return f"TensorRT {self.version()} is too old: 10.3 is the first that is supported (JetPack 6.1)"
        return self._card_problem() or next(filter(None, map(_driver_problem, self._builds())), None)

    def _builds(self) -> list[str]:
        """The packages whose names or versions tell which CUDA they were built for. JetPack's own suits its driver."""
        return [*(f"{self.module}-cu{major}" for major in (13, 12)), "cuda-bindings"]

    def _card_problem(self) -> str | None:
        oldest = 75 if tuple(map(int, self.version().split(".")[:2])) >= (10, 5) else 70
        too_old = f"the {self.processor()} is too old for TensorRT {self.version()}, which begins at SM {oldest}"
        return too_old if machine.gpu_generation() < oldest else None

    def gpu_problem(self) -> str | None:
        return self.problem() if machine.gpu_name() and is_installed(self.module) else None

    def build_problem(self) -> str | None:
        return self.problem() or self._missing("polygraphy")

    def version(self) -> str:
        return str(importlib.import_module(self.module).__version__)

    def precisions(self) -> tuple[Precision, ...]:
        return "int8", "fp16", "fp32"

    def processor(self) -> str:
        return machine.gpu_name() or "no GPU"

    def _cache(self, engine: Path) -> Path:
        return engine.with_name(f"{self.name}-{sha256_text(self.version(), self.processor())[:12]}.cache")

    def compile(self, bundle: Bundle, precision: Precision, engine: Path) -> dict[str, int]:
        graph = bundle.graph_path(precision)
        job = {
            "module": self.module,
            "graph": str(graph),
            "precision": precision,
            "size": bundle.manifest.preprocessing.size,
            "plan": str(engine),
            "timing_cache": str(self._cache(engine)),
        }
        command = [sys.executable, "-c", f"from {tensorrt_builder.__name__} import main; main()", json.dumps(job)]
        self.layer_information = None
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise CheckFailedError(f"{self.name} could not build the {precision.upper()} engine. {_cause(done)}")
        built = json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))
        got, self.layer_information = built["precisions"], built.get("inspector")
        asked: dict[str, str] = dict(convolution_precisions(GraphIndex(onnx.load(graph)), products=True))
        if precision == "fp16" and not tensorrt_builder.is_strongly_typed(self.version(), self.module != "tensorrt"):
            # The FP16 flag lets the builder keep FP32 where that is faster. A few such layers are counted, not refused.
            kept = [name for name in asked if got.get(name) == "fp32"]
            asked |= dict.fromkeys(kept if len(kept) <= len(asked) // 4 else [], "fp32")
        return check_compiled(self.name, asked, got)

    def load(self, bundle: Bundle, precision: Precision, engine: Path) -> Engine:
        cache = None if self.module == "tensorrt" else self._cache(engine)
        trt = importlib.import_module(self.module)
        return TensorRtEngine(trt, open_cuda(), engine, bundle.manifest.preprocessing.size, cache)


class TensorRtRtxBackend(TensorRtBackend):
    name = "tensorrt-rtx"
    module = "tensorrt_rtx"
    install = f"run {install_command('rtx')}"

    def _card_problem(self) -> str | None:
        runs = machine.gpu_generation() in _RTX_GENERATIONS
        return None if runs else f"its engines do not run on {self.processor()}: use the tensorrt backend"

    def build_problem(self) -> str | None:
        return self._missing(self.module, "polygraphy")

    def target(self) -> str:
        return f"RTX GPUs ({sys.platform}; SM 86, 89, 120)"
