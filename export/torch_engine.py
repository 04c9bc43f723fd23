"""Running the network in PyTorch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..edge.backends.base import Engine, halves, largest_batch, padded
from ..edge.bundle.model import Preprocessing
from ..edge.imaging.frames import Floats, Image
from .network import FrameModel, Net


class TorchEngine(Engine):
    def __init__(self, net: Net, preprocessing: Preprocessing) -> None:
        super().__init__(preprocessing.size)
        self.model = FrameModel(net, preprocessing).eval()

    @torch.inference_mode()
    def _run(self, batch: Image) -> tuple[Floats, Floats]:
        logits, cam = self.model(torch.tensor(batch))
        return logits.numpy(), cam.numpy()


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    staging: Tensor
    frames: Tensor
    outputs: tuple[Tensor, Tensor]
    downloaded: list[Tensor]


class CudaEngine(TorchEngine):
    """Channels-last, on two streams, with a CUDA graph for each batch size. In FP16 the head stays in FP32."""

    def __init__(self, net: Net, preprocessing: Preprocessing, *, half: bool) -> None:
        super().__init__(net, preprocessing)
        self.model.cuda()
        for module in net.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.to(torch.float16 if half else torch.float32)
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        self.max_batch, self._streams = largest_batch(self.size), [torch.cuda.Stream() for _ in range(2)]  # type: ignore[no-untyped-call]
        self._captured: dict[tuple[int, int], _Captured] = {}
        self._pools = [torch.cuda.graph_pool_handle() for _ in self._streams]
        """A stream replays one graph at a time, so its graphs share their memory."""

    def _capture(self, rows: int, lane: int) -> _Captured:
        frames = torch.zeros((rows, self.size, self.size, 3), dtype=torch.uint8, device="cuda")
        graph = torch.cuda.CUDAGraph()
        # cuDNN would otherwise run FP32 convolutions in TF32.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            for _ in range(3):  # Kernels are chosen and memory is reserved on the first runs, which a capture forbids.
                self.model(frames)
            torch.cuda.synchronize()
            # cuBLAS keeps its scratch memory by stream, so graphs that run at once must not be captured on one.
            with torch.cuda.graph(graph, self._pools[lane], self._streams[lane], capture_error_mode="thread_local"):
                outputs = self.model(frames)
        staging, *downloaded = (torch.empty(t.shape, dtype=t.dtype, pin_memory=True) for t in (frames, *outputs))
        return _Captured(graph, staging, frames, outputs, downloaded)

    @torch.inference_mode()
    def _run(self, batch: Image) -> tuple[Floats, Floats]:
        lanes = []
        for lane, part in enumerate(halves(batch, self.max_batch // 2)):
            if (lane, rows := padded(len(part), self.max_batch // 2)) not in self._captured:
                self._captured[lane, rows] = self._capture(rows, lane)
            captured = self._captured[lane, rows]
            lanes.append([host.numpy()[: len(part)] for host in captured.downloaded])
            captured.staging.numpy()[: len(part)] = part
            with torch.cuda.stream(self._streams[lane]):
                captured.frames.copy_(captured.staging, non_blocking=True)
                captured.graph.replay()
                for host, output in zip(captured.downloaded, captured.outputs, strict=True):
                    host.copy_(output, non_blocking=True)
        torch.cuda.synchronize()
        logits, cam = map(np.concatenate, zip(*lanes, strict=True))
        return logits, cam

    def close(self) -> None:
        self._captured.clear()
