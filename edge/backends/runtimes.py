"""The only place that imports the CPU runtimes. Both send usage data unless told otherwise before they load."""

import functools
import importlib
import os
import platform
import subprocess
import sys
from typing import Any

from ..core import machine
from ..core.errors import HanetError


def openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    return importlib.import_module("openvino")


@functools.cache
def onnxruntime_problem() -> str | None:
    """Some of its aarch64 wheels abort as they load if cores are off, so there another process tries it first."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if platform.machine() != "aarch64" or not machine.has_cores_off():
        return None
    if subprocess.run([sys.executable, "-c", "import onnxruntime"], capture_output=True, check=False).returncode >= 0:
        return None
    return (
        "this build of onnxruntime crashes while the power mode has cores turned off. "
        "Choose a mode that uses them all (`sudo nvpmodel -m N`), or install another version"
    )


def onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if problem := onnxruntime_problem():
        raise HanetError(problem)
    return importlib.import_module("onnxruntime")


def session_options() -> Any:
    options = onnxruntime().SessionOptions()
    options.log_severity_level = 3
    # Its default counts the host's cores, even in a container that may use fewer.
    options.intra_op_num_threads = machine.cpu_count()
    # Threads that spin after a run would take the cores from decoding, and drain a battery between frames.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_free_dimension_override_by_name("N", 1)
    return options


def plain_session(model: bytes | str) -> Any:
    """It computes a graph as written. On aarch64, onnxruntime 1.23 fuses away a tensor that is also an output."""
    options = session_options()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    return session(model, options)


def session(model: bytes | str, options: Any = None) -> Any:
    """An onnxruntime session on the CPU, for one frame at a time."""
    # With its fallback on, it prints any error on stdout and tries the same provider again.
    return onnxruntime().InferenceSession(
        model, options or session_options(), providers=["CPUExecutionProvider"], enable_fallback=0
    )
