"""`doctor --self-test`: a small engine in each backend and precision, built, compared with the reference and timed."""

import statistics
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ..calibration.int8 import calibrate
from ..calibration.sampling import MIN_FRAMES
from ..edge import HanetError, Progress
from ..edge.backends import get_backend
from ..edge.backends.base import Prediction
from ..edge.core.errors import first_line
from ..edge.imaging.frames import Image
from ..edge.inference.engines import EngineSpec
from ..edge.inference.supervisor import LOAD_TIMEOUT_S
from ..edge.inference.worker import Worker
from ..evaluation.labels import read_labels
from ..evaluation.scoring import reference_spec
from ..evaluation.synthetic import labelled_frames, write_labelled_set
from ..export.probe import SIZE, probe_bundle

TOLERANCES = {"fp32": 0.001, "fp16": 0.02, "int8": 0.1}
"""Of the error in the heat maps and in the log odds, as a share of the heat maps' deviation."""
_TIMED, _BATCH = 20, 8


def _error(got: Prediction, expected: Prediction) -> float:
    errors = [np.sqrt(np.mean((got.cam - expected.cam) ** 2)), np.abs(got.log_odds - expected.log_odds).max()]
    return float(np.max(errors) / expected.cam.std())


def _try(spec: EngineSpec, frames: list[Image], expected: Prediction, row: dict[str, Any], progress: Progress) -> None:
    start = time.perf_counter()
    row |= {"convolutions": spec.built(progress).convolutions, "build_s": round(time.perf_counter() - start, 1)}
    if problem := spec.backend.problem():
        row |= {"result": "built only", "cause": problem}
        return
    with closing(Worker(spec)) as worker:
        if not worker.ready(LOAD_TIMEOUT_S):
            raise HanetError("it did not load")
        together = worker.submit(frames, LOAD_TIMEOUT_S)()
        alone, seconds = [], []
        for number in range(_TIMED):
            alone.append(worker.submit([frames[number % len(frames)]], LOAD_TIMEOUT_S)())
            seconds.append(worker.engine_s)
    singly = Prediction(
        *(np.concatenate([vars(each)[key] for each in alone[: len(frames)]]) for key in ("logits", "cam"))
    )
    error, limit = float(np.max([_error(together, expected), _error(singly, expected)])), TOLERANCES[spec.precision]
    row |= {"ms": round(1000 * statistics.median(seconds), 2), "error": error if np.isfinite(error) else None}
    row |= {"result": "pass"} if error <= limit else {"cause": f"its error is {error:.2g}, and the limit is {limit}"}


def self_test(backends: Sequence[str], progress: Progress) -> list[dict[str, Any]]:
    """The network is untrained and the frames are synthetic, so the result holds nothing of a patient or a model."""
    rows = []
    with tempfile.TemporaryDirectory(prefix="hanet-self-test-") as scratch:
        bundle = probe_bundle(Path(scratch) / "bundle")
        calibrate(bundle, read_labels(write_labelled_set(Path(scratch) / "frames", 1, 12, 2, SIZE)), frames=MIN_FRAMES)
        frames = [image for image, _, _ in labelled_frames(2, _BATCH, 1, SIZE)]
        with reference_spec(bundle).open() as reference:
            expected = reference.infer(np.stack(frames))
        for backend in map(get_backend, backends):
            for precision in backend.precisions():
                rows.append(row := dict[str, Any](backend=backend.name, precision=precision, result="fail"))
                try:
                    _try(EngineSpec(bundle, backend, precision), frames, expected, row, progress)
                except Exception as error:  # Whatever goes wrong is what the file is for.
                    row |= {
                        "cause": first_line(error),
                        "traceback": traceback.format_exc().replace(str(Path.home()), "~"),
                    }
                if backend.layer_information:
                    row["inspector"] = backend.layer_information
    return rows
