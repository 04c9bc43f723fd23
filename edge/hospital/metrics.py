"""What a monitoring system may know of the runs: counts, times and kinds of fault, and nothing of a patient."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

from ..sources.base import silence_limit
from ..study.database import Entry
from ..study.events import FaultEvent, FaultKind, FindingEvent, FrameEvent, StartEvent, Status, SummaryEvent
from ..study.room import Room
from .notifier import Notifier

_LATENCIES_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_NO_FRAMES_COME = {"source_lost", "silent"}


class Metrics:
    """`labels` tell several runs apart."""

    def __init__(self, *labels: str) -> None:
        from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

        self.registry, self.runs = CollectorRegistry(), dict[str, Vitals]()
        self._studies: Path | None = None
        self._notifier: Notifier | None = None
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "hanet", "registry": self.registry}
        self.frames = Counter("frames", "Frames, by their status.", [*labels, "status"], **own)
        self.flags = Counter("flagged_frames", "Frames that were flagged.", labels, **own)
        self.unfamiliar = Counter("unfamiliar_frames", "Frames unlike those that the model knows.", labels, **own)
        self.late = Counter("late_frames", "Frames whose result took longer than one period.", labels, **own)
        self.findings = Counter("findings", "Findings that have opened.", labels, **own)
        self.faults = Counter("faults", "Faults that have begun.", [*labels, "kind"], **own)
        self.fault_active = Gauge("fault_active", "1 while a fault lasts.", [*labels, "kind"], **own)
        self.examining = Gauge("examining", "1 while an examination is under way.", labels, **own)
        self.latency = Histogram(
            "latency_seconds", "From a scored frame to its event.", labels, buckets=_LATENCIES_S, **own
        )

    def watch(self, studies: Path, notifier: Notifier | None = None) -> None:
        """Tell of this folder's disk too, and of this notifier. Call it once."""
        from prometheus_client import Gauge

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, namespace="hanet", registry=self.registry).set_function(read)

        def disk(name: str) -> float:
            return getattr(self._room(), name, math.nan)

        self._studies, self._notifier = studies, notifier
        gauge("disk_free_bytes", "On the studies' disk.", lambda: disk("free"))
        gauge("disk_reserve_bytes", "With less than this free, pictures are not stored.", lambda: disk("reserve"))
        gauge("disk_filling", "1 while the studies' disk is near its reserve.", lambda: disk("filling"))
        if notifier:
            gauge("notifications_waiting", "Notifications that are still to be delivered.", lambda: notifier.waiting)
            gauge("notifications_undelivered", "Notifications that were given up.", lambda: notifier.undelivered)

    def _room(self) -> Room | None:
        try:
            return Room.at(self._studies) if self._studies else None
        except OSError:
            return None

    def warnings(self) -> list[str]:
        """What needs someone's attention and is no one bed's fault, in whole sentences."""
        found, room = [], self._room()
        if self._studies and not room:
            found.append("The studies' folder cannot be reached.")
        elif room and room.filling:
            left, reserve = (f"{size // 10**6:,} MB" for size in (room.free, room.reserve))
            found.append(
                f"The disk is filling: {left} is free, and pictures are not stored below {reserve}. "
                "Move finished studies to another disk."
            )
        return found + (self._notifier.warnings() if self._notifier else [])

    def vitals(self, *labels: str) -> "Vitals":
        self.runs["".join(labels)] = Vitals(self, labels)
        return self.runs["".join(labels)]

    def health(self) -> dict[str, Any]:
        problems = {name: vitals.problems() for name, vitals in self.runs.items()}
        details = {"problems": problems[""]} if "" in problems else {"beds": problems}
        return {"status": "fault" if any(problems.values()) else "ok", **details}

    def stuck(self) -> bool:
        """Whether every run that is being sent frames has stopped scoring them. One bed alone restarts no other."""
        fed = [each for each in self.runs.values() if each.examining and not each.faults & _NO_FRAMES_COME]
        return bool(fed) and all(each.stalled or "engine" in each.faults for each in fed)


class Vitals:
    """Listens to one run, or to one bed's runs in turn."""

    def __init__(self, metrics: Metrics, labels: Sequence[str]) -> None:
        self._metrics, self._labels = metrics, labels
        self.examining = self.failed = False
        self.faults: frozenset[str] = frozenset()
        self._heard, self._period = time.monotonic(), math.inf
        for status in get_args(Status):  # A series that appears with its first count has no rate.
            self._own(metrics.frames, status)
        for kind in get_args(FaultKind):
            self._own(metrics.faults, kind)
            self._own(metrics.fault_active, kind).set_function(lambda kind=kind: kind in self.faults)
        for metric in (metrics.flags, metrics.unfamiliar, metrics.late, metrics.findings, metrics.latency):
            self._own(metric)
        self._own(metrics.examining).set_function(lambda: self.examining)

    def _own(self, metric: Any, *more: str) -> Any:
        return metric.labels(*self._labels, *more) if self._labels or more else metric

    @property
    def stalled(self) -> bool:
        return self.examining and time.monotonic() - self._heard > silence_limit(self._period)

    def problems(self) -> list[str]:
        return sorted(self.faults) + ["not_scoring"] * self.stalled + ["failed"] * self.failed

    def hear(self, entries: Sequence[Entry], picture: object = None) -> None:
        metrics = self._metrics
        for entry in entries:
            match event := entry.event:
                case FrameEvent():
                    self._heard = time.monotonic()
                    self._own(metrics.frames, event.status).inc()
                    self._own(metrics.flags).inc(bool(event.flagged))
                    self._own(metrics.unfamiliar).inc(bool(event.unfamiliar))
                    self._own(metrics.late).inc(event.latency_ms > 1000 * self._period)
                    if event.status == "scored":
                        self._own(metrics.latency).observe(event.latency_ms / 1000)
                case FindingEvent(state="open"):
                    self._own(metrics.findings).inc()
                case FaultEvent(state="began"):
                    self._own(metrics.faults, event.kind).inc()
                    self.faults |= {event.kind}
                case FaultEvent():
                    self.faults -= {event.kind}
                case StartEvent():
                    self._heard, self._period = time.monotonic(), 1 / event.fps
                    self.examining, self.failed = True, False
                case SummaryEvent():
                    self.examining, self.faults = False, frozenset()


def _tell_systemd(message: str) -> None:
    address = os.environ["NOTIFY_SOCKET"]
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as link:
        link.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)


@contextmanager
def watchdog(metrics: Metrics) -> Iterator[None]:
    """Under systemd, say that the service is ready, and then that frames are moving. A restart cures no lost source."""
    if not os.environ.get("NOTIFY_SOCKET"):
        yield
        return
    done, period_s = threading.Event(), int(os.environ.get("WATCHDOG_USEC") or 0) / 4e6

    def reassure() -> None:
        while not done.wait(period_s):
            if not metrics.stuck():
                _tell_systemd("WATCHDOG=1")

    _tell_systemd("READY=1")
    if period_s:
        threading.Thread(target=reassure, name="hanet-watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        _tell_systemd("STOPPING=1")
