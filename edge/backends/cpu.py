"""What the two CPU backends share."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar

import numpy as np

from ..bundle.folder import Bundle
from ..bundle.graphs import GraphIndex
from ..bundle.int8_rules import convolution_precisions
from ..bundle.manifest import Precision
from ..bundle.model import Preprocessing
from ..core.errors import CheckFailedError
from ..core.lazy import onnx
from ..imaging.frames import Image, stencil
from .base import Backend, Engine
from .cpu_graph import for_cpu
from .embedding import with_embedding


class CpuEngine(Engine):
    """`side` is that of the graph's input, if that is `PIXELS`; otherwise the graph takes frames as they are."""

    def __init__(self, preprocessing: Preprocessing, side: int | None) -> None:
        super().__init__(size := preprocessing.size)
        self._side, self.takes_frames = side or size, side is None
        self._padding = np.array(preprocessing.rgb_statistics[0], np.float32).round()
        self._stencil = stencil(size, size, preprocessing.mask_diameter) if side else None
        self._inside = slice(pad := (self._side - size) // 2, pad + size)

    def _canvas(self) -> Image:
        """An input of the graph, for `_draw`."""
        return np.full((1, self._side, self._side, 3), self._padding, np.uint8)

    def _draw(self, frame: Image, canvas: Image) -> Image:
        if self._stencil is None:
            canvas[0] = frame
        else:
            np.bitwise_and(frame, self._stencil, out=canvas[0, self._inside, self._inside])
        return canvas


class CpuBackend(Backend):
    """Its graphs take one frame: on a CPU a batch is no faster, and this way a score cannot depend on one."""

    gives_embedding = True
    integer_outputs: ClassVar[bool] = False

    def version(self) -> str:
        return version(self.name)

    def precisions(self) -> tuple[Precision, ...]:
        return "int8", "fp32"  # Both runtimes accept an FP16 graph, and quietly run it in FP32.

    def adapted(self, model: onnx.ModelProto) -> onnx.ModelProto:
        if any(node.op_type == "QuantizeLinear" for node in model.graph.node):
            model = for_cpu(model, integer_outputs=self.integer_outputs)
        return with_embedding(model)

    def compile(self, bundle: Bundle, precision: Precision, engine: Path) -> dict[str, int]:
        model = self.adapted(onnx.load(bundle.graph_path(precision)))
        asked = Counter[str](convolution_precisions(GraphIndex(model)).values())
        got = Counter(self.write_engine(model.SerializeToString(), engine))
        # A runtime may turn float convolutions into matrix products, or the reverse, so only INT8 ones are counted.
        if asked["int8"] > got["int8"] or set(got) - {"fp32", *asked}:
            raise CheckFailedError(
                f"{self.name} compiled the convolutions as {dict(got)}; the graph asks for {dict(asked)}"
            )
        return dict(asked)

    @abstractmethod
    def write_engine(self, model: bytes, engine: Path) -> list[str]:
        """Compile an adapted graph to a file, and return each convolution's precision as the runtime reports it."""

    @abstractmethod
    def from_graph(self, model: onnx.ModelProto, preprocessing: Preprocessing) -> Engine:
        """An engine for a graph that is in no bundle yet."""
