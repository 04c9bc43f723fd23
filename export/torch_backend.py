"""The `torch` backend: the reference on the CPU, and a GPU path where there is no TensorRT."""

import re
from importlib.metadata import version
from pathlib import Path

from ..edge import Bundle
from ..edge.backends.base import Backend, Engine
from ..edge.bundle.manifest import Precision
from ..edge.bundle.model import Imported
from ..edge.core import machine
from ..edge.core.errors import missing


class TorchBackend(Backend):
    name = "torch"
    suffix = None

    def problem(self) -> str | None:
        return missing("export")

    def can_load(self, bundle: Bundle) -> bool:
        return not isinstance(bundle.manifest.network, Imported)

    def gpu_problem(self) -> str | None:
        if not machine.gpu_name() or self.problem():
            return None
        import torch

        if not torch.version.cuda:
            return f"torch {self.version()} is built for the CPU alone"
        if problem := machine.driver_problem(int(torch.version.cuda.split(".")[0]), f"torch {self.version()}"):
            return problem
        if not torch.cuda.is_available():
            return f"torch {self.version()} cannot use the {machine.gpu_name()}"
        oldest = min((int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()), default=0)
        too_old = f"the {machine.gpu_name()} is too old for torch {self.version()}, which begins at SM {oldest}"
        return too_old if machine.gpu_generation() < oldest else None

    def _gpu(self) -> str | None:
        return None if self.problem() or self.gpu_problem() else machine.gpu_name()

    def version(self) -> str:
        return version("torch")

    def precisions(self) -> tuple[Precision, ...]:
        return ("fp16", "fp32") if self._gpu() else ("fp32",)

    def processor(self) -> str:
        return self._gpu() or machine.cpu_name()

    def compile(self, bundle: Bundle, precision: Precision, engine: Path) -> dict[str, int]:
        from .checkpoint import read_weights

        return {precision: sum(tensor.ndim == 4 for tensor in read_weights(engine)[0].values())}

    def load(self, bundle: Bundle, precision: Precision, engine: Path) -> Engine:
        from .checkpoint import load_network, read_weights
        from .torch_engine import CudaEngine, TorchEngine

        assert not isinstance(bundle.manifest.network, Imported)
        net = load_network(read_weights(engine)[0], bundle.manifest.network)
        if self._gpu():
            return CudaEngine(net, bundle.manifest.preprocessing, half=precision == "fp16")
        return TorchEngine(net, bundle.manifest.preprocessing)
