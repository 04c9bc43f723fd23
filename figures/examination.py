"""Whole scans of real frames that are put in sequence: what a screen saves, and how long eight hours take."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from hanet.edge import Bundle, choose_engine, prepare
from hanet.edge.core.files import refuse_existing, staged_folder
from hanet.edge.inference.engines import median_latencies
from hanet.edge.inference.screens import screen_for
from hanet.evaluation.labels import read_labels

from .speed import timed_scan


def cascade(bundle: Path, data: Path, larger: Path | None = None, precision: str = "int8") -> dict[str, Any]:
    """Scans with and without the screen, of a set's frames in sequence with one in ten an ulcer.

    No frame recurs within a sequence, so it takes several to show each ulcer frame once. With `larger`, the gain in
    front of that bundle is worked out from its engine's time and the same share of skipped frames.
    """
    opened, random, samples = Bundle(bundle), np.random.default_rng(0), read_labels(data).judged()
    ulcers, normals = ([sample for sample in samples if sample.kind == kind] for kind in ("lesion", "normal"))
    counts, seconds, each = Counter[str](), Counter[bool](), len(normals) // 9
    with tempfile.TemporaryDirectory() as scratch:
        for first in range(0, len(ulcers), each):
            shown = ulcers[first : first + each]
            sequence = [*shown, *(normals[place] for place in random.permutation(len(normals))[: 9 * len(shown)])]
            sequence = [sequence[place] for place in random.permutation(len(sequence))]
            with staged_folder(recording := Path(scratch) / str(first)) as folder:
                for index, sample in enumerate(sequence):
                    (folder / f"{index}{Path(sample.name).suffix}").symlink_to(str(sample.path))
            scans = {screened: timed_scan(opened, recording, precision, screened) for screened in (False, True)}
            seconds.update({screened: round(1000 * scan[0]) for screened, scan in scans.items()})
            for sample, alone, behind in zip(sequence, scans[False][1], scans[True][1], strict=True):
                found = sample.kind == "lesion" and bool(alone.flagged)
                counts.update(frames=1, skipped=behind.status == "skipped", ulcers_flagged=found)
                counts.update(ulcers_lost=found and not behind.flagged)
    share = counts["skipped"] / counts["frames"]
    result = {"assembled": True, **counts, "skipped_share": round(share, 3)}
    result["speedup"] = round(seconds[False] / seconds[True], 2)
    if larger and (screen := screen_for(choose_engine(opened, precision=precision), opened.threshold, None)):
        with screen.engine.open() as small, choose_engine(Bundle(larger), precision=precision).open() as large:
            small_s, large_s = median_latencies([small, large], 15)
        result["worked_out_speedup_of_larger"] = round(large_s / (small_s + (1 - share) * large_s), 2)
    return result


def encode(
    data: Path,
    out: Path,
    frames: int = 57_600,
    size: int | None = None,
    crf: int = 23,
    slices: int = 1,
    ulcer_every: int = 50,
) -> dict[str, Any]:
    """A video of a set's frames over and over, at the encoder's usual quality. Ulcer frames come in runs of 10."""
    import av

    refuse_existing(out)
    samples = read_labels(data).judged()
    side = size or min(samples[0].read().shape[:2])
    normals, ulcers = (
        itertools.cycle(
            [
                av.VideoFrame.from_ndarray(prepare(s.read(), side)).reformat(format="yuv420p")
                for s in samples
                if s.kind == kind
            ]
        )
        for kind in ("normal", "lesion")
    )
    layout = f"slices={slices}:sliced-threads=0"
    with av.open(str(out), "w") as container:
        stream: Any = container.add_stream(
            "libx264", 2, {"preset": "veryfast", "crf": str(crf), "g": "20", "x264-params": layout}
        )
        stream.height, stream.width = side, side
        for index in range(frames):
            frame = next(ulcers if index // 10 % ulcer_every == ulcer_every - 1 else normals)
            frame.pts, frame.time_base = index, Fraction(1, 2)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return {"assembled": True, "frames": frames, "megabytes": round(out.stat().st_size / 1e6)}


def whole_study(bundle: Path, video: Path, out: Path, threshold: float | None = None) -> dict[str, Any]:
    """A `scan` in INT8 from launch to exit: its time, its statuses, and its memory with its engines' as it goes."""
    options = ["--precision", "int8", *(["--threshold", str(threshold)] if threshold else [])]
    command = [sys.executable, "-m", "hanet.cli", "scan", str(bundle), str(video), "--out", str(out), "--json"]
    began, memory = time.perf_counter(), []
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        assert run.stdout is not None
        for number, line in enumerate(run.stdout, 1):
            if not number % 1000:
                family = [process := psutil.Process(run.pid), *process.children()]
                memory.append(round(sum(each.memory_info().rss for each in family) / 1e6))
            last = line
    summary, minutes = json.loads(last), round((time.perf_counter() - began) / 60, 1)
    return {
        "minutes": minutes,
        **{name: summary[name] for name in ("frames", "counts", "flagged", "findings")},
        "memory_mb": {"after_a_tenth": memory[len(memory) // 10], "most": max(memory)} if memory else None,
        "study_mb": round(sum(file.stat().st_size for file in out.iterdir()) / 1e6),
    }
