"""Running the network in PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..edge.backends.base import MAX_BATCH, Engine
from ..edge.bundle.manifest import Preprocessing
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


class CudaEngine(TorchEngine):
    """Channels-last, with one CUDA graph for each batch size. In FP16 the head stays in FP32, as in the ONNX graph."""

    max_batch = MAX_BATCH

    def __init__(self, net: Net, preprocessing: Preprocessing, *, half: bool) -> None:
        super().__init__(net, preprocessing)
        self.model.cuda()
        for module in net.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.to(torch.float16 if half else torch.float32)
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        self._captured: dict[int, _Captured] = {}

    def _capture(self, shape: tuple[int, ...]) -> _Captured:
        frames = torch.zeros(shape, dtype=torch.uint8, device="cuda")
        graph = torch.cuda.CUDAGraph()
        # cuDNN would otherwise run FP32 convolutions in TF32.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            for _ in range(3):  # Kernels are chosen and memory is reserved on the first runs, which a capture forbids.
                self.model(frames)
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                outputs = self.model(frames)
        return _Captured(graph, torch.empty(shape, dtype=torch.uint8, pin_memory=True), frames, outputs)

    @torch.inference_mode()
    def _run(self, batch: Image) -> tuple[Floats, Floats]:
        if len(batch) not in self._captured:
            self._captured[len(batch)] = self._capture(batch.shape)
        captured = self._captured[len(batch)]
        captured.staging.numpy()[:] = batch
        captured.frames.copy_(captured.staging, non_blocking=True)
        captured.graph.replay()
        logits, cam = captured.outputs
        return logits.cpu().numpy(), cam.cpu().numpy()

    def close(self) -> None:
        self._captured.clear()
