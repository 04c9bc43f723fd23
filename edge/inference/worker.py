"""An engine in a process of its own.

A call that hangs in native code cannot be interrupted, and a CUDA context does not recover from most errors. A process
can be killed. Frames cross in shared memory, and everything else over a socket pair.
"""

import mmap
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, Protocol

import numpy as np

from ..backends.base import MAX_BATCH, Engine, Prediction
from ..core.errors import HanetError, first_line
from ..imaging.frames import Image

BATCHES = (1, 2, 4, MAX_BATCH)
"""A GPU keeps a context and a graph for each size, so there are few."""
_QUICK_S = 0.05
"""An engine that is slower is on a CPU, where warming up for batches would cost seconds and gain nothing."""
_CLOSE_S = 3.0
_MEMORY = "/dev/shm"
_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*map(int, sys.argv[1:3]))"


class EngineError(HanetError):
    """The engine raised an error, did not answer, or died."""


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
        file.write(bytes(size))  # Space that ran out later would kill the process.
        file.flush()
        yield file


def _shared_frames(memory: int, size: int) -> Image:
    return np.frombuffer(mmap.mmap(memory, 0), np.uint8).reshape(MAX_BATCH, size, size, 3)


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
        size = job.size
        self._link, theirs = Pipe()
        self._loaded = False
        with theirs, _shared_file(MAX_BATCH * size * size * 3) as memory:
            self._frames = _shared_frames(memory.fileno(), size)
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

    def infer(self, frames: list[Image], timeout: float) -> Prediction:
        for row, frame in enumerate(frames):
            self._frames[row] = frame
        self._send(len(frames))
        if not self._link.poll(timeout):
            raise EngineError(f"it did not answer in {timeout:.0f} s")
        answer: tuple[Prediction, float, float] = self._receive()
        prediction, self.engine_s, self.preparing_s = answer
        return prediction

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


def serve(socket: int, memory: int) -> None:
    """The worker's own side. It ends when the other side hangs up."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process of a service.
    link = Connection(socket)
    try:
        job, batches = link.recv()
        frames = _shared_frames(memory, job.size)
        with job.open() as engine:
            # The first runs compile kernels and fill caches. They must not be the patient's first frames.
            engine.infer(frames[:1])
            seconds = _timed(engine, frames[:1])[1]
            for rows in BATCHES[1:] if batches and seconds < _QUICK_S else ():
                engine.infer(frames[:rows])
            link.send((engine.max_batch, seconds))
            while True:
                link.send(_timed(engine, frames[: link.recv()]))
    except Exception as error:
        with suppress(OSError):
            link.send(first_line(error))
    os._exit(0)  # Unloading the runtimes takes longer than a frame, and frees nothing that exiting does not.
