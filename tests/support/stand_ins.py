"""Strict stand-ins for the CUDA driver and the TensorRT runtime.

Work is queued, and happens only on a synchronise, so a result that is read too early is wrong, as on a GPU.
"""

import ctypes
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

OK = real.CUresult.CUDA_SUCCESS
CONTEXT, DEVICE = 0x6000, 0
SCRATCH = 1 << 20
"""The bytes that an engine needs for each frame of its profile's largest batch."""


class Driver:
    CUresult, CUstream_flags, CUstreamCaptureMode = real.CUresult, real.CUstream_flags, real.CUstreamCaptureMode

    def __init__(self, can_capture=True):
        self.can_capture = can_capture
        self.pinned, self.memory, self.graphs = {}, {}, {}
        self.streams, self.capturing, self.current = {}, None, []
        self.started, self.most_in_flight = False, 0
        self.most_memory = self.retained = self.launches = self.allocations = self.handles = 0

    def require_context(self):
        assert self.current[-1:] == [threading.get_ident()], "the context is not current on this thread"

    def enqueue(self, stream, work):
        self.require_context()
        queue = self.streams[stream]
        (queue if self.capturing is None else self.capturing).append(work)
        self.most_in_flight = max(self.most_in_flight, sum(map(bool, self.streams.values())))

    def _new_graph(self, work):
        self.handles += 1
        self.graphs[self.handles] = work
        return OK, self.handles

    def cuInit(self, flags):
        self.started = True
        return (OK,)

    def cuDeviceGet(self, ordinal):
        assert self.started
        return OK, DEVICE

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return OK, CONTEXT

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1
        assert self.retained or not any([self.pinned, self.memory, self.graphs, self.streams, self.current]), "a leak"
        return (OK,)

    def cuCtxPushCurrent(self, context):
        assert context == CONTEXT
        assert self.retained
        self.current.append(threading.get_ident())
        return (OK,)

    def cuCtxPopCurrent(self):
        self.require_context()
        self.current.pop()
        return OK, CONTEXT

    def cuStreamCreate(self, flags):
        self.require_context()
        self.handles += 1
        self.streams[self.handles] = []
        return OK, self.handles

    def cuStreamDestroy(self, stream):
        del self.streams[stream]
        return (OK,)

    def cuMemHostAlloc(self, size, flags):
        self.require_context()
        block = np.full(size, 0xFF, np.uint8)
        self.pinned[block.ctypes.data] = block
        return OK, block.ctypes.data

    def cuMemFreeHost(self, address):
        self.require_context()
        del self.pinned[address]
        return (OK,)

    def cuMemAlloc(self, size):
        self.require_context()
        self.allocations += 1
        self.memory[self.allocations << 32] = np.full(size, 0xFF, np.uint8)
        self.most_memory = max(self.most_memory, sum(map(len, self.memory.values())))
        return OK, self.allocations << 32

    def cuMemFree(self, address):
        self.require_context()
        del self.memory[address]
        return (OK,)

    def _copy(self, target, source, size, stream):
        assert 0 < size <= min(len(target), len(source))
        self.enqueue(stream, lambda: ctypes.memmove(target.ctypes.data, source.ctypes.data, size))
        return (OK,)

    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        return self._copy(self.memory[device], self.pinned[host], size, stream)

    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        return self._copy(self.pinned[host], self.memory[device], size, stream)

    def cuStreamSynchronize(self, stream):
        self.require_context()
        assert self.capturing is None, "a stream cannot be synchronised while it is captured"
        while self.streams[stream]:
            self.streams[stream].pop(0)()
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        assert isinstance(mode, real.CUstreamCaptureMode)
        assert self.capturing is None
        self.capturing = []
        return (OK,)

    def cuStreamEndCapture(self, stream):
        work, self.capturing = self.capturing, None
        if not self.can_capture:
            return real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None
        return self._new_graph(work)

    def cuGraphInstantiate(self, graph, flags):
        return self._new_graph(self.graphs[graph])

    def cuGraphLaunch(self, executable, stream):
        self.launches += 1
        for work in self.graphs[executable]:
            self.enqueue(stream, work)
        return (OK,)

    def cuGraphDestroy(self, graph):
        del self.graphs[graph]
        return (OK,)

    def cuGraphExecDestroy(self, executable):
        return self.cuGraphDestroy(executable)


def pycuda_over(driver):
    """The part of `pycuda.driver` that is used, on the same strict driver."""

    class Allocation(int):
        def free(self):
            driver.cuMemFree(self)

    def release():
        if driver.retained == 1:  # pycuda frees these two when they are collected.
            driver.pinned.clear()
            driver.streams.clear()
        driver.cuDevicePrimaryCtxRelease(DEVICE)

    def retain():
        context = driver.cuDevicePrimaryCtxRetain(DEVICE)[1]
        return SimpleNamespace(push=lambda: driver.cuCtxPushCurrent(context), detach=release)

    def stream():
        handle = driver.cuStreamCreate(0)[1]
        return SimpleNamespace(handle=handle, synchronize=lambda: driver.cuStreamSynchronize(handle))

    def pagelocked_empty(shape, dtype):
        address = driver.cuMemHostAlloc(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0)[1]
        return driver.pinned[address].view(dtype).reshape(shape)

    return SimpleNamespace(
        init=lambda: driver.cuInit(0),
        Device=lambda ordinal: SimpleNamespace(retain_primary_context=retain),
        Context=SimpleNamespace(pop=driver.cuCtxPopCurrent),
        Stream=stream,
        pagelocked_empty=pagelocked_empty,
        mem_alloc=lambda size: Allocation(driver.cuMemAlloc(size)[1]),
        memcpy_htod_async=lambda to, host, s: driver.cuMemcpyHtoDAsync(to, host.ctypes.data, host.nbytes, s.handle),
        memcpy_dtoh_async=lambda host, at, s: driver.cuMemcpyDtoHAsync(host.ctypes.data, at, host.nbytes, s.handle),
    )


