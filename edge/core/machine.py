"""What this machine is: the processor that engines and verdicts are tied to."""

import ctypes
import functools
import math
import os
import platform
import re
import resource
import uuid
from contextlib import suppress
from pathlib import Path, PurePosixPath

# The instruction sets that change which INT8 kernels run, and so the scores.
_INT8_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")
_MULTIPROCESSORS, _INTEGRATED = 16, 18
"""Among CUDA's device attributes."""
_NO_DEVICE = 100
_CGROUPS = "/sys/fs/cgroup"


@functools.cache
def cpu_name() -> str:
    """For example `AMD EPYC (x86_64: avx2)`. Virtual machines share model names, so the features are part of it."""
    lines = system_text("/proc/cpuinfo").splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    arm_part = f"Arm {fields['CPU implementer']}/{fields['CPU part']}" if "CPU part" in fields else None
    model = arm_part or fields.get("model name") or platform.processor() or "CPU"
    flags = fields.get("flags", fields.get("Features", "")).split()
    features = " ".join(feature for feature in _INT8_FEATURES if feature in flags)
    return f"{model} ({platform.machine()}: {features or 'baseline'})"


def saturates_int8() -> bool:
    """Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits, which 8-bit weights would overflow."""
    return platform.machine() == "x86_64" and "vnni" not in cpu_name()


def has_bf16() -> bool:
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(system_text("/proc/cpuinfo").split())


def cpu_count() -> int:
    """The cores that this process may use, within the quota of its container or service."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    own = PurePosixPath(next(iter(re.findall(r"^0::(.*)", system_text("/proc/self/cgroup"), re.MULTILINE)), "/"))
    quotas = [system_text(f"{_CGROUPS}{str(group).rstrip('/')}/cpu.max").split() for group in (own, *own.parents)]
    quotas.append([system_text(f"{_CGROUPS}/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")])
    return min([cores, *(math.ceil(int(each[0]) / int(each[1])) for each in quotas if each and each[0].isdecimal())])


def keep_freed_memory(megabytes: int) -> None:
    """For the rest of this process. glibc hands each frame's memory back, and the next pays for every page again."""
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, megabytes << 20)
        mallopt(mmap_threshold, megabytes << 19)


def forbid_core_dumps() -> None:
    """For this process and its children, whose memory holds frames and the token."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # The limit does not bind a crash handler such as Apport. This leaves it no memory.
        Path("/proc/self/coredump_filter").write_text("0")


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def system_text(path: str) -> str:
    try:
        return Path(path).read_text().strip("\0\n ")
    except OSError:
        return ""


@functools.cache
def gpu_name() -> str | None:
    """For example `NVIDIA L4 (SM 89)`; None with no usable GPU. Asked first, as TensorRT crashes without a driver."""
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    if (
        (driver := _driver()) is None
        or driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    ):
        return None
    parts, integrated, count, memory = [name.value.decode()], ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    driver.cuDeviceGetAttribute(ctypes.byref(integrated), _INTEGRATED, device)
    if integrated.value:  # From the Nano to the AGX, every Orin has one name.
        driver.cuDeviceGetAttribute(ctypes.byref(count), _MULTIPROCESSORS, device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        parts += re.findall(r"\+(p\d{4}-\d{4})", system_text("/proc/device-tree/compatible"))[:1]
        parts += [f"{count.value} multiprocessors", f"{math.ceil(memory.value / 2**30)} GB"]
    return f"{', '.join(parts)} (SM {major.value}{minor.value})"


def gpu_generation() -> int:
    """Its compute capability, such as 87; 0 with no usable GPU."""
    return int(found[1]) if (found := re.search(r"\(SM (\d+)\)$", gpu_name() or "")) else 0


def driver_cuda() -> tuple[int, int] | None:
    """The newest version of CUDA that the driver runs."""
    version = ctypes.c_int()
    if (driver := _driver()) is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def driver_problem(needed: int, what: str) -> str | None:
    """`needed` is the major version of CUDA that `what` was built for."""
    if (own := driver_cuda()) is None or own[0] >= needed:
        return None
    return (
        f"the NVIDIA driver is too old: it runs CUDA {own[0]}.{own[1]}, and {what} needs {needed}. "
        f"Update the driver, or install the packages for CUDA {own[0]}"
    )


def gpu_uuid() -> str | None:
    """Of the card that CUDA uses, as NVML names it. The two number the cards differently."""
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    if not gpu_name() or (driver := _driver()) is None:
        return None
    failed = driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetUuid(raw, device)
    return None if failed else f"GPU-{uuid.UUID(bytes=raw.raw)}"


def gpu_problem() -> str | None:
    """Why a GPU that is there cannot be used."""
    if gpu_name() or (driver := _driver()) is None or not (status := driver.cuInit(0)):
        return None
    jetson = bool(system_text("/etc/nv_tegra_release"))
    if status == _NO_DEVICE and (not jetson or "CUDA_VISIBLE_DEVICES" in os.environ):
        return None
    name = ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    advice = ". On a Jetson, the user must be in the groups video and render" if jetson else ""
    return f"the GPU cannot be used: cuInit gives error {status} ({(name.value or b'unnamed').decode()}){advice}"


def has_cores_off() -> bool:
    """As in a Jetson's lower power modes."""
    return system_text("/sys/devices/system/cpu/online") != system_text("/sys/devices/system/cpu/present")
