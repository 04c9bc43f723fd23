"""Time, in a form that tests can replace."""

import functools
import threading
import time
from datetime import datetime, timezone
from pathlib import Path


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def wait_until(self, moment: float, stop: threading.Event) -> None:
        stop.wait(max(0.0, moment - self.now()))


@functools.cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def since_boot() -> tuple[str, float]:
    """Which boot this is, and its seconds so far. They count a suspension, and nobody can set them."""
    return _boot_id(), time.clock_gettime(time.CLOCK_BOOTTIME)


def utc_now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def clock_was_set(utc: str) -> bool:
    """A machine with no battery for its clock starts in 1970, or in 2000."""
    return utc >= "2020"


def seconds_between(earlier: str, later: str) -> float:
    return max(0.0, (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds())
