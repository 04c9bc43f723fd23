"""Power, where the device reports it: a Jetson's INA3221 rails, or an NVIDIA card through NVML."""

import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..edge.core import machine

INA3221 = Path("/sys/bus/i2c/drivers/ina3221")
# Orin Nano and NX have one rail for the whole module. AGX Orin and Thor have three; any other lies within them.
_WHOLE_MODULE = (
    ("VDD_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),
)
_SAMPLE_S, _SETTLE_S, POWER_S = 0.05, 1.0, 3.0


@dataclass(frozen=True)
class Meter:
    name: str
    watts: Callable[[], float]
    gpu_only: bool = False
    joules: Callable[[], float] | None = None
    """A counter of the energy used so far, which misses no peak."""


def nvml() -> tuple[Any, Any] | None:
    """The library and the card that CUDA uses."""
    if not (card := machine.gpu_uuid()):
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(card)
    except pynvml.NVMLError:
        return None


def _jetson_meter() -> Meter | None:
    rails = {label.read_text().strip(): label for label in INA3221.glob("*/hwmon/hwmon*/in[123]_label")}
    names = next((names for names in _WHOLE_MODULE if rails.keys() >= set(names)), None)
    if names is None:
        return None

    def watts() -> float:
        millivolts, milliamps = (
            [int(rails[name].with_name(f"{kind}{rails[name].name[2]}_input").read_text()) for name in names]
            for kind in ("in", "curr")
        )
        return sum(volts * amps for volts, amps in zip(millivolts, milliamps, strict=True)) / 1e6

    watts()
    return Meter(f"INA3221, the whole module ({' + '.join(names)})", watts)


def find_meter() -> Meter | None:
    with suppress(OSError, ValueError):
        if meter := _jetson_meter():
            return meter
    if found := nvml():
        library, card = found
        with suppress(library.NVMLError):
            library.nvmlDeviceGetPowerUsage(card)
            meter = Meter("NVML, the card alone", lambda: library.nvmlDeviceGetPowerUsage(card) / 1000, gpu_only=True)
            with suppress(library.NVMLError):  # Cards before Volta have no counter.
                library.nvmlDeviceGetTotalEnergyConsumption(card)
                return replace(meter, joules=lambda: library.nvmlDeviceGetTotalEnergyConsumption(card) / 1000)
            return meter
    return None


def gpu_megabytes(pid: int) -> float | None:
    if found := nvml():
        library, card = found
        with suppress(library.NVMLError):
            used = [p.usedGpuMemory for p in library.nvmlDeviceGetComputeRunningProcesses(card) if p.pid == pid]
            return used[0] / 1e6 if used and used[0] else None
    return None


def mean_watts(meter: Meter, work: Callable[[float], int], seconds: float = POWER_S) -> tuple[float, float] | None:
    """The power while `work` runs for so many seconds and returns its count of frames; and the joules for each.

    A card's reading is an average over the last second, so the first second belongs to whatever ran before.
    """
    samples: list[float] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_S):
            with suppress(Exception):  # A reading that fails is left out.
                samples.append(meter.watts())

    work(_SETTLE_S)
    if meter.joules is None:
        threading.Thread(target=sample, daemon=True).start()
    try:
        before, start = meter.joules() if meter.joules else 0, time.perf_counter()
        frames, taken = work(seconds), time.perf_counter() - start
    finally:
        done.set()
    watts = (meter.joules() - before) / taken if meter.joules else statistics.fmean(samples or [0])
    return (watts, watts * taken / frames) if watts else None
