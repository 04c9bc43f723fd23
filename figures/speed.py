"""The speed of engines, and what the prefilter costs and saves."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from hanet.benchmarks.rivals import NNCF, ONNXRUNTIME, make_rival
from hanet.calibration.int8 import DEFAULT_FRAMES
from hanet.calibration.sampling import MIN_FRAMES, StoredFrame, sample_frames
from hanet.edge import Bundle, FindingEvent, FrameEvent, HanetError, Monitor, Reading, Source, choose_engine
from hanet.edge.backends import backend_names, get_backend
from hanet.edge.backends.base import Engine
from hanet.edge.core.progress import SILENT
from hanet.edge.imaging.frames import Floats
from hanet.edge.inference.engines import candidates, median_latencies
from hanet.edge.pipeline.feed import arrivals
from hanet.edge.pipeline.prefilter import Prefilter
from hanet.evaluation.labels import read_labels
from hanet.evaluation.scoring import Frames


def engines(bundle: Path, rounds: int = 15) -> dict[str, Any]:
    """Every usable engine of a bundle at batch 1, taking turns, each against its own backend's FP32."""
    opened = Bundle(bundle)
    usable = (each for each in map(get_backend, backend_names()) if not each.problem() and each.can_load(opened))
    specs = [spec for backend in usable for spec in candidates(opened, backend.name)]
    with ExitStack() as stack:
        seconds = median_latencies([stack.enter_context(spec.open()) for spec in specs], rounds)
    timed = list(zip(specs, seconds, strict=True))
    fp32 = {spec.backend.name: taken for spec, taken in timed if spec.precision == "fp32"}
    return {
        str(spec): {"ms": round(1000 * t, 1), "speedup": round(fp32[spec.backend.name] / t, 2)} for spec, t in timed
    }


def _paired_seconds(engines: Sequence[Engine], frames: Sequence[StoredFrame], rounds: int) -> Floats:
    """Rounds x 2. A shared machine's speed drifts by more between `bench`'s turns than two engines may differ."""
    times = np.zeros((rounds, 2))
    for number, side in itertools.product(range(rounds), range(2)):
        frame, side = frames[number % len(frames)].load(), (side + number) % 2
        time.sleep(0.1)  # A runtime's threads spin for a while after a frame, and would slow the other.
        engines[side].infer(frame[None])
        start = time.perf_counter()
        engines[side].infer(frame[None])
        times[number, side] = time.perf_counter() - start - engines[side].preparing_s
    return times


def paired(bundle: Path, data: Path, rounds: int = 60) -> dict[str, Any]:
    """Our engine's time as a share of its nearest rival's: the median over frames that the two score back to back."""
    opened, ratios = Bundle(bundle), {}
    with tempfile.TemporaryDirectory() as scratch:
        stored = sample_frames(read_labels(data), MIN_FRAMES, opened.manifest.preprocessing, Path(scratch), SILENT)
        for backend, precision, name in (("openvino", "int8", NNCF), ("onnxruntime", "fp32", ONNXRUNTIME)):
            rival = make_rival(name, precision, opened, [frame.load for frame in stored], Path(scratch)).open()
            ours, theirs = _paired_seconds((choose_engine(opened, backend, precision).open(), rival), stored, rounds).T
            ratios[f"{backend} {precision.upper()} against {name}"] = round(float(np.median(ours / theirs)), 3)
    return ratios


def pruned(bundle: Path, original: Path, data: Path, test: Path | None = None, rounds: int = 60) -> dict[str, Any]:
    """A pruned bundle's INT8 engine against NNCF's of its original, which `data` calibrates. `test` gives their AUC."""
    whole, view = Bundle(original), Bundle(bundle).manifest.preprocessing
    with tempfile.TemporaryDirectory() as scratch:
        stored = sample_frames(read_labels(data), DEFAULT_FRAMES, view, Path(scratch), SILENT)
        rival = make_rival(NNCF, "int8", whole, [frame.load for frame in stored], Path(scratch)).open()
        engines = choose_engine(Bundle(bundle), "openvino", "int8").open(), rival
        ours, theirs = 1000 * _paired_seconds(engines, stored, rounds).T
    result = {"ms": np.median(ours), "nncf_ms": np.median(theirs), "times": np.median(theirs / ours)}
    if test:
        frames = Frames(read_labels(test), view, SILENT)
        for name, engine in zip(("auc", "nncf_auc"), engines, strict=True):
            result[name] = roc_auc_score(frames.truth, frames.log_odds(engine, "", SILENT))
    return {name: round(float(value), 4) for name, value in result.items()}


def timed_scan(
    bundle: Bundle, recording: Path, precision: str, filtered: bool
) -> tuple[float, list[FrameEvent], list[range]]:
    """The seconds that it took, its frames, and the frames of each finding."""
    with tempfile.TemporaryDirectory() as study:
        monitor = Monitor(bundle, Source(recording), study, realtime=False, precision=precision, prefilter=filtered)
        start = time.perf_counter()
        events = list(monitor.events())
        seconds = time.perf_counter() - start
    closed = [event for event in events if isinstance(event, FindingEvent) and event.state == "closed"]
    frames = [event for event in events if isinstance(event, FrameEvent)]
    return seconds, frames, [range(finding.first_index, finding.last_index + 1) for finding in closed]


def prefilter(bundle: Path, recording: Path, precision: str = "int8") -> dict[str, Any]:
    """A fitted prefilter's time for a frame against the engine's, and a scan with it against one without."""
    opened = Bundle(bundle)
    fitted, preprocessing = opened.manifest.prefilter, opened.manifest.preprocessing
    if fitted is None:
        raise HanetError(f"{bundle} has no prefilter: run `hanet prefilter fit`")
    rule = Prefilter(fitted.limits, fitted.threshold, 0.5, preprocessing.mask_share)
    own, inference = [], []
    with choose_engine(opened, precision=precision).open() as engine:
        for arrival in itertools.islice(arrivals(Source(recording), Reading(), preprocessing), 40):
            if arrival.frame is not None:
                start = time.perf_counter()
                rule.skip(preprocessing.small_copy(arrival.frame), arrival.time_s, False)
                decided = time.perf_counter()
                rule.observe(float(engine.infer(arrival.frame[None]).scores[0]))
                own.append(decided - start)
                inference.append(time.perf_counter() - decided)
    (whole_s, every, findings), (filtered_s, some, _) = (
        timed_scan(opened, recording, precision, on) for on in (False, True)
    )
    scored = [frame.time_s for frame in some if frame.status == "scored"]
    skipped = sum(frame.status == "skipped" for frame in some) / len(some)
    return {
        "prefilter_ms": round(1000 * statistics.median(own), 3),
        "engine_ms": round(1000 * statistics.median(inference), 1),
        "share_of_engine_time": round(statistics.median(own) / statistics.median(inference), 4),
        "frames": len(some),
        "skipped_share": round(skipped, 3),
        "scan_speedup": round(whole_s / filtered_s, 2),
        "proportional_speedup": round(1 / (1 - skipped), 2),
        "findings": len(findings),
        "findings_lost": sum(not any(some[index].flagged for index in finding) for finding in findings),
        "flags": sum(bool(frame.flagged) for frame in every),
        "flags_lost": sum(bool(a.flagged) and not b.flagged for a, b in zip(every, some, strict=True)),
        "longest_gap_s": max((later - earlier for earlier, later in itertools.pairwise(scored)), default=0),
    }
