"""The self-test: an engine, loaded as a run loads it, against the FP32 reference on synthetic frames.

It finds a broken engine. What a sound one loses is the gate's job.
"""

import statistics
from contextlib import closing
from dataclasses import dataclass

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


@dataclass(frozen=True)
class SelfTest:
    error: float
    limit: float
    frame_ms: float

    @property
    def failure(self) -> str | None:
        return None if self.error <= self.limit else f"its error is {self.error:.2g}, and the limit is {self.limit:.2g}"


def _answers(spec: EngineSpec, frames: list[Image]) -> tuple[Prediction, Prediction, float]:
    """To the frames in one batch, and one at a time; and the median seconds that one took."""
    with closing(Worker(spec)) as worker:
        if not worker.ready(LOAD_TIMEOUT_S):
            raise EngineError("it did not load")
        together, alone, seconds = worker.submit(frames, LOAD_TIMEOUT_S)(), [], []
        for frame in frames:
            alone.append(worker.submit([frame], LOAD_TIMEOUT_S)())
            seconds.append(worker.engine_s)
    singly = Prediction(np.concatenate([each.logits for each in alone]), np.concatenate([each.cam for each in alone]))
    return together, singly, statistics.median(seconds)


def _frame_errors(got: Prediction, expected: Prediction, scale: float) -> Floats:
    """Of each frame, in its log odds; or that of all the heat maps together, if it is larger."""
    in_heat_maps = np.sqrt(np.mean((got.cam - expected.cam) ** 2)) / max(scale, expected.cam.std())
    return np.asarray(np.maximum(np.abs(got.log_odds - expected.log_odds) / scale, in_heat_maps))


def self_test(spec: EngineSpec, *, strict: bool = False) -> SelfTest:
    """`strict` holds every frame to the tolerance, which suits a model that was calibrated on synthetic frames.

    To any other they are foreign, and a sound engine strays far on a few. So its median frame is judged, with slack.
    """
    frames, manifest = [image for image, _, _ in labelled_frames(2, _FRAMES, 1, spec.size)], spec.bundle.manifest
    together, singly, frame_s = _answers(spec, frames)
    expected = together
    if "fp32" in manifest.graphs:  # A screen has one graph alone.
        with reference_spec(spec.bundle).open() as reference:
            expected = reference.infer(np.stack(frames))
    scale = max(1, float(np.abs(expected.log_odds).mean()) / 2)
    errors = np.array([_frame_errors(got, expected, scale) for got in (together, singly)])
    if strict:
        return SelfTest(float(errors.max()), TOLERANCES[spec.precision], 1000 * frame_s)
    measured = manifest.calibration.log_odds_error.largest if manifest.calibration and spec.precision == "int8" else 0
    limit = _SLACK * TOLERANCES[spec.precision] + 2 * measured / scale
    return SelfTest(float(np.median(errors, axis=1).max()), limit, 1000 * frame_s)


def require_self_test(spec: EngineSpec) -> None:
    try:
        failure = self_test(spec).failure
    except EngineError as error:
        failure = str(error)
    if failure:
        raise CheckFailedError(f"{spec} failed its self-test: {failure}")
