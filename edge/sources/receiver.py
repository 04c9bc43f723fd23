"""Taking a live source's packets as they come. A thread does nothing else, so that it knows when each arrived."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_QUEUED = 64
_POLL_S = 0.2
_RETRY_S = 0.005
_AT_ONCE_S = 0.05


class Received(NamedTuple):
    packet: Any
    arrived: float | None = None
    """By `time.monotonic`."""
    overdue: bool = False


def _packets(container: Any, unwanted: threading.Event) -> Iterator[Any]:
    while not unwanted.is_set():
        try:
            yield from container.demux()
            return
        except BlockingIOError:  # A camera is opened so that it never blocks, and has no frame yet.
            unwanted.wait(_RETRY_S)


class Receiver:
    """A context manager that gives the open container. TimeoutError is raised if nothing comes for `timeout_s`.

    `ffmpeg_timeout_s` is FFmpeg's own limit on a read, at which it hands over the packets that it was holding back.
    """

    def __init__(
        self, open_container: Callable[[], Any], stop: threading.Event, timeout_s: float, ffmpeg_timeout_s: float
    ) -> None:
        self._open, self._stop = open_container, stop
        self._timeout_s, self._ffmpeg_timeout_s = timeout_s, ffmpeg_timeout_s
        self._queue: queue.Queue[Any] = queue.Queue(_QUEUED)
        self._unwanted = threading.Event()
        self._thread = threading.Thread(target=self._receive, name="hanet-receiver", daemon=True)

    def __enter__(self) -> Any:
        self._thread.start()
        try:
            return self._next()
        except BaseException:
            self._unwanted.set()
            raise

    def __exit__(self, *exception: object) -> None:
        self._unwanted.set()
        self._thread.join(1)  # A camera cannot be opened again until it is closed.

    def __iter__(self) -> Iterator[Received]:
        return iter(self._next, None)

    def _next(self) -> Any:
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline and not self._stop.is_set():
            with suppress(queue.Empty):
                item = self._queue.get(timeout=_POLL_S)
                break
        else:
            raise TimeoutError("it does not answer")
        if isinstance(item, Exception):
            raise item
        return item

    def _put(self, item: object) -> None:
        while not self._unwanted.is_set():
            with suppress(queue.Full):
                return self._queue.put(item, timeout=_POLL_S)
        return None

    def _receive(self) -> None:
        container = None
        try:
            self._put(container := self._open())
            for received in self._stamped(container):
                self._put(received)
                if self._unwanted.is_set():
                    break
            self._put(None)
        except Exception as error:
            self._put(error)
        self._unwanted.wait()  # Until then, the decoder may be using the container.
        if container is not None:
            container.close()

    def _stamped(self, container: Any) -> Iterator[Received]:
        asked, held_since = time.monotonic(), None
        for packet in _packets(container, self._unwanted):
            waited = time.monotonic() - asked
            if waited > _AT_ONCE_S:
                held_since = asked if waited >= self._ffmpeg_timeout_s else None
            yield Received(packet, held_since or asked + waited, held_since is not None)
            asked = time.monotonic()
