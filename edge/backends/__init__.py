"""The backends by name. Others join through the `hanet.backends` entry point, as `torch` does."""

from importlib.metadata import entry_points

from ..core.errors import HanetError
from .base import Backend
from .cpu import CpuBackend
from .onnxruntime import OnnxRuntimeBackend
from .openvino import OpenVinoBackend
from .tensorrt import TensorRtBackend, TensorRtRtxBackend

_BUILT_IN = {kind.name: kind for kind in (TensorRtBackend, TensorRtRtxBackend, OpenVinoBackend, OnnxRuntimeBackend)}


def backend_names() -> list[str]:
    return [*_BUILT_IN, *sorted(entry_points(group="hanet.backends").names)]


def get_backend(name: str) -> Backend:
    if name not in _BUILT_IN and name not in backend_names():  # Entry points take a search of every package.
        raise HanetError(f"there is no backend called {name!r}: choose from {', '.join(backend_names())}")
    backend: Backend = (_BUILT_IN.get(name) or entry_points(group="hanet.backends")[name].load())()
    return backend


def cpu_backend() -> CpuBackend:
    """The faster of the CPU backends that are installed."""
    openvino = OpenVinoBackend()
    return OnnxRuntimeBackend() if openvino.problem() else openvino
