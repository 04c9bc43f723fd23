"""What a push costs the program that acquires the frames."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hanet.edge import Bundle, Monitor, PushSource
from hanet.evaluation.synthetic import labelled_frames


def push(bundle: Path, size: int = 480, frames: int = 200, fps: float = 20) -> dict[str, Any]:
    """Median microseconds of a push into a running monitor, against a copy of the frame. They take turns."""
    source, (frame, _, _) = PushSource(), next(labelled_frames(1, 1, 1, size))
    calls: dict[str, Callable[[Any], object]] = {"push_us": source.push, "copy_us": np.ndarray.copy}
    taken: dict[str, list[float]] = {name: [] for name in calls}
    with tempfile.TemporaryDirectory() as study, Monitor(Bundle(bundle), source, study, realtime=True) as monitor:
        next(events := monitor.events())
        for _ in range(frames):
            for name, call in calls.items():
                time.sleep(0.5 / fps)
                start = time.perf_counter()
                call(frame)
                taken[name].append(1e6 * (time.perf_counter() - start))
        source.close()
        *_, summary = events
    medians = {name: round(statistics.median(each), 1) for name, each in taken.items()}
    return medians | {
        "times": round(medians["push_us"] / medians["copy_us"], 2),
        **summary.model_dump(include={"counts"}),
    }
