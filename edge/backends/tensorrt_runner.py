"""Running a TensorRT plan: pinned buffers allocated once, one stream, and a CUDA graph for each batch size."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import HanetError
from ..core.files import write_atomically
from ..imaging.frames import Floats, Image
from .base import MAX_BATCH, Engine
from .cuda import Buffer, Cuda, CudaError
from .embedding import EMBEDDING


class TensorRtEngine(Engine):
    """Takes over `cuda`. With `runtime_cache` it runs TensorRT-RTX, which compiles on the device and keeps a cache."""

    max_batch = MAX_BATCH

    def __init__(self, trt: Any, cuda: Cuda, plan: Path, size: int, runtime_cache: Path | None = None) -> None:
        super().__init__(size)
        self._cuda: Cuda | None = cuda
        self._cache_path = runtime_cache
        self._launchers: dict[int, Callable[[], None]] = {}
        self._contexts: list[Any] = []
        self._buffers: dict[str, Buffer] = {}
        self._runtime = self._engine = self._config = self._cache = None
        try:
            with cuda.active():
                self._load(trt, cuda, plan)
        except BaseException:
            self.close()
            raise

    def _load(self, trt: Any, cuda: Cuda, plan: Path) -> None:
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._runtime = runtime = trt.Runtime(self._logger)
        self._engine = engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        if engine is None:
            raise HanetError(f"TensorRT refuses {plan.name}: it is for another GPU or version. Run `hanet build` here")
        self.max_batch = 1 if engine.get_tensor_shape("frame")[0] == 1 else MAX_BATCH
        tensors = [engine.get_tensor_name(place) for place in range(engine.num_io_tensors)]
        self._outputs = [name for name in ("logits", "cam", EMBEDDING) if name in tensors]
        for name, dtype in {"frame": np.uint8, **dict.fromkeys(self._outputs, np.float32)}.items():
            self._buffers[name] = cuda.allocate((MAX_BATCH, *tuple(engine.get_tensor_shape(name))[1:]), dtype)
        if self._cache_path:
            self._config = config = engine.create_runtime_config()
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            # By default it swaps in faster kernels as it goes, and so would not stay the engine that was verified.
            config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._cache = cache = config.create_runtime_cache()
            if self._cache_path.exists():
                cache.deserialize(self._cache_path.read_bytes())  # It ignores a cache from another GPU or driver.
            config.set_runtime_cache(cache)

    def _launcher(self, cuda: Cuda, rows: int) -> Callable[[], None]:
        """A captured graph keeps its context's shapes and scratch memory, so each batch size has its own context."""
        engine: Any = self._engine
        context = engine.create_execution_context(self._config) if self._config else engine.create_execution_context()
        if context is None:
            raise CudaError("TensorRT could not create an execution context: the GPU may be out of memory")
        self._contexts.append(context)
        accepted = [context.set_input_shape("frame", (rows, self.size, self.size, 3))]
        accepted += [context.set_tensor_address(name, buffer.device) for name, buffer in self._buffers.items()]
        if not all(accepted):
            raise CudaError(f"the TensorRT engine does not take {rows} frames of {self.size} x {self.size}")

        def enqueue() -> None:
            cuda.upload(self._buffers["frame"], rows)
            if not context.execute_async_v3(cuda.stream):
                raise CudaError("TensorRT could not run the engine")
            for name in self._outputs:
                cuda.download(self._buffers[name], rows)

        if self._config:
            return enqueue  # TensorRT-RTX captures by itself.
        enqueue()  # The first run after a change of shape does work that cannot be captured.
        cuda.synchronize()
        return cuda.capture(enqueue) or enqueue

    def _run(self, batch: Image) -> tuple[Floats, ...]:
        cuda, rows = self._cuda, len(batch)
        if cuda is None:
            raise HanetError("the engine is closed")
        with cuda.active():
            self._buffers["frame"].host[:rows] = batch
            if rows not in self._launchers:
                self._launchers[rows] = self._launcher(cuda, rows)
            self._launchers[rows]()
            cuda.synchronize()
        return tuple(self._buffers[name].host[:rows].copy() for name in self._outputs)

    def close(self) -> None:
        cuda, self._cuda = self._cuda, None
        if cuda is None:
            return
        with cuda.active():
            if self._cache and self._cache_path:
                with suppress(OSError):  # A read-only bundle only costs the next start its compile time.
                    write_atomically(self._cache_path, bytes(self._cache.serialize()))
            # Each of these must go before what it was made from.
            self._launchers.clear()
            self._contexts.clear()
            self._cache = self._config = None
            self._engine = None
            self._runtime = None
        self._buffers.clear()
        cuda.close()
