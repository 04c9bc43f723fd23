"""The only place that imports the CPU runtimes. Both send usage data unless told otherwise before they load."""

import importlib
import os
from typing import Any

from .machine import cpu_count


def openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    return importlib.import_module("openvino")


def onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def session_options() -> Any:
    options = onnxruntime().SessionOptions()
    options.log_severity_level = 3
    # Its default counts the host's cores, even in a container that may use fewer.
    options.intra_op_num_threads = cpu_count()
    # Threads that spin after a run would take the cores from decoding, and drain a battery between frames.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_free_dimension_override_by_name("N", 1)
    return options


def session(model: bytes | str, options: Any = None) -> Any:
    """An onnxruntime session on the CPU, for one frame at a time."""
    return onnxruntime().InferenceSession(model, options or session_options(), providers=["CPUExecutionProvider"])
