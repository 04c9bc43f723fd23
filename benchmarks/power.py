"""Power, where the device reports it: a Jetson's INA3221 rails, or an NVIDIA card through NVML."""

import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..edge.core import machine

INA3221 = Path("/sys/bus/i2c/drivers/ina3221")
# Orin Nano and NX have one rail for the whole module. AGX Orin and Thor have three; any other lies within them.
_WHOLE_MODULE = (
    ("VDD_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),
)
_SAMPLE_S, _SETTLE_S, POWER_S = 0.05, 1.0, 3.0
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Meter:
    name: str
    watts: Callable[[], float]
    gpu_only: bool = False
    joules: Callable[[], float] | None = None
    """A counter of the energy used so far, which misses no peak."""


def card_reading(query: Callable[[Any, Any], _Answer]) -> Callable[[], _Answer] | None:
    """`query` is given NVML and the card that CUDA uses. None if there is no card, or it cannot answer that."""
    if card := machine.gpu_uuid():
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            read = partial(query, pynvml, pynvml.nvmlDeviceGetHandleByUUID(card))
            read()
            return read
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
    watts = card_reading(lambda nvml, card: nvml.nvmlDeviceGetPowerUsage(card) / 1000)
    joules = card_reading(lambda nvml, card: nvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1000)  # Since Volta.
    return Meter("NVML, the card alone", watts, gpu_only=True, joules=joules) if watts else None


def gpu_megabytes(pid: int) -> float | None:
    processes = card_reading(lambda nvml, card: nvml.nvmlDeviceGetComputeRunningProcesses(card))
    used = [each.usedGpuMemory for each in processes() if each.pid == pid] if processes else []
    return used[0] / 1e6 if used and used[0] else None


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
