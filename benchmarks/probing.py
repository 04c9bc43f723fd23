"""`doctor --self-test`: a small engine in each backend and precision, built and put through the self-test."""

import math
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from ..calibration.int8 import calibrate
from ..calibration.sampling import MIN_FRAMES
from ..edge import Progress, Source
from ..edge.backends import get_backend
from ..edge.core.errors import first_line
from ..edge.inference.engines import EngineSpec
from ..edge.pipeline.plan import plan_for
from ..evaluation.labels import read_labels
from ..evaluation.synthetic import write_labelled_set
from ..export.probe import SIZE, probe_bundle
from ..release.self_test import self_test
from .monitoring import TimedMonitor
from .power import gpu_megabytes

_PACED_FRAMES, _PERIOD_S = 4, 0.1


def _memory(pid: int) -> dict[str, Any]:
    return {"memory_mb": round(psutil.Process(pid).memory_info().rss / 1e6), "gpu_memory_mb": gpu_megabytes(pid)}


def _paced_ms(spec: EngineSpec, frames: Source) -> float:
    """The worst from frame to event in a short run, of which every frame must be scored."""
    with TimedMonitor(frames, None) as monitor:
        monitor.load([spec], [plan_for(spec)])
        monitor.turn(_PACED_FRAMES, _PERIOD_S)
        return monitor.timing(_PERIOD_S).event_ms.worst


def _try(spec: EngineSpec, row: dict[str, Any], frames: Source, progress: Progress) -> None:
    start = time.perf_counter()
    row |= {"convolutions": spec.built(progress).convolutions, "build_s": round(time.perf_counter() - start, 1)}
    if problem := spec.backend.problem():
        row |= {"result": "built only", "cause": problem}
        return
    row["step"] = "batches"
    tested = self_test(spec, strict=True, measure=_memory)
    row |= tested.costs | {"error": tested.error if math.isfinite(tested.error) else None}
    if tested.failure:
        row["cause"] = tested.failure
        return
    if spec.precision == spec.backend.precisions()[0]:
        row["step"] = "a paced run"
        row["paced_ms"] = _paced_ms(spec, frames)
    row |= {"result": "pass", "step": None}


def probe_backends(backends: Sequence[str], progress: Progress) -> list[dict[str, Any]]:
    """The network is untrained and the frames are synthetic, so the result holds nothing of a patient or a model."""
    rows = []
    with tempfile.TemporaryDirectory(prefix="hanet-self-test-") as scratch:
        bundle = probe_bundle(Path(scratch) / "bundle")
        labels = write_labelled_set(Path(scratch) / "frames", 1, 12, 2, SIZE)
        calibrate(bundle, read_labels(labels), frames=MIN_FRAMES)
        for backend in map(get_backend, backends):
            for precision in backend.precisions():
                rows.append(
                    row := dict[str, Any](backend=backend.name, precision=precision, result="fail", step="build")
                )
                try:
                    _try(EngineSpec(bundle, backend, precision), row, Source(labels.parent / "frames"), progress)
                except Exception as error:  # Whatever goes wrong is what the file is for.
                    row |= {
                        "cause": first_line(error),
                        "traceback": traceback.format_exc().replace(str(Path.home()), "~"),
                    }
                if backend.layer_information:
                    row["inspector"] = backend.layer_information
    return rows
