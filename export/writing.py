"""Writing a bundle. Each graph is compared with the model before it is let in."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..edge import Bundle, CheckFailedError, Progress
from ..edge.backends import runtimes
from ..edge.backends.base import Prediction
from ..edge.backends.onnxruntime import OnnxRuntimeEngine
from ..edge.bundle.folder import WEIGHTS, write_manifest
from ..edge.bundle.manifest import Graph, Manifest, Precision
from ..edge.bundle.model import Classes, Imported, Network, Preprocessing
from ..edge.core.files import sha256_file, staged_folder
from ..edge.core.lazy import onnx
from ..edge.imaging.frames import Image
from ..evaluation.synthetic import labelled_frames
from .foreign import ForeignModel, is_two_way, log_odds_of
from .recorded import KEY, Recorded
from .simplify import simplified
from .wrapper import wrapped

_TOLERANCES = {"fp32": 0.001, "fp16": 0.02}
"""The most that a score may differ, and that logits and heat maps may, as a share of their largest value."""


def _converted(
    model: ForeignModel, view: Preprocessing, classes: Classes, frames: Image, progress: Progress
) -> tuple[Callable[[bool], onnx.ModelProto], Prediction]:
    """What makes its graph, in FP16 or not; and its own answers for `frames`, which have no heat maps."""
    logits = model.logits(view, frames)
    if not np.isfinite(logits).all():
        raise CheckFailedError("the model's outputs are not finite, even in its own framework")
    progress.note("Converting the model...")
    picture = model.shape or (view.size, view.size)
    core = simplified(model.to_onnx(*picture), view.size, view.channels == "bgr", not model.regions)
    expected = Prediction(np.outer(log_odds_of(logits, classes), [0, 1]), np.empty(0))
    return partial(wrapped, core, view, classes, model.regions, picture), expected


def _score_error(got: Prediction, expected: Prediction, precision: Precision) -> float:
    """The largest, if the graph is within its tolerance."""
    limit, error = _TOLERANCES[precision], float(np.abs(got.scores - expected.scores).max())
    reference, value_error, values = "the original", 0.0, ""
    if expected.cam.size:
        span = max(1.0, float(np.abs(expected.cam).max()), float(np.abs(expected.logits).max()))
        largest = np.max([np.abs(got.logits - expected.logits).max(), np.abs(got.cam - expected.cam).max()])
        reference, value_error = "PyTorch", float(largest) / span
        values = f", logits and heat maps by {value_error:.2g} of their range (the limit is {limit})"
    if not (error <= limit and value_error <= limit):
        advice = ". Export with --no-fp16 to leave it out" if precision == "fp16" else ""
        raise CheckFailedError(
            f"the {precision.upper()} graph does not match {reference}: scores differ by up to {error:.2g} "
            f"(the limit is {limit}){values}{advice}"
        )
    return error


def finish_bundle(folder: Path, graphs: dict[Precision, Graph], **facts: Any) -> None:
    """Write the manifest. Where no weights are kept, the FP32 graph stands for them."""
    digest = sha256_file(folder / WEIGHTS) if (folder / WEIGHTS).exists() else graphs["fp32"].sha256
    facts.setdefault("checkpoint_sha256", digest)
    write_manifest(folder, Manifest(graphs=graphs, weights_sha256=digest, **facts))


def write_bundle(
    model: ForeignModel, view: Preprocessing, classes: Classes, out: Path, fp16: bool, progress: Progress, **facts: Any
) -> Bundle:
    """Graphs are tried on a few synthetic frames, and on noise, which drives activations higher than any of them."""
    noise = np.random.default_rng(0).integers(0, 256, (view.size, view.size, 3), np.uint8)
    frames = np.stack([*(image for image, _, _ in labelled_frames(0, 1, 3, view.size)), noise])
    precisions: list[Precision] = ["fp32", "fp16"] if fp16 else ["fp32"]
    own, graphs = model.network if is_two_way(classes) else None, {}
    with staged_folder(out, public=True) as folder:
        if model.network:
            from safetensors.torch import save

            marks = {name: "true" for name in ("synthetic", "untrained") if facts.get(name)}
            if not own:  # The manifest will not name the network, and `hanet train` needs it to go on.
                marks = {KEY: Recorded(network=model.network, preprocessing=view, classes=classes).model_dump_json()}
            tensors = {name: tensor.contiguous() for name, tensor in model.module.state_dict().items()}
            (folder / WEIGHTS).write_bytes(save(tensors, marks or None))
        if isinstance(own, Network):
            from .graph import written_out

            make_graph, expected = written_out(model.module, view, frames)
        else:
            make_graph, expected = _converted(model, view, classes, frames, progress)
        for precision in progress.track(precisions, "Writing and checking graphs", len(precisions)):
            path = folder / f"{precision}.onnx"
            path.write_bytes(make_graph(precision == "fp16").SerializeToString())
            got = OnnxRuntimeEngine(runtimes.plain_session(str(path)), view).infer(frames)
            graphs[precision] = Graph(max_score_error=_score_error(got, expected, precision), sha256=sha256_file(path))
        output = model.regions.kind if model.regions else None
        network = own or Imported(name=model.name, heat_map=got.cam.shape[-1] > 1, output=output)
        finish_bundle(folder, graphs, network=network, classes=classes, preprocessing=view, **facts)
    return Bundle(out)
