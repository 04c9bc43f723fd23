"""Exporting a foreign classifier: its classes, and graphs that are known to score as it does."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from ..edge.backends import runtimes
from ..edge.backends.base import score_of
from ..edge.backends.onnxruntime import OnnxRuntimeEngine
from ..edge.bundle.manifest import Classes, Graph, Imported, Precision, Preprocessing
from ..edge.core.errors import CheckFailedError, HanetError, listing, validation_message
from ..edge.core.files import sha256_file
from ..edge.core.progress import Progress
from ..evaluation.synthetic import labelled_frames
from .foreign import ForeignModel, log_odds_of
from .simplify import simplified
from .wrapper import wrapped

_TOLERANCES = {"fp32": 0.001, "fp16": 0.02}


def name_classes(
    count: int, names: Sequence[str] | None, flag: Sequence[str] | None, multi_label: bool, ulcer_index: int | None
) -> Classes:
    if names is None and count > 2:
        hint = " Is this an ImageNet checkpoint?" if count == 1000 else ""
        raise HanetError(f"the model has {count} outputs: name them in order with --classes.{hint}")
    names = names or (["ulcer"] if count == 1 else ["ulcer", "normal"] if ulcer_index == 0 else ["normal", "ulcer"])
    if len(names) != count:
        raise HanetError(f"the model has {count} outputs, and {len(names)} classes are named: {listing(names, 20)}")
    spelt = {name.casefold(): name for name in names}
    if not flag and count > 1 and "ulcer" not in spelt:
        raise HanetError(f"say with --flag which of these classes raise a flag: {listing(names, 20)}")
    flagged = dict.fromkeys(spelt.get(name.casefold(), name) for name in flag or (names if count == 1 else ["ulcer"]))
    try:
        return Classes(names=tuple(names), flagged=tuple(flagged), multi_label=multi_label or count == 1)
    except ValidationError as error:
        raise HanetError(validation_message(error)) from error


def count_outputs(model: ForeignModel, size: int) -> int:
    shape = model.run(np.zeros((1, 3, *(model.shape or (size, size))), np.float32)).shape
    if sum(side > 1 for side in shape) > 1:
        shown = " x ".join(map(str, shape))
        raise HanetError(f"the model gives {shown}, as a detector or a segmenter does. A classifier gives one row")
    return int(np.prod(shape))


def write_graphs(
    model: ForeignModel,
    view: Preprocessing,
    classes: Classes,
    precisions: list[Precision],
    folder: Path,
    progress: Progress,
) -> tuple[Imported, dict[Precision, Graph]]:
    noise = np.random.default_rng(0).integers(0, 256, (view.size, view.size, 3), np.uint8)
    frames = np.stack([*(image for image, _, _ in labelled_frames(0, 1, 3, view.size)), noise])
    logits = model.logits(view, frames)
    if not np.isfinite(logits).all():
        raise CheckFailedError("the model's outputs are not finite, even in its own framework")
    progress.note("Converting the model...")
    expected, original = score_of(log_odds_of(logits, classes)), model.to_onnx(*(model.shape or (view.size, view.size)))
    core, graphs = simplified(original, view.size, view.channels == "bgr"), {}
    for precision in progress.track(precisions, "Writing and checking graphs", len(precisions)):
        path = folder / f"{precision}.onnx"
        path.write_bytes(wrapped(core, view, classes, half=precision == "fp16").SerializeToString())
        got = OnnxRuntimeEngine(runtimes.session(str(path)), view).infer(frames)
        if not (error := float(np.abs(got.scores - expected).max())) <= _TOLERANCES[precision]:
            advice = ". Export with --no-fp16 to leave it out" if precision == "fp16" else ""
            raise CheckFailedError(
                f"the {precision.upper()} graph does not match the original: scores differ by up to {error:.2g} "
                f"(the limit is {_TOLERANCES[precision]}){advice}"
            )
        graphs[precision] = Graph(max_score_error=error, sha256=sha256_file(path))
    return Imported(name=model.name, heat_map=got.cam.shape[-1] > 1), graphs
