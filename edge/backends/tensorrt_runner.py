"""Running a TensorRT plan: pinned buffers allocated once, two streams, and a CUDA graph for each batch size."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import HanetError
from ..core.files import write_atomically
from ..imaging.frames import Floats, Image
from .base import Engine, halves, padded
from .cuda import Buffer, Cuda, CudaError
from .embedding import EMBEDDING


@dataclass
class _Lane:
    """A stream with buffers of its own."""

    cuda: Cuda
    buffers: dict[str, Buffer] = field(default_factory=dict)
    launchers: dict[int, Callable[[], None]] = field(default_factory=dict)
    scratch: dict[int, int] = field(default_factory=dict)
    """By profile. A stream runs one context at a time, so all of that profile's share it."""


class TensorRtEngine(Engine):
    """Takes over `cuda`. With `runtime_cache` it runs TensorRT-RTX, which compiles on the device and keeps a cache."""

    def __init__(self, trt: Any, cuda: Cuda, plan: Path, size: int, runtime_cache: Path | None = None) -> None:
        super().__init__(size)
        self._lanes = [_Lane(cuda)]
        self._cache_path = runtime_cache
        self._contexts: list[Any] = []
        self._runtime = self._engine = self._config = self._cache = None
        try:
            with cuda.active():
                self._load(trt, plan)
        except BaseException:
            self.close()
            raise

    def _load(self, trt: Any, plan: Path) -> None:
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._runtime = runtime = trt.Runtime(self._logger)
        self._engine = engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        if engine is None:
            raise HanetError(f"TensorRT refuses {plan.name}: it is for another GPU or version. Run `hanet build` here")
        fixed = engine.get_tensor_shape("frame")[0] == 1
        self._batch_profile = engine.num_optimization_profiles - 1
        self._rows = 1 if fixed else engine.get_tensor_profile_shape("frame", self._batch_profile)[2][0]
        self.max_batch = 2 * self._rows
        tensors = [engine.get_tensor_name(place) for place in range(engine.num_io_tensors)]
        self._outputs = [name for name in ("logits", "cam", EMBEDDING) if name in tensors]
        self._allocate(self._lanes[0])
        self._user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._cache_path:
            self._config = config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._user_managed)
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            # By default it swaps in faster kernels as it goes, and so would not stay the engine that was verified.
            config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._cache = cache = config.create_runtime_cache()
            if self._cache_path.exists():
                cache.deserialize(self._cache_path.read_bytes())  # It ignores a cache from another GPU or driver.
            config.set_runtime_cache(cache)

    def _allocate(self, lane: _Lane) -> None:
        engine: Any = self._engine
        for name, dtype in {"frame": np.uint8, **dict.fromkeys(self._outputs, np.float32)}.items():
            lane.buffers[name] = lane.cuda.allocate((self._rows, *tuple(engine.get_tensor_shape(name))[1:]), dtype)

    def _launcher(self, lane: _Lane, rows: int) -> Callable[[], None]:
        """A captured graph keeps its context's shapes, so each batch size has its own context."""
        engine: Any = self._engine
        cuda, buffers = lane.cuda, lane.buffers
        context = engine.create_execution_context(self._config or self._user_managed)
        if context is None:
            raise CudaError("TensorRT could not create an execution context: the GPU may be out of memory")
        self._contexts.append(context)
        profile = self._batch_profile if rows > 1 else 0
        accepted = [context.set_optimization_profile_async(profile, cuda.stream)]
        accepted += [context.set_input_shape("frame", (rows, self.size, self.size, 3))]
        accepted += [context.set_tensor_address(name, buffer.device) for name, buffer in buffers.items()]
        if not all(accepted):
            raise CudaError(f"the TensorRT engine does not take {rows} frames of {self.size} x {self.size}")
        size = engine.get_device_memory_size_for_profile_v2(profile)
        if profile not in lane.scratch:
            lane.scratch[profile] = cuda.reserve(max(size, 1))
        context.set_device_memory(lane.scratch[profile], size)

        def enqueue() -> None:
            cuda.upload(buffers["frame"], rows)
            if not context.execute_async_v3(cuda.stream):
                raise CudaError("TensorRT could not run the engine")
            for name in self._outputs:
                cuda.download(buffers[name], rows)

        if self._config:
            return enqueue  # TensorRT-RTX captures by itself.
        enqueue()  # The first run after a change of shape does work that cannot be captured.
        cuda.synchronize()
        return cuda.capture(enqueue) or enqueue

    def _run(self, batch: Image) -> tuple[Floats, ...]:
        if not self._lanes:
            raise HanetError("the engine is closed")
        parts, results, contexts = halves(batch, self._rows), [], len(self._contexts)
        with self._lanes[0].cuda.active():
            if len(parts) > len(self._lanes):  # A live run never needs the second.
                self._lanes.append(_Lane(self._lanes[0].cuda.another()))
                self._allocate(self._lanes[1])
            for lane, part in zip(self._lanes, parts, strict=False):
                lane.buffers["frame"].host[: len(part)] = part
                if (rows := padded(len(part), self._rows)) not in lane.launchers:
                    lane.launchers[rows] = self._launcher(lane, rows)
                lane.launchers[rows]()
            for lane, part in zip(self._lanes, parts, strict=False):
                lane.cuda.synchronize()
                results.append([lane.buffers[name].host[: len(part)] for name in self._outputs])
            if self._cache and self._cache_path and len(self._contexts) > contexts:  # It has compiled more kernels.
                with suppress(OSError):  # A read-only bundle only costs the next start its compile time.
                    write_atomically(self._cache_path, bytes(self._cache.serialize()), public=True)
        return tuple(map(np.concatenate, zip(*results, strict=True)))

    def close(self) -> None:
        lanes, self._lanes = self._lanes, []
        if not lanes:
            return
        with lanes[0].cuda.active():
            # Each of these must go before what it was made from.
            for lane in lanes:
                lane.launchers.clear()
            self._contexts.clear()
            self._cache = self._config = None
            self._engine = None
            self._runtime = None
        for lane in reversed(lanes):
            lane.buffers.clear()
            lane.cuda.close()
