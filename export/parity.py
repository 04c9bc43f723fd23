"""Comparing a graph with PyTorch before it is let into a bundle."""

from pathlib import Path

import numpy as np
import torch

from ..edge import CheckFailedError
from ..edge.backends import runtimes
from ..edge.backends.onnxruntime import OnnxRuntimeEngine
from ..edge.bundle.manifest import Precision, Preprocessing
from ..evaluation.synthetic import labelled_frames
from .network import Net
from .torch_engine import TorchEngine
from .writer import FP16_MAX, fp16_overflow

# The most that a score may differ, and that logits and heat maps may, as a share of the heat map's largest value.
_TOLERANCES = {"fp32": (0.001, 0.001), "fp16": (0.02, 0.02)}


class Parity:
    """PyTorch's answers for a few synthetic frames, and for noise, which drives activations higher than any of them."""

    def __init__(self, net: Net, preprocessing: Preprocessing) -> None:
        self._preprocessing, size = preprocessing, preprocessing.size
        noise = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
        self._frames = np.stack([*(image for image, _, _ in labelled_frames(0, 1, 3, size)), noise])
        self._peaks: dict[str, float] = {}
        names = {module: name for name, module in net.named_modules()}

        def watch(module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> None:
            self._peaks[names[module]] = max(self._peaks.get(names[module], 0), output.abs().max().item())

        engine = TorchEngine(net, preprocessing)
        hooks = [m.register_forward_hook(watch) for m in names if isinstance(m, torch.nn.BatchNorm2d | torch.nn.ReLU)]
        self._expected = engine.infer(self._frames)
        for hook in hooks:
            hook.remove()
        if not np.isfinite(self._expected.logits).all():
            raise CheckFailedError(
                "the network's outputs are not finite, even in PyTorch: its weights are out of range"
            )

    def check(self, graph: Path, precision: Precision) -> float:
        """The largest difference in score, if the graph is within its tolerances."""
        # A CPU runs an FP16 graph with FP32 intermediates, so overflow has to be looked for in PyTorch's activations.
        layer = next((name for name, peak in self._peaks.items() if peak > FP16_MAX), None)
        if precision == "fp16" and layer:
            raise fp16_overflow(f"the activations of {layer} reach", self._peaks[layer])
        got = OnnxRuntimeEngine(runtimes.session(str(graph)), self._preprocessing).infer(self._frames)
        expected = self._expected
        score_error = float(np.abs(got.scores - expected.scores).max())
        span = max(1.0, float(np.abs(expected.cam).max()), float(np.abs(expected.logits).max()))
        value_error = (
            float(np.max([np.abs(got.logits - expected.logits).max(), np.abs(got.cam - expected.cam).max()])) / span
        )
        most_score, most_value = _TOLERANCES[precision]
        if not (score_error <= most_score and value_error <= most_value):
            advice = ". Export with --no-fp16 to leave it out" if precision == "fp16" else ""
            raise CheckFailedError(
                f"the {precision.upper()} graph does not match PyTorch: scores differ by up to {score_error:.2g} "
                f"(the limit is {most_score}), logits and heat maps by {value_error:.2g} of their range "
                f"(the limit is {most_value}){advice}"
            )
        return score_error
