"""What a result was measured on."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import psutil

from ..edge.core import machine
from .power import card_reading, find_meter
from .results import Device

_PACKAGES = (
    *("hanet-edge", "numpy", "av", "onnx", "onnxruntime", "openvino", "nncf", "torch", "timm", "polygraphy"),
    *("tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-rtx", "cuda-bindings", "pycuda"),
)


def describe_device(name: str | None = None) -> Device:
    versions = {"python": platform.python_version(), "kernel": platform.release()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    if cuda := machine.driver_cuda():
        versions["driver's CUDA"] = f"{cuda[0]}.{cuda[1]}"
    if release := machine.system_text("/etc/nv_tegra_release"):
        versions["l4t"] = release.splitlines()[0].strip("# ")
    modes = []
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.check_output(["nvpmodel", "-q"], text=True, timeout=10)
        modes += [line.strip() for line in said.splitlines() if "Power Mode" in line]
    if driver := card_reading(lambda nvml, _: nvml.nvmlSystemGetDriverVersion()):
        versions["driver"] = driver()
    if limit := card_reading(lambda nvml, card: nvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000):
        modes.append(f"GPU limit {limit():.0f} W")
    if governor := machine.system_text("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"):
        modes.append(f"CPU governor {governor}")
    meter = find_meter()
    return Device(
        name=name or machine.system_text("/proc/device-tree/model") or machine.gpu_name() or machine.cpu_name(),
        cpu=machine.cpu_name(),
        cores=machine.cpu_count(),
        memory_gb=round(psutil.virtual_memory().total / 1e9, 1),
        gpu=machine.gpu_name(),
        power_mode="; ".join(modes) or None,
        power_meter=meter.name if meter else None,
        versions=versions,
    )
