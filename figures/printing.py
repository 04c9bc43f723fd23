"""How long a report takes as a PDF, and how that grows with its findings."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hanet.edge import FindingEvent, FrameEvent, Source, StartEvent, Study
from hanet.edge.imaging.frames import Image
from hanet.edge.pipeline.tally import Tally
from hanet.edge.report.writing import write_report
from hanet.edge.study.changes import DecisionChange, store_change
from hanet.edge.study.database import NEIGHBOURS, Entry, entries
from hanet.edge.study.pictures import KeyFrame, Picture

_EACH = 2 * NEIGHBOURS + 1
_PICTURES = 2000


def _flagged_study(folder: Path, images: Sequence[Image], findings: int) -> Study:
    """Each finding is one flag between its neighbours, with a random score and heat map."""
    study, chance = Study.create(folder, "Benchmark"), np.random.default_rng(0)
    engine: dict[str, Any] = dict.fromkeys(("model", "backend", "precision", "device"), "none")
    news = entries(
        [StartEvent(mode="scan", threshold=0.5, fps=2, prefilter=False, frames=None, hashes={}, warnings=[], **engine)]
    )
    for index in range(findings * _EACH):
        number, flagged, image = index // _EACH + 1, index % _EACH == NEIGHBOURS, images[index % len(images)]
        score, at = chance.uniform(0.5, 1) if flagged else 0.1, index / 2
        frame = FrameEvent(
            index=index, time_s=at, name=None, status="scored", score=score, flagged=flagged, latency_ms=1
        )
        if flagged:
            place: dict[str, Any] = dict.fromkeys(("first_index", "last_index", "peak_index"), index)
            found = FindingEvent(
                id=number, state="closed", first_time_s=at, last_time_s=at, flags=1, peak_score=score, **place
            )
            key = KeyFrame(number, index, image, chance.random((7, 7), np.float32) ** 4)
            news += [Entry(frame, study.created, [key]), *entries([found])]
        else:
            news.append(Entry(frame, study.created, frames=[Picture(index, image)]))
    study.append([*news, *entries([Tally(0).summary("end").model_copy(update={"frames": findings * _EACH})])])
    study.close()
    return study


def _confirm_all(study: Study, findings: int) -> None:
    for number in range(1, findings + 1):
        index = (number - 1) * _EACH + NEIGHBOURS
        made = DecisionChange(
            key=str(number), made=1, subject=number, value="confirmed", frame_index=index, last_index=index
        )
        store_change(study, made)


def _timed(study: Study) -> dict[str, float]:
    began, cpu = time.perf_counter(), time.process_time()
    write_report(study, page := study.path.with_name("report.html"), pdf=True)
    return {
        "s": round(time.perf_counter() - began, 1),
        "cpu_s": round(time.process_time() - cpu, 1),
        "pdf_mb": round(page.with_suffix(".pdf").stat().st_size / 1e6, 1),
    }


def pdf(frames: Path, findings: str = "375,750,1500") -> dict[str, Any]:
    """Seconds for the whole report with its PDF, at each number of findings. FRAMES is any source of square frames."""
    sizes, taken = [int(size) for size in findings.split(",")], {}
    captures = zip(range(min(max(sizes) * _EACH, _PICTURES)), Source(frames).captures(), strict=False)
    images = [capture.image for _, capture in captures if capture.image is not None]
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            unreviewed = _timed(study := _flagged_study(Path(scratch) / "study", images, size))
            _confirm_all(study, size)
            taken[size] = {"unreviewed": unreviewed, "confirmed": _timed(study)}
    return {"frame_side": len(images[0]), "findings": taken}
