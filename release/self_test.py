"""The self-test: an engine, loaded as a run loads it, against the FP32 reference on synthetic frames.

It finds a broken engine. What a sound one loses is the gate's job.
"""

import itertools
import statistics
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..edge import CheckFailedError
from ..edge.backends.base import Prediction
from ..edge.imaging.frames import Floats, Image
from ..edge.inference.engines import EngineSpec
from ..edge.inference.running import EngineError
from ..edge.inference.supervisor import LOAD_TIMEOUT_S
from ..edge.inference.worker import Worker
from ..evaluation.scoring import reference_spec
from ..evaluation.synthetic import labelled_frames

TOLERANCES = {"fp32": 0.001, "fp16": 0.02, "int8": 0.1}
"""Of the error in the log odds and in the heat maps, as a share of their size."""
_SLACK = 10
_FRAMES = 8
_Measure = Callable[[int], dict[str, Any]]
"""Is given the engine's process, after its largest batch."""


@dataclass(frozen=True)
class SelfTest:
    error: float
    limit: float
    costs: dict[str, Any]
    """Its `ms` for a lone frame, its `batch` and that one's `frames_per_s`, and what the caller measured."""

    @property
    def failure(self) -> str | None:
        return None if self.error <= self.limit else f"its error is {self.error:.2g}, and the limit is {self.limit:.2g}"


def _answers(
    spec: EngineSpec, frames: list[Image], batches: bool, measure: _Measure
) -> tuple[Prediction, Prediction, dict[str, Any]]:
    """To the frames in one batch, and one at a time; and what that took. With `batches`, the batch is a scan's."""
    with closing(Worker(spec, batches=batches)) as worker:
        if not worker.ready(LOAD_TIMEOUT_S):
            raise EngineError("it did not load")
        batch = frames * (worker.max_batch // len(frames))
        together, alone, seconds = worker.submit(batch, LOAD_TIMEOUT_S)(), [], []
        costs = {"batch": len(batch), "frames_per_s": round(len(batch) / worker.engine_s, 1)} | measure(worker.pid)
        for frame in frames:
            alone.append(worker.submit([frame], LOAD_TIMEOUT_S)())
            seconds.append(worker.engine_s)
    singly = Prediction(np.concatenate([each.logits for each in alone]), np.concatenate([each.cam for each in alone]))
    return together, singly, costs | {"ms": round(1000 * statistics.median(seconds), 2)}


def _frame_errors(got: Prediction, expected: Prediction, scale: float) -> Floats:
    """Of each frame, in its log odds; or that of all the heat maps together, if it is larger."""
    in_heat_maps = np.sqrt(np.mean((got.cam - expected.cam) ** 2)) / max(scale, expected.cam.std())
    return np.asarray(np.maximum(np.abs(got.log_odds - expected.log_odds) / scale, in_heat_maps))


def self_test(spec: EngineSpec, *, strict: bool = False, measure: _Measure = lambda pid: {}) -> SelfTest:
    """`strict` holds every frame to the tolerance, which suits a model that was calibrated on synthetic frames.
    It also sends a scan's largest batch, which a GPU runs on two streams at once.

    To any other they are foreign, and a sound engine strays far on a few. So its median frame is judged, with slack.
    """
    frames, manifest = [image for image, _, _ in labelled_frames(2, _FRAMES, 1, spec.size)], spec.bundle.manifest
    together, singly, costs = _answers(spec, frames, strict, measure)
    expected = singly
    if "fp32" in manifest.graphs:  # A screen has one graph alone.
        with reference_spec(spec.bundle).open() as reference:
            expected = reference.infer(np.stack(frames))
    scale = max(1, float(np.abs(expected.log_odds).mean()) / 2)
    parts = zip(*(np.split(each, len(each) // _FRAMES) for each in (together.logits, together.cam)), strict=True)
    errors = np.array([_frame_errors(got, expected, scale) for got in (singly, *itertools.starmap(Prediction, parts))])
    if strict:
        return SelfTest(float(errors.max()), TOLERANCES[spec.precision], costs)
    measured = manifest.calibration.log_odds_error.largest if manifest.calibration and spec.precision == "int8" else 0
    limit = _SLACK * TOLERANCES[spec.precision] + 2 * measured / scale
    return SelfTest(float(np.median(errors, axis=1).max()), limit, costs)


def require_self_test(spec: EngineSpec) -> None:
    try:
        failure = self_test(spec).failure
    except EngineError as error:
        failure = str(error)
    if failure:
        raise CheckFailedError(f"{spec} failed its self-test: {failure}")
