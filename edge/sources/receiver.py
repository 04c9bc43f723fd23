"""Taking a live source's packets as they come. A thread does nothing else, so that it knows when each arrived."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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


def _packets(container: Any, unwanted: threading.Event, ffmpeg_timeout_s: float) -> Iterator[Received]:
    asked, held_since = time.monotonic(), None
    while not unwanted.is_set():
        try:
            for packet in container.demux():
                waited = time.monotonic() - asked
                if waited > _AT_ONCE_S:
                    held_since = asked if waited >= ffmpeg_timeout_s else None
                yield Received(packet, held_since or asked + waited, held_since is not None)
                if unwanted.is_set():
                    break
                asked = time.monotonic()
            return
        except BlockingIOError:  # A camera is opened so that it never blocks, and has no frame yet.
            unwanted.wait(_RETRY_S)


@contextmanager
def receiving(
    open_container: Callable[[], Any], stop: threading.Event, timeout_s: float, ffmpeg_timeout_s: float
) -> Iterator[tuple[Any, Iterator[Received]]]:
    """The open container, and its packets. TimeoutError is raised if nothing comes for `timeout_s`.

    `ffmpeg_timeout_s` is FFmpeg's own limit on a read, at which it hands over the packets that it was holding back.
    """
    items, unwanted, container = queue.Queue[Any](_QUEUED), threading.Event(), None

    def put(item: object) -> None:
        while not unwanted.is_set():
            with suppress(queue.Full):
                items.put(item, timeout=_POLL_S)
                break

    def receive() -> None:
        opened = None
        try:
            put(opened := open_container())
            for received in _packets(opened, unwanted, ffmpeg_timeout_s):
                put(received)
            put(None)
        except Exception as error:
            put(error)
        unwanted.wait()  # Until then, the decoder may be using the container.
        if opened is not None:
            opened.close()

    def take() -> Any:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and not stop.is_set():
            with suppress(queue.Empty):
                if isinstance(item := items.get(timeout=_POLL_S), Exception):
                    raise item
                return item
        raise TimeoutError("it does not answer")

    (thread := threading.Thread(target=receive, name="hanet-receiver", daemon=True)).start()
    try:
        yield (container := take()), iter(take, None)
    finally:
        unwanted.set()
        if container is not None:
            thread.join(1)  # A camera cannot be opened again until it is closed.
