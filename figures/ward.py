"""A ward under load: whether every bed's frames are scored in time, and what each bed costs in memory."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from hanet.edge import Bundle, FrameEvent, Monitor, Source
from hanet.edge.core.progress import SILENT
from hanet.edge.inference.policy import Policy
from hanet.edge.ward.config import BedConfig, WardConfig
from hanet.edge.ward.ward import Ward
from hanet.evaluation.labels import read_labels


def _recording(folder: Path, paths: list[Path], frames: int, seed: int) -> Path:
    folder.mkdir()
    for index, place in enumerate(np.random.default_rng(seed).integers(len(paths), size=frames)):
        (folder / f"{index}{paths[place].suffix}").symlink_to(paths[place])
    return folder


def _scanned(bundle: Path, recording: Path, out: Path) -> dict[str | None, float | None]:
    events = Monitor(Bundle(bundle), Source(recording), out, realtime=False, precision="int8", prefilter=False).events()
    return {event.checksum: event.score for event in events if isinstance(event, FrameEvent)}


def ward(bundle: Path, data: Path, beds: int = 16, minutes: float = 10) -> dict[str, Any]:
    """Each bed replays a draw of its own from a set's frames, at 2 a second in INT8. A `scan` checks each score."""
    paths, frames = [sample.path for sample in read_labels(data).samples if sample.path], round(120 * minutes)
    seen: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    memory, engines, ended = [], 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        lines = [
            f"bundle = {json.dumps(str(bundle.resolve()))}",
            'studies = "studies"',
            'precision = "int8"',
            "prefilter = false",
        ]
        for number in range(beds):
            source = _recording(folder / f"bed-{number}", paths, frames, number)
            lines += ["[[beds]]", f'name = "{source.name}"', f'source = "{source.name}"']
        (folder / "ward.toml").write_text("\n".join(lines))
        command = [sys.executable, "-m", "hanet.cli", "ward", str(folder / "ward.toml"), "--port", "0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdout is not None
            for event in map(json.loads, run.stdout):
                if event["type"] == "frame":
                    seen[event["bed"]].append(event)
                    if event["bed"] == "bed-0" and event["index"] % 20 == min(10, frames - 1):
                        family = [process := psutil.Process(run.pid), *process.children()]
                        memory.append([each.memory_info().rss / 1e6 for each in family])
                        engines = max(engines, len(family) - 1)
                elif event["type"] == "summary" and (ended := ended + 1) == beds:
                    run.terminate()
        (every := folder / "every").mkdir()
        for number, path in enumerate(paths):
            (every / f"{number}{path.suffix}").symlink_to(path)
        scores = _scanned(bundle, every, folder / "scan")
    events = [event for each in seen.values() for event in each]
    latencies = [event["latency_ms"] for event in events]
    return {
        "assembled": True,
        "beds": len(seen),
        "statuses": Counter(event["status"] for event in events),
        "late": sum(latency > 500 for latency in latencies),
        "latency_ms": dict(
            zip(("p50", "p99", "max"), np.percentile(latencies, [50, 99, 100]).round().tolist(), strict=True)
        ),
        "scores_unlike_scan": sum(e["status"] == "scored" and e["score"] != scores[e["checksum"]] for e in events),
        "engines": engines,
        "memory_mb": {
            "ward": round(max(each[0] for each in memory)),
            "engines": round(max(sum(each[1:]) for each in memory)),
        },
    }


def examinations(bundle: Path, data: Path, count: int = 300, frames: int = 10) -> dict[str, Any]:
    """One watched bed's examinations in turn, each of a few of a set's frames. Memory is the ward's own process's."""
    paths, memory = [sample.path for sample in read_labels(data).samples if sample.path], {}
    with tempfile.TemporaryDirectory() as scratch:
        (inbox := Path(scratch) / "inbox").mkdir()
        beds = [BedConfig(name="bed", source=str(inbox), watch=True, start=False)]
        config = WardConfig(bundle=bundle, studies=Path(scratch) / "studies", beds=beds)
        with Ward(config, Policy(), None, lambda bed, event: None, SILENT) as running:
            bed = running.beds["bed"]
            for number in range(1, count + 1):
                bed.start(f"patient {number}")
                received = _recording(inbox / str(number), paths, frames, number)
                bed.end(bed.status()["examination"]["study"])
                shutil.rmtree(received)
                if number % max(1, count // 6) == 0:
                    memory[number] = psutil.Process().memory_info().rss >> 20
    return {"memory_mb_after": memory, "lost_frames": bed.lost_frames}
