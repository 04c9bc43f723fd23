"""A narrow, untrained HAnet-18 that is made without torch, for testing a board."""

from pathlib import Path

import numpy as np

from ..edge.bundle.folder import WEIGHTS, Bundle
from ..edge.bundle.manifest import Graph, Precision
from ..edge.bundle.model import Network, Preprocessing
from ..edge.core.errors import is_installed
from ..edge.core.files import sha256_file
from ..edge.imaging.frames import Floats
from .writer import NetworkWriter
from .writing import finish_bundle

SIZE = 224
_NETWORK = Network(depth=18, variant="l23", widths=(64, 64, 96, 128), order=("l2", "l3", "l4"))
_VIEW = Preprocessing(size=SIZE, mask_diameter=SIZE * 7 // 8)


def _graph(half: bool) -> tuple[bytes, dict[str, Floats]]:
    """The graph, and the same network as PyTorch would store it."""
    writer, random = NetworkWriter(_VIEW, half), np.random.default_rng(0)
    weights: dict[str, Floats] = {}
    fused: dict[str, tuple[str, int, int]] = {}

    def conv(x: str, name: str, norm: str, shape: tuple[int, int, int], stride: int = 1, gain: float = 1.0) -> str:
        outputs, inputs, kernel = shape
        weight = random.normal(0, gain * (2 / inputs) ** 0.5 / kernel, (outputs, inputs, kernel, kernel))
        ones, bias = np.ones(outputs), random.normal(0, 0.1, outputs)
        identity = {"weight": ones, "bias": bias, "running_mean": 0 * ones, "running_var": ones - 1e-5}
        weights.update({f"{name}.weight": weight} | {f"{norm}.{key}": value for key, value in identity.items()})
        return writer.convolution(x, name, weight, bias, [stride] * 2, [kernel // 2] * 2)

    x = writer.node("Relu", [conv(writer.normalised_input(), "conv1", "bn1", (64, 3, 7), 2)], "relu")
    x = writer.node("MaxPool", [x], "maxpool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    before = 64
    for stage, width in enumerate(_NETWORK.widths, 1):
        for at, stride in ((f"layer{stage}.0", min(stage, 2)), (f"layer{stage}.1", 1)):
            skip = conv(x, f"{at}.downsample.0", f"{at}.downsample.1", (width, before, 1), 2, 0.7) if stride > 1 else x
            x = writer.node("Relu", [conv(x, f"{at}.conv1", f"{at}.bn1", (width, before, 3), stride)], f"{at}.relu")
            x = conv(x, f"{at}.conv2", f"{at}.bn2", (width, width, 3), gain=0.5)
            x, before = writer.node("Relu", [writer.node("Add", [x, skip], f"{at}.add")], f"{at}.out"), width
        fused |= {f"l{stage}": (x, width, SIZE >> stage + 1)} if stage > 1 else {}
    weights |= {"fc.weight": random.normal(0, 0.05, (2, sum(_NETWORK.widths[1:]))), "fc.bias": np.zeros(2)}
    return writer.finish(fused, weights["fc.weight"], weights["fc.bias"]).SerializeToString(), weights


def probe_bundle(folder: Path) -> Bundle:
    folder.mkdir(parents=True)
    precisions: tuple[Precision, ...] = ("fp32", "fp16")
    for precision in precisions:
        graph, weights = _graph(precision == "fp16")
        (folder / f"{precision}.onnx").write_bytes(graph)
    if is_installed("safetensors"):  # Without it there is no torch backend to read them.
        from safetensors.numpy import save_file

        save_file({name: value.astype(np.float32) for name, value in weights.items()}, folder / WEIGHTS)
    graphs = {precision: Graph(sha256=sha256_file(folder / f"{precision}.onnx")) for precision in precisions}
    finish_bundle(folder, graphs, untrained=True, network=_NETWORK, preprocessing=_VIEW)
    return Bundle(folder)
