"""The process that builds one TensorRT plan, and reports the precision that each convolution got.

It is a process of its own because, after one failed build, the next one in the same process silently loses INT8.
"""

import importlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..bundle.int8_weights import with_weights
from ..core.lazy import onnx
from .base import largest_batch
from .batch_axis import with_batch_axis
from .embedding import with_embedding

_TYPES = {"int8": "int8", "half": "fp16", "fp16": "fp16", "float": "fp32", "fp32": "fp32"}
_UNEXPECTED = AttributeError, KeyError, TypeError, ValueError
_WORKSPACE_BYTES = 1 << 30
"""By default the builder may take all the GPU's memory, which on a Jetson is the system's too."""


class Kernel(NamedTuple):
    kind: str
    input_type: str
    """An INT8 kernel may well write float."""
    metadata: str


def is_strongly_typed(version: str, rtx: bool) -> bool:
    """NVIDIA calls strong typing complete from 10.12. Before that the same graph is built with precision flags."""
    return rtx or tuple(map(int, version.split(".")[:2])) >= (10, 12)


def kernels_in_log(message: str) -> Iterator[Kernel]:
    """From the builder's `Layers:` message, which needs no GPU."""
    for found in re.finditer(r"LayerType: (\w+), Inputs: \[ \{.*?Datatype: (\w+).*Metadata: (.*)", message):
        yield Kernel(*found.groups())


def _precision(text: object) -> str | None:
    found = re.search("|".join(_TYPES), str(text).lower())
    return _TYPES[found[0]] if found else None


def _inspected(layer: Any) -> Kernel:
    """The residual may be the first input, so the inputs must agree, or else one of them with the weights."""
    inputs = {_precision(each.get("Datatype") or each.get("Format/Datatype")) for each in layer["Inputs"]}
    weights = _precision(layer.get("Weights", {}).get("Type"))
    shown = {weights} if weights and (weights in inputs or inputs == {None}) else inputs
    return Kernel(layer["LayerType"], str(shown.pop()) if len(shown) == 1 else "", str(layer["Metadata"]))


def kernels_in_inspector(information: str) -> Iterator[Kernel]:
    """NVIDIA does not specify this JSON, so whatever is not as expected is left out."""
    with suppress(*_UNEXPECTED):
        for layer in json.loads(information)["Layers"]:
            with suppress(*_UNEXPECTED):
                yield _inspected(layer)


def layer_precisions(kernels: Iterable[Kernel]) -> dict[str, str]:
    """For each ONNX node that went into a convolution's kernel, that kernel's precision: its widest in any profile."""
    precisions: dict[str, str] = {}
    for kernel in kernels:
        found = _precision(kernel.input_type)
        # A 1 x 1 convolution may become a matrix product inside a kernel of another kind.
        if found and (re.search("conv|correlation|gemm", kernel.kind.lower()) or "gemm_from_conv" in kernel.metadata):
            for name in re.findall(r"\[ONNX Layer: ([^\]]+)\]", kernel.metadata):
                precisions[name] = max(found, precisions.get(name, found), key=("int8", "fp16", "fp32").index)
    return precisions


def build(module: str, graph: str, precision: str, size: int, plan: str, timing_cache: str) -> dict[str, Any]:
    rtx = module == "tensorrt_rtx"
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(rtx))
    trt = importlib.import_module(module)
    loaders: Any = importlib.import_module("polygraphy.backend.trt")
    logged: list[Kernel] = []

    class Logger(trt.ILogger):  # type: ignore[name-defined, misc]
        def log(self, severity: Any, message: str) -> None:
            if "Layers:" in message:
                logged.extend(kernels_in_log(message))
            elif severity in (trt.Logger.ERROR, trt.Logger.INTERNAL_ERROR):
                print(f"TensorRT: {message}", file=sys.stderr)

    loaders.util.TRT_LOGGER = Logger()
    typed = is_strongly_typed(trt.__version__, rtx)
    model = with_embedding(with_batch_axis(with_weights(onnx.load(graph), 8)))
    network = loaders.network_from_onnx_bytes(model.SerializeToString(), strongly_typed=typed)
    # Kernels are tuned for one shape a profile, so a live frame and a scan's batch each get their own.
    one, fixed = (1, size, size, 3), network[1].get_input(0).shape[0] == 1
    tuned = [one] if fixed else [one, (largest_batch(size) // 2, *one[1:])]
    cache = None if rtx else timing_cache
    config = loaders.CreateConfig(
        tf32=False,
        memory_pool_limits={trt.MemoryPoolType.WORKSPACE: _WORKSPACE_BYTES},
        profiles=[loaders.Profile().add("frame", one, shape, shape) for shape in tuned],
        profiling_verbosity=trt.ProfilingVerbosity.DETAILED,
        load_timing_cache=cache,
        **({} if typed or precision == "fp32" else {precision: True}),
    )
    serialised = bytes(loaders.engine_bytes_from_network(network, config, save_timing_cache=cache))
    Path(plan).write_bytes(serialised)
    if rtx:
        return {"precisions": layer_precisions(logged)}
    engine = loaders.engine_from_bytes(serialised)
    inspector, accounts = engine.create_engine_inspector(), []
    for profile, shape in enumerate(tuned):
        # Without a context that has its shapes, the inspector gives every format as "N/A due to dynamic shapes".
        inspector.execution_context = context = engine.create_execution_context()
        context.set_optimization_profile_async(profile, 0)
        context.set_input_shape("frame", shape)
        accounts.append(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    kernels = (kernel for account in accounts for kernel in kernels_in_inspector(account))
    return {"precisions": layer_precisions(kernels), "inspector": accounts[0]}


def main() -> None:
    print(json.dumps(build(**json.loads(sys.argv[1]))))
