"""What surrounds the engine: a scan against the bare engine and bare decoding, and the time to a first score."""

import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
import simplejpeg

from hanet.edge import Bundle, Progress, choose_engine
from hanet.edge.backends import runtimes
from hanet.edge.backends.base import MAX_BATCH, Engine
from hanet.edge.backends.openvino import OpenVinoBackend
from hanet.edge.core.lazy import onnx
from hanet.edge.core.progress import SILENT
from hanet.edge.imaging.frames import Floats, Image
from hanet.edge.inference.engines import EngineSpec, frame_seconds, median_latencies
from hanet.evaluation.synthetic import SyntheticStudy, write_video

_SIZE = 480
_FREE = f"from {__name__} import scan_for_free; scan_for_free()"
_IMPORT = "import torch, timm; print()"
_DECODE = """
import sys, time, av
start = time.perf_counter()
with av.open(sys.argv[1]) as container:
    frames = sum(1 for frame in container.decode(video=0) if frame.to_ndarray(format="rgb24").size)
print(frames / (time.perf_counter() - start))
"""


class _FreeEngine(Engine):
    max_batch = MAX_BATCH

    def _run(self, batch: Image) -> tuple[Floats, Floats]:
        return np.tile([20.0, 0.0], (len(batch), 1)), np.zeros((len(batch), *(self.size // 8,) * 2), np.float32)


class _FreeSpec(EngineSpec):
    def open(self, progress: Progress = SILENT) -> Engine:
        return _FreeEngine(self.size)


def scan_for_free() -> None:
    """The `hanet` command, whose engine's process answers without computing. All else is as it always is."""
    with patch("hanet.edge.pipeline.plan.choose_engine", lambda *request: _FreeSpec(**vars(choose_engine(*request)))):
        runpy.run_module("hanet.cli", run_name="__main__")


class _Scan(NamedTuple):
    first_score_s: float
    rate: float
    """Frames a second, once it has started."""
    cpu_ms: tuple[float, float]
    """For a frame: in the command's own process, and in its engine's."""


def _scan(python: list[str], bundle: Path, video: Path, precision: str, backend: str = "auto") -> _Scan:
    """A whole `hanet scan --json`."""
    with tempfile.TemporaryDirectory() as study:
        options = "--out", study, "--precision", precision, "--backend", backend, "--no-prefilter", "--json"
        command, launched = [sys.executable, *python, "scan", str(bundle), str(video), *options], time.perf_counter()
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            lines = (line for line in run.stdout if line.startswith((b'{"type":"start', b'{"type":"frame')))
            next(lines)
            times, processes, used = [time.perf_counter()], (run, *run.children()), []
            for number, _ in enumerate(lines):
                times.append(time.perf_counter())
                with suppress(psutil.Error):  # The engine's process ends before the last events are shown.
                    used += [] if number % 64 else [[number, *(sum(each.cpu_times()[:2]) for each in processes)]]
    frames, own, engine = np.ptp(used, axis=0)[:3] if len(used) > 1 else (1, 0, 0)
    rate = (len(times) - 1) / (times[-1] - times[0])
    return _Scan(times[1] - launched, rate, (1000 * own / frames, 1000 * engine / frames))


def _by_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    taken = [[measure() for measure in measures.values()] for _ in range(rounds)]
    return {
        name: round(statistics.median(values), 2)
        for name, values in zip(measures, zip(*taken, strict=True), strict=True)
    }


def _video(folder: str, frames: int) -> Path:
    """A synthetic recording. Rendering is slow, so a long one repeats itself."""
    study = SyntheticStudy(1, frames, size=_SIZE, ulcer_every=0)
    rendered = [study.render(shot, index) for index, shot in enumerate(study.shots[:150])]
    write_video(path := Path(folder) / f"{frames}.mp4", (rendered[index % 150] for index in range(frames)))
    return path


def free_engine(bundle: Path, video: Path | None = None, rounds: int = 5) -> dict[str, Any]:
    """Frames a second of `scan` with an engine that costs and flags nothing, against PyAV alone decoding to RGB."""
    with tempfile.TemporaryDirectory() as scratch:
        timed = video or _video(scratch, 1500)
        rates = _by_turns(
            {
                "pyav": lambda: float(subprocess.check_output([sys.executable, "-c", _DECODE, timed])),
                "scan": lambda: _scan(["-c", _FREE], bundle, timed, "fp32").rate,
            },
            rounds,
        )
    return {**rates, "share": round(rates["scan"] / rates["pyav"], 3)}


def _throughput_mode(spec: EngineSpec, frames: int) -> Callable[[], float]:
    """OpenVINO alone on the same graph, as its own benchmark_app runs it: frames a second on one ready input."""
    openvino, model = runtimes.openvino(), OpenVinoBackend().adapted(onnx.load(spec.bundle.graph_path(spec.precision)))
    compiled = OpenVinoBackend().compiled(model.SerializeToString(), {"PERFORMANCE_HINT": "THROUGHPUT"})
    queue = openvino.AsyncInferQueue(compiled)

    def rate() -> float:
        start = time.perf_counter()
        for _ in range(frames):
            queue.start_async()
        queue.wait_all()
        return frames / (time.perf_counter() - start)

    return rate


def scan_rate(
    bundle: Path,
    precision: str = "int8",
    frames: int = 96,
    rounds: int = 5,
    source: Path | None = None,
    backend: str = "auto",
) -> dict[str, Any]:
    """Frames a second of `scan`, against the bare engine: one frame at a time, in batches, and in throughput mode."""
    spec = choose_engine(Bundle(bundle), backend, precision)
    with tempfile.TemporaryDirectory() as scratch, spec.open() as engine:
        timed, rows = source or _video(scratch, frames), min(engine.max_batch, frames)
        batch = np.random.default_rng(0).integers(0, 256, (rows, engine.size, engine.size, 3), np.uint8)
        engine.infer(batch)

        def bare(rows: int, total: int) -> float:
            start = time.perf_counter()
            for _ in range(total // rows):
                engine.infer(batch[:rows])
            return total // rows * rows / (time.perf_counter() - start)

        alone = {"one_at_a_time": lambda: bare(1, 16), "in_batches": lambda: bare(rows, frames)}
        if isinstance(spec.backend, OpenVinoBackend):
            alone["throughput_mode"] = _throughput_mode(spec, frames)
        scan = {"scan": lambda: _scan(["-m", "hanet.cli"], bundle, timed, precision, spec.backend.name).rate}
        rates = _by_turns(alone | scan, rounds)
    return {**rates, "share": round(rates["scan"] / max(rates[name] for name in alone), 3)}


def pipeline_cost(bundle: Path, frames: Path, precision: str = "int8", rounds: int = 5) -> dict[str, Any]:
    """A scan's processor time for a frame of a folder of JPEG files, but for the network and decoding."""
    files = [file.read_bytes() for file in sorted(frames.glob("*.jpg"))[:500]]

    def decoding() -> float:
        start = time.process_time()
        for content in files:
            simplejpeg.decode_jpeg(content)
        return 1000 * (time.process_time() - start) / len(files)

    ms = _by_turns(
        {
            "decoding_ms": decoding,
            "own_process_ms": lambda: _scan(["-m", "hanet.cli"], bundle, frames, precision).cpu_ms[0],
            "free_engine_ms": lambda: _scan(["-c", _FREE], bundle, frames, precision).cpu_ms[1],
        },
        rounds,
    )
    rest = ms["own_process_ms"] + ms["free_engine_ms"] - ms["decoding_ms"]
    return {**ms, "rest_ms": round(rest, 2), "in_decodings": round(rest / max(ms["decoding_ms"], 0.01), 2)}


def against_pytorch(
    bundle: Path, other: Path, source: Path, precision: str = "int8", rounds: int = 3, student: Path | None = None
) -> dict[str, Any]:
    """Frames a second of a `scan` with one bundle, against another's network in PyTorch, and a student's `scan`."""
    from hanet.export.eager import EagerEngine

    def scan(each: Path) -> float:
        return _scan(["-m", "hanet.cli"], each, source, precision).rate

    eager = EagerEngine(Bundle(other))
    measures: dict[str, Callable[[], float]]
    measures = {"pytorch": lambda: 1 / median_latencies([eager], 5)[0], "scan": partial(scan, bundle)}
    rates = _by_turns(measures | ({"student": partial(scan, student)} if student else {}), rounds)
    ratios = {"times_the_student": round(rates["scan"] / rates["student"], 2)} if student else {}
    return {**rates, "times": round(rates["scan"] / rates["pytorch"], 1), **ratios}


def combined(
    bundle: Path, source: Path, precision: str = "int8", frames: int = 512, rounds: int = 15
) -> dict[str, Any]:
    """Milliseconds a frame of a scan with several models, against their bare engines and the first one's pipeline."""
    (first, *others), batches = Bundle(bundle).models, max(frames // 16, 1)

    def scan(each: Path) -> float:
        return 1000 / _scan(["-m", "hanet.cli"], each, source, precision).rate

    def bare(model: Bundle) -> float:
        with choose_engine(model, precision=precision).open() as engine:
            return 1000 * statistics.mean(frame_seconds(engine, 16) for _ in range(batches))

    measures = {"together_ms": partial(scan, bundle), "first_alone_ms": partial(scan, first.path)}
    engines = {f"{each.path.name}_engine_ms": partial(bare, each) for each in others}
    taken = [_by_turns(measures | engines, 1) for _ in range(rounds)]
    # A machine's pace drifts by more than the difference, so each round gives a ratio of its own.
    ratios = sorted(
        round(ms["together_ms"] / sum(ms[name] for name in ("first_alone_ms", *engines)), 3) for ms in taken
    )
    medians = {name: statistics.median(ms[name] for ms in taken) for name in taken[0]}
    return {**medians, "times": statistics.median(ratios), "ratios": ratios}


def first_score(bundle: Path, precision: str = "int8", rounds: int = 5) -> dict[str, Any]:
    """Seconds from launching `scan` to its first score, against a script that only imports torch and timm."""

    def imported() -> float:
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-uc", _IMPORT], stdout=subprocess.PIPE) as run:
            assert run.stdout is not None
            run.stdout.readline()
            return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as scratch:
        video = _video(scratch, 1)
        first = {"first_score_s": lambda: _scan(["-m", "hanet.cli"], bundle, video, precision).first_score_s}
        seconds = _by_turns(first | {"import_torch_and_timm_s": imported}, rounds)
    return {**seconds, "ratio": round(seconds["first_score_s"] / seconds["import_torch_and_timm_s"], 2)}
