"""The speed of engines, and what the prefilter costs and saves."""

import itertools
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hanet.benchmarks.rivals import NNCF, ONNXRUNTIME, make_rival
from hanet.calibration.sampling import MIN_FRAMES, sample_frames
from hanet.edge import Bundle, FindingEvent, FrameEvent, HanetError, Monitor, Reading, Source, choose_engine
from hanet.edge.backends import backend_names, get_backend
from hanet.edge.core.progress import SILENT
from hanet.edge.imaging.frames import small_copy
from hanet.edge.inference.engines import candidates, median_latencies
from hanet.edge.pipeline.feed import arrivals
from hanet.edge.pipeline.prefilter import Prefilter
from hanet.evaluation.labels import read_labels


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


def paired(bundle: Path, data: Path, rounds: int = 60) -> dict[str, Any]:
    """Our engine's time as a share of its nearest rival's: the median over frames that the two score back to back.

    A shared machine's speed drifts by more between `bench`'s turns than these engines differ.
    """
    opened, ratios = Bundle(bundle), {}
    with tempfile.TemporaryDirectory() as scratch:
        stored = sample_frames(read_labels(data), MIN_FRAMES, opened.manifest.preprocessing, Path(scratch), SILENT)
        for backend, precision, name in (("openvino", "int8", NNCF), ("onnxruntime", "fp32", ONNXRUNTIME)):
            rival = make_rival(name, precision, opened, [frame.load for frame in stored], Path(scratch)).open()
            engines, times = (choose_engine(opened, backend, precision).open(), rival), np.zeros((rounds, 2))
            for number, side in itertools.product(range(rounds), range(2)):
                frame, side = stored[number % len(stored)].load(), (side + number) % 2
                time.sleep(0.1)  # A runtime's threads spin for a while after a frame, and would slow the other.
                start = time.perf_counter()
                engines[side].infer(frame[None])
                times[number, side] = time.perf_counter() - start - engines[side].preparing_s
            ratios[f"{backend} {precision.upper()} against {name}"] = round(
                float(np.median(times[:, 0] / times[:, 1])), 3
            )
    return ratios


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
                rule.skip(small_copy(arrival.frame), arrival.time_s, False)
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