class IRuntimeCache:
    def __init__(self):
        self._blob = b""

    def deserialize(self, blob):
        self._blob = bytes(blob)
        return True

    def serialize(self):
        return memoryview(self._blob + b"kernels;")


class IRuntimeConfig:
    __slots__ = ("_allocation", "_cache", "cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shape, self._addresses, self._warm = engine, None, {}, False
        self._profile, self._scratch = 0, None

    def set_device_memory(self, memory, size):
        assert (
            len(self._engine._driver.memory[memory])
            >= size
            >= self._engine.get_device_memory_size_for_profile_v2(self._profile)
        )
        self._scratch = memory

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert self._shape is None, "the profile must be chosen before the shape"
        assert stream_handle in self._engine._driver.streams
        self._profile = profile_index
        return 0 <= profile_index < self._engine.num_optimization_profiles

    def set_input_shape(self, name, shape):
        assert name == "frame"
        assert self._shape is None, "a graph that was captured for the old shape would now be wrong"
        self._shape = tuple(shape)
        assert shape[0] > 1 or not self._profile, "a lone frame has a profile of its own"
        most = self._engine.get_tensor_profile_shape(name, self._profile)[2][0]
        return 1 <= shape[0] <= most and self._shape[1:] == self._engine.get_tensor_shape(name)[1:]

    def set_tensor_address(self, name, address):
        assert address in self._engine._driver.memory, "not a device address"
        self._addresses[name] = address
        return True

    def execute_async_v3(self, stream_handle):
        driver = self._engine._driver
        assert self._engine._users.setdefault(self._scratch, stream_handle) == stream_handle, "two streams share memory"
        assert self._scratch in driver.memory, "it has no scratch memory"
        assert self._shape, "the input shape must be set first"
        assert sorted(self._addresses) == ["cam", "embedding", "frame", "logits"]
        assert len(set(self._addresses.values())) == 4
        assert self._warm or driver.capturing is None, "enqueue once before capturing"
        self._warm = True
        driver.enqueue(stream_handle, self._compute)
        return True

    def _compute(self):
        memory = {name: self._engine._driver.memory[address] for name, address in self._addresses.items()}
        prediction = self._engine._model.infer(memory["frame"][: np.prod(self._shape)].reshape(self._shape))
        for name in ("logits", "cam", "embedding"):
            values = getattr(prediction, name).ravel().view(np.uint8)
            memory[name][: len(values)] = values


class ICudaEngine:
    num_optimization_profiles = 2

    def __init__(self, driver, model):
        self._driver, self._model, size = driver, model, model.size
        self._users = {}
        self._shapes = {"frame": (size, size, 3), "logits": (2,), "cam": (size // 8, size // 8), "embedding": (144,)}

    @property
    def num_io_tensors(self):
        return len(self._shapes)

    def get_tensor_name(self, index):
        return list(self._shapes)[index]

    def get_tensor_shape(self, name):
        return (-1, *self._shapes[name])

    def get_tensor_profile_shape(self, name, profile_index):
        return [(rows, *self._shapes[name]) for rows in [(1, 1, 1), (1, 8, 8)][profile_index]]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def get_device_memory_size_for_profile_v2(self, profile_index):
        return SCRATCH * self.get_tensor_profile_shape("frame", profile_index)[2][0]

    def create_execution_context(self, how=None):
        """By default a context takes memory of its own, for the largest batch."""
        self._driver.require_context()
        assert not isinstance(how, IRuntimeConfig) or how._cache
        context = IExecutionContext(self)
        if getattr(getattr(how, "_allocation", how), "name", None) != "USER_MANAGED":
            context._scratch = self._driver.cuMemAlloc(self.get_device_memory_size_for_profile_v2(1))[1]
        return context


class Runtime:
    def __init__(self, driver, model):
        self._driver, self._model = driver, model

    def deserialize_cuda_engine(self, plan):
        self._driver.require_context()
        return ICudaEngine(self._driver, self._model) if plan == b"plan" else None


def tensorrt_over(driver, model):
    """A TensorRT module whose engines compute with `model`, another engine."""
    import tensorrt_rtx

    return SimpleNamespace(
        Logger=tensorrt_rtx.Logger,
        ExecutionContextAllocationStrategy=tensorrt_rtx.ExecutionContextAllocationStrategy,
        CudaGraphStrategy=tensorrt_rtx.CudaGraphStrategy,
        DynamicShapesKernelSpecializationStrategy=tensorrt_rtx.DynamicShapesKernelSpecializationStrategy,
        Runtime=lambda logger: Runtime(driver, model),
    )
