"""PyTorch as it is used without this toolkit: the yardstick of `bench --rivals`."""

import time

import numpy as np
import torch

from ..edge import Bundle, HanetError
from ..edge.backends.base import Engine
from ..edge.bundle.model import Imported
from ..edge.imaging.frames import Floats, Image
from .checkpoint import load_network, read_weights
from .network import FrameModel


class EagerEngine(Engine):
    """Frames are normalised on the CPU into planar floats, as torchvision does. It makes no heat map."""

    def __init__(self, bundle: Bundle, *, compiled: bool = False) -> None:
        super().__init__(bundle.manifest.preprocessing.size)
        if isinstance(bundle.manifest.network, Imported):
            raise HanetError("the bundle holds this model as ONNX alone")
        net = load_network(read_weights(bundle.weights_path())[0], bundle.manifest.network)
        self._normalise = FrameModel(net, bundle.manifest.preprocessing).normalise
        torch.backends.cudnn.allow_tf32 = False  # By default a GPU's FP32 convolutions keep only 10 bits.
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        net, self._ulcer = net.to(self._device), net.network.ulcer_index
        self._net = torch.compile(net, mode="reduce-overhead") if compiled else net

    @torch.inference_mode()
    def _run(self, batch: Image) -> tuple[Floats, Floats]:
        start = time.perf_counter()
        planar = self._normalise(torch.tensor(batch)).contiguous()
        self.preparing_s = time.perf_counter() - start
        logits = self._net(planar.to(self._device)).cpu().numpy()
        return logits[:, [1 - self._ulcer, self._ulcer]], np.zeros((len(batch), 1, 1), np.float32)
