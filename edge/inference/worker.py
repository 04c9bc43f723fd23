"""An engine in a process of its own.

A call that hangs in native code cannot be interrupted, and a CUDA context does not recover from most errors. A process
can be killed. Frames cross in shared memory, and everything else over a socket pair.
"""

import math
import mmap
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, Protocol

import numpy as np

from ..backends.base import Engine, Prediction, largest_batch
from ..core.errors import first_line
from ..imaging.frames import Image
from .running import Answer, EngineError

_IN_FLIGHT = 2
"""While the engine works on one batch, the next waits for it in shared memory."""
_QUICK_S = 0.05
"""A batch that takes longer makes its handover count for nothing, so a larger one would gain nothing."""
_LEAST_BATCH = 8
_CLOSE_S = 3.0
_REST_OF_ANSWER_S = 5
_MEMORY = "/dev/shm"
_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*map(int, sys.argv[1:3]))"


class Job(Protocol):
    """Says how to open an engine. It is pickled to the worker."""

    @property
    def size(self) -> int: ...

    def open(self) -> Engine: ...


@contextmanager
def _shared_file(size: int) -> Iterator[IO[bytes]]:
    """It has no name, so no frame outlives the processes. It is in memory if there is room, as a container may lack."""
    roomy = os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > size
    with tempfile.TemporaryFile(dir=_MEMORY if roomy else None) as file:
        os.posix_fallocate(file.fileno(), 0, size)  # Space that ran out later would kill the process.
        yield file


def _shape(size: int, batches: bool) -> tuple[int, ...]:
    return (_IN_FLIGHT, largest_batch(size), size, size, 3) if batches else (1, _LEAST_BATCH, size, size, 3)


def _shared_frames(memory: int, shape: tuple[int, ...]) -> Image:
    return np.frombuffer(mmap.mmap(memory, 0), np.uint8).reshape(shape)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver may outlast even this.
        process.wait(1)


class Worker:
    """Its process starts at once, and loads from the first call of `ready`, which says when it has warmed up."""

    max_batch = 1
    engine_s = preparing_s = 0.0
    """What the last call took inside the process; at first, a frame of the warm-up."""

    def __init__(self, job: Job, *, batches: bool = False) -> None:
        shape = _shape(job.size, batches)
        self._link, theirs = Pipe()
        with socket.fromfd(self._link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as own:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _REST_OF_ANSWER_S, 0))
        self._loaded, self._slot = False, 0
        self._sent: deque[tuple[Future[Prediction], float]] = deque()
        with theirs, _shared_file(math.prod(shape)) as memory:
            self._frames = _shared_frames(memory.fileno(), shape)
            shared = theirs.fileno(), memory.fileno()
            # In a session of its own, so that Ctrl-C leaves it to score the frames that are still waiting.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, *map(str, shared), *map(str, sys.path)],
                pass_fds=shared,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self.kill = weakref.finalize(self, _kill, self._process)
        self.pid = self._process.pid
        self._job: tuple[Job, bool] | None = job, batches

    def ready(self, timeout: float) -> bool:
        if self._job:
            self._send(self._job)
            self._job = None
        if not self._loaded and self._link.poll(timeout):
            self.max_batch, self.engine_s = self._receive()
            self._loaded = True
        return self._loaded

    def submit(self, frames: list[Image], timeout: float) -> Answer:
        """`timeout` counts from when this batch's answer is the next, and is waited for."""
        if len(self._sent) == len(self._frames):
            self._collect()
        self._slot = (self._slot + 1) % len(self._frames)
        np.stack(frames, out=self._frames[self._slot, : len(frames)])
        self._send((self._slot, len(frames)))
        self._sent.append((future := Future[Prediction](), timeout))

        def answer() -> Prediction:
            while not future.done():
                self._collect()
            return future.result()

        return answer

    def _collect(self) -> None:
        """Answers come in their order. After a failure, none that follows can be trusted."""
        future, timeout = self._sent[0]
        try:
            if not self._link.poll(timeout):
                raise EngineError(f"it did not answer in {timeout:.0f} s")
            prediction, self.engine_s, self.preparing_s = self._receive()
        except EngineError as error:
            while self._sent:
                self._sent.popleft()[0].set_exception(error)
            raise
        self._sent.popleft()
        future.set_result(prediction)

    def close(self) -> None:
        """Let the engine save its caches and free the GPU."""
        self._link.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_S if self._loaded else 0)
        self.kill()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # If it has died, the answer says how.
            self._link.send(message)

    def _receive(self) -> Any:
        try:
            answer = self._link.recv()
        except BlockingIOError:
            raise EngineError("it stopped in the middle of an answer") from None
        except (EOFError, OSError):
            self.kill()
            status = self._process.returncode or 0
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise EngineError(f"its process died ({how})") from None
        if isinstance(answer, str):
            raise EngineError(answer)
        return answer


def _timed(engine: Engine, frames: Image) -> tuple[Prediction, float, float]:
    start = time.perf_counter()
    prediction = engine.infer(frames)
    return prediction, time.perf_counter() - start - engine.preparing_s, engine.preparing_s


def _warm_up(engine: Engine, frames: Image, batches: bool) -> tuple[int, float]:
    """The first runs compile kernels and fill caches. They must not be the patient's first frames.

    Returns the largest batch that pays, and a frame's time. A GPU keeps a graph for each size, so sizes are doubled.
    """
    engine.infer(frames[:1])
    rows, seconds = 1, (frame_s := _timed(engine, frames[:1])[1])
    while batches and seconds < _QUICK_S and rows < len(frames):
        engine.infer(frames[: (rows := 2 * rows)])
        seconds = _timed(engine, frames[:rows])[1]
    return max(rows, _LEAST_BATCH), frame_s


def serve(descriptor: int, memory: int) -> None:
    """The worker's own side. It ends when the other side hangs up."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process of a service.
    link, sender = Connection(descriptor), ThreadPoolExecutor(1)
    try:
        job, batches = link.recv()
        frames = _shared_frames(memory, _shape(job.size, batches))
        with job.open() as engine:
            link.send(_warm_up(engine, frames[0], batches))
            # A batch's answer can be more than the socket holds, and the next batch must not wait for it to be read.
            send: Any = (lambda answer: sender.submit(link.send, answer)) if batches else link.send
            while True:
                slot, rows = link.recv()
                send(_timed(engine, frames[slot, :rows]))
    except Exception as error:
        sender.shutdown()
        with suppress(OSError):
            link.send(first_line(error))
    os._exit(0)  # Unloading the runtimes takes longer than a frame, and frees nothing that exiting does not.
