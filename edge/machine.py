"""What this machine is: the processor that engines and verdicts are tied to."""

import ctypes
import functools
import os
import platform
from pathlib import Path

# The instruction sets that change which INT8 kernels run, and so the scores.
_INT8_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


@functools.cache
def cpu_name() -> str:
    """For example `AMD EPYC (x86_64: avx2)`. Virtual machines share model names, so the features are part of it."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    arm_part = f"Arm {fields['CPU implementer']}/{fields['CPU part']}" if "CPU part" in fields else None
    model = arm_part or fields.get("model name") or platform.processor() or "CPU"
    flags = fields.get("flags", fields.get("Features", "")).split()
    features = " ".join(feature for feature in _INT8_FEATURES if feature in flags)
    return f"{model} ({platform.machine()}: {features or 'baseline'})"


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory(megabytes: int) -> None:
    """For the rest of this process. glibc hands each frame's memory back, and the next pays for every page again."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, megabytes << 20)
        mallopt(mmap_threshold, megabytes << 19)


@functools.cache
def gpu_name() -> str | None:
    """For example `Orin (SM 87)`; None with no GPU or driver. Asked first, as TensorRT crashes without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    )
    return None if failed else f"{name.value.decode()} (SM {major.value}{minor.value})"
