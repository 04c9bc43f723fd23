"""The little of CUDA that the TensorRT runner needs, over cuda-bindings or pycuda. It needs no TensorRT."""

import ctypes
import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..core.errors import HanetError, is_installed


class CudaError(HanetError):
    pass


@dataclass(frozen=True)
class Buffer:
    """Device memory with a pinned twin. A Jetson's GPU reads pinned memory uncached, so it is copied even there."""

    host: NDArray[Any]
    device: int


class Cuda(ABC):
    """One stream on the first GPU's primary context, which TensorRT shares. Use it inside `active()`."""

    stream: int

    def __init__(self, driver: Any) -> None:
        self._driver, self._cleanup = driver, ExitStack()

    def another(self) -> "Cuda":
        """A second stream on the same context."""
        return type(self)(self._driver)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make the context current on this thread, which need not be the one that created it."""
        self._push()
        try:
            yield
        finally:
            self._pop()

    def close(self) -> None:
        with self.active():
            self._cleanup.close()
        self._release()

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        (host := self._pinned(shape, dtype)).fill(0)
        return Buffer(host, self.reserve(host.nbytes))

    @abstractmethod
    def reserve(self, size: int) -> int:
        """The address of that many bytes on the device."""

    @abstractmethod
    def _pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]: ...

    @abstractmethod
    def upload(self, buffer: Buffer, rows: int) -> None:
        """Queue a copy of the first `rows` to the device."""

    @abstractmethod
    def download(self, buffer: Buffer, rows: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        """Record what `work` queues as a CUDA graph, and return its launcher; None if that cannot be done."""

    @abstractmethod
    def _push(self) -> None: ...

    @abstractmethod
    def _pop(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...


class BindingsCuda(Cuda):
    """Over the driver API, which needs no CUDA toolkit beside the driver."""

    def __init__(self, driver: Any) -> None:
        super().__init__(driver)
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", 0)
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        with self.active():
            self._stream = self._call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._cleanup.callback(driver.cuStreamDestroy, self._stream)
        self.stream = int(self._stream)

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, function)(*arguments)
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise CudaError(f"{function} failed with {status.name}")
        return results[0] if results else None

    def reserve(self, size: int) -> int:
        self._cleanup.callback(self._driver.cuMemFree, device := self._call("cuMemAlloc", size))
        return int(device)

    def _pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._cleanup.callback(self._driver.cuMemFreeHost, host := self._call("cuMemHostAlloc", size, 0))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(host))).view(dtype).reshape(shape)

    def upload(self, buffer: Buffer, rows: int) -> None:
        self._call("cuMemcpyHtoDAsync", buffer.device, buffer.host.ctypes.data, buffer.host[:rows].nbytes, self._stream)

    def download(self, buffer: Buffer, rows: int) -> None:
        self._call("cuMemcpyDtoHAsync", buffer.host.ctypes.data, buffer.device, buffer.host[:rows].nbytes, self._stream)

    def synchronize(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        try:
            mode = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            self._call("cuStreamBeginCapture", self._stream, mode)
            try:
                work()
            finally:
                # A stream that is left capturing refuses all later work.
                graph = self._call("cuStreamEndCapture", self._stream)
                self._cleanup.callback(self._driver.cuGraphDestroy, graph)
            executable = self._call("cuGraphInstantiate", graph, 0)
        except CudaError:
            return None
        self._cleanup.callback(self._driver.cuGraphExecDestroy, executable)
        return lambda: self._call("cuGraphLaunch", executable, self._stream)

    def _push(self) -> None:
        self._call("cuCtxPushCurrent", self._context)

    def _pop(self) -> None:
        self._call("cuCtxPopCurrent")

    def _release(self) -> None:
        self._call("cuDevicePrimaryCtxRelease", self._device)


class PyCuda(Cuda):
    """For sites that already have pycuda. It has no CUDA graphs."""

    def __init__(self, driver: Any) -> None:
        super().__init__(driver)
        driver.init()
        self._context = driver.Device(0).retain_primary_context()
        with self.active():
            self._stream = driver.Stream()
        self.stream = int(self._stream.handle)

    def reserve(self, size: int) -> int:
        self._cleanup.callback((device := self._driver.mem_alloc(size)).free)
        return int(device)

    def _pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return np.asarray(self._driver.pagelocked_empty(shape, dtype))

    def upload(self, buffer: Buffer, rows: int) -> None:
        self._driver.memcpy_htod_async(buffer.device, buffer.host[:rows], self._stream)

    def download(self, buffer: Buffer, rows: int) -> None:
        self._driver.memcpy_dtoh_async(buffer.host[:rows], buffer.device, self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def capture(self, work: Callable[[], None]) -> None:
        return None

    def _push(self) -> None:
        self._context.push()

    def _pop(self) -> None:
        self._driver.Context.pop()

    def _release(self) -> None:
        self._context.detach()


_LAYERS: dict[str, Callable[[Any], Cuda]] = {"cuda.bindings": BindingsCuda, "pycuda": PyCuda}


def cuda_package() -> str | None:
    return next((package for package in _LAYERS if is_installed(package)), None)


def open_cuda() -> Cuda:
    package = cuda_package()
    if package is None:
        raise CudaError("neither cuda-bindings nor pycuda is installed: `hanet doctor` says what to install")
    return _LAYERS[package](importlib.import_module(f"{package}.driver"))
