"""`contractions detect`: a recording's contractions, each with a strip of its nine frames."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..edge import HanetError, Progress, Reading, Source
from ..edge.core.files import staged_folder
from ..edge.imaging.descriptors import WINDOW
from ..edge.imaging.frames import Image, encode_jpeg, masked, resize
from ..edge.pipeline.feed import arrivals
from ..edge.rendering.pages import render
from ..edge.study.reading_time import duration
from .detector import Detector
from .features import REACH, VIEW, Windows, read_descriptors

_STRIP_HEIGHT = 160


@dataclass(frozen=True)
class Contraction:
    index: int
    """The centre of its highest-scoring window."""
    score: float
    first_index: int
    last_index: int


def merge(centres: Sequence[int], scores: Sequence[float]) -> list[Contraction]:
    """Flagged windows are one contraction while each holds the centre of the one before."""
    runs: list[list[tuple[int, float]]] = []
    for centre, score in zip(centres, scores, strict=True):
        if not runs or centre - runs[-1][-1][0] > REACH:
            runs.append([])
        runs[-1].append((centre, score))
    # Of equal scores, the middle one is the likeliest centre.
    peaks = [[pair for pair in run if pair[1] == max(score for _, score in run)] for run in runs]
    return [Contraction(*peak[len(peak) // 2], run[0][0], run[-1][0]) for run, peak in zip(runs, peaks, strict=True)]


def _strips(source: Source, reading: Reading, centres: Sequence[int]) -> Iterator[bytes]:
    ends = {centre + REACH for centre in centres}
    recent: deque[Image] = deque(maxlen=WINDOW)
    for arrival in arrivals(source, reading, VIEW) if ends else ():
        if arrival.frame is not None:
            recent.append(arrival.frame)
        if arrival.index in ends:
            yield encode_jpeg(np.hstack([resize(masked(frame, VIEW.mask_diameter), _STRIP_HEIGHT) for frame in recent]))


def detect(detector: Detector, source: Source, out: Path, reading: Reading, progress: Progress) -> dict[str, Any]:
    """Write `contractions.json`, `index.html` and the strips to a new folder."""
    name = ", ".join(source.labels)
    if source.live:
        raise HanetError(f"{name} is a live source, and the contraction detector reads recordings")
    with staged_folder(out) as folder:
        descriptors = read_descriptors(source, reading, progress)
        windows, missing = Windows.over(descriptors), int(np.isnan(descriptors[:, 0]).sum())
        if not len(windows):
            raise HanetError(
                f"{name} has no {WINDOW} readable frames in a row, which a contraction takes: "
                f"it has {len(descriptors)} frames, {missing} of them blank or unreadable"
            )
        places, scores = detector.training.flagged(windows, detector.point)
        found = merge(windows.centres[places].tolist(), scores.tolist())
        strips = list(progress.track(_strips(source, reading, [c.index for c in found]), "Cutting strips", len(found)))
        listed = [asdict(c) | {"time_s": c.index / reading.fps, "strip": f"strip-{c.index:06}.jpg"} for c in found]
        warnings = ["the detector was fitted on synthetic recordings"] if detector.synthetic else []
        warnings += source.warnings(reading.fps)
        if detector.fps != reading.fps:
            warnings.append(
                f"the detector was fitted at {detector.fps:g} frames a second, and this is read at {reading.fps:g}"
            )
        if missing:
            warnings.append(
                f"{missing} frames are blank or unreadable; the {REACH} on either side are not examined either"
            )
        result = {
            "recording": name,
            "frames": len(descriptors),
            "examined_frames": len(windows),
            "unreadable_frames": missing,
            "rate_per_minute": len(found) / (len(windows) / reading.fps / 60),
            "warnings": warnings,
            "contractions": listed,
        }
        for contraction, strip in zip(listed, strips, strict=True):
            (folder / str(contraction["strip"])).write_bytes(strip)
        (folder / "contractions.json").write_text(json.dumps(result, indent=1))
        (folder / "index.html").write_bytes(
            render("hanet.contractions", "detection.html", result=result, strips=strips, duration=duration)
        )
    return result
