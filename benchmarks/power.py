"""Power, where the device reports it: a Jetson's INA3221 rails, or an NVIDIA card through NVML."""

import statistics
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

INA3221 = Path("/sys/bus/i2c/drivers/ina3221")
# Orin Nano and NX have one rail for the whole module. AGX Orin and Thor have three; any other lies within them.
_WHOLE_MODULE = (
    ("VDD_IN",),
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),
    ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"),
)
_SAMPLE_S = 0.05


@dataclass(frozen=True)
class Meter:
    name: str
    watts: Callable[[], float]
    gpu_only: bool = False


def nvml() -> tuple[Any, Any] | None:
    """The library and the first card."""
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByIndex(0)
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
            return Meter("NVML, the card alone", lambda: library.nvmlDeviceGetPowerUsage(card) / 1000, gpu_only=True)
    return None


def gpu_megabytes(pid: int) -> float | None:
    if found := nvml():
        library, card = found
        with suppress(library.NVMLError):
            used = [p.usedGpuMemory for p in library.nvmlDeviceGetComputeRunningProcesses(card) if p.pid == pid]
            return used[0] / 1e6 if used and used[0] else None
    return None


class Readings:
    """A meter's readings during one contender's turns."""

    def __init__(self, meter: Meter | None) -> None:
        self._meter = meter
        self._watts: list[float] = []

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self._watts) if self._watts else None

    @contextmanager
    def taken(self) -> Iterator[None]:
        done = threading.Event()

        def read(meter: Meter) -> None:
            while not done.wait(_SAMPLE_S):
                with suppress(Exception):  # A reading that fails is left out.
                    self._watts.append(meter.watts())

        if self._meter:
            threading.Thread(target=read, args=(self._meter,), daemon=True).start()
        try:
            yield
        finally:
            done.set()
