"""`doctor --self-test`: a small engine in each backend and precision, built and put through the self-test."""

import math
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..calibration.int8 import calibrate
from ..calibration.sampling import MIN_FRAMES
from ..edge import Progress
from ..edge.backends import get_backend
from ..edge.core.errors import first_line
from ..edge.inference.engines import EngineSpec
from ..evaluation.labels import read_labels
from ..evaluation.synthetic import write_labelled_set
from ..export.probe import SIZE, probe_bundle
from ..release.self_test import self_test


def _try(spec: EngineSpec, row: dict[str, Any], progress: Progress) -> None:
    start = time.perf_counter()
    row |= {"convolutions": spec.built(progress).convolutions, "build_s": round(time.perf_counter() - start, 1)}
    if problem := spec.backend.problem():
        row |= {"result": "built only", "cause": problem}
        return
    tested = self_test(spec, strict=True)
    row |= {"ms": round(tested.frame_ms, 2), "error": tested.error if math.isfinite(tested.error) else None}
    row |= {"cause": tested.failure} if tested.failure else {"result": "pass"}


def probe_backends(backends: Sequence[str], progress: Progress) -> list[dict[str, Any]]:
    """The network is untrained and the frames are synthetic, so the result holds nothing of a patient or a model."""
    rows = []
    with tempfile.TemporaryDirectory(prefix="hanet-self-test-") as scratch:
        bundle = probe_bundle(Path(scratch) / "bundle")
        calibrate(bundle, read_labels(write_labelled_set(Path(scratch) / "frames", 1, 12, 2, SIZE)), frames=MIN_FRAMES)
        for backend in map(get_backend, backends):
            for precision in backend.precisions():
                rows.append(row := dict[str, Any](backend=backend.name, precision=precision, result="fail"))
                try:
                    _try(EngineSpec(bundle, backend, precision), row, progress)
                except Exception as error:  # Whatever goes wrong is what the file is for.
                    row |= {
                        "cause": first_line(error),
                        "traceback": traceback.format_exc().replace(str(Path.home()), "~"),
                    }
                if backend.layer_information:
                    row["inspector"] = backend.layer_information
    return rows
