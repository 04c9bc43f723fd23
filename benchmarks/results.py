"""What `bench.json` holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError

from ..edge.bundle.manifest import Record, Verdict
from ..edge.core.clock import utc_now
from ..edge.core.errors import HanetError, explained
from ..evaluation.metrics import Estimate

RESULTS = "bench.json"
_MAX_BYTES = 64 << 20
Milliseconds = Annotated[float, Field(ge=0)]


class Latency(Record):
    p50: Milliseconds
    p95: Milliseconds
    p99: Milliseconds
    worst: Milliseconds

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        points = np.percentile(seconds, [50, 95, 99, 100])
        return cls(**{name: round(1000 * point, 3) for name, point in zip(cls.model_fields, points, strict=True)})


class Timing(Record):
    """At one pace: back to back, or at the capsule's rate."""

    frames: int
    engine_ms: Latency
    event_ms: Latency
    stages_ms: dict[str, float]
    """Medians."""
    median_between_ms: tuple[Milliseconds, Milliseconds] | None = None
    """The 95% interval of the median from frame to event, over the turns."""
    watts: float | None = None
    joules_per_frame: float | None = None


class Speed(Record):
    back_to_back: Timing
    paced: Timing
    frames_per_s: float
    batch: int
    startup_s: float
    memory_mb: float
    gpu_memory_mb: float | None = None
    heat: int = 1
    """Numbers the groups of rows that were loaded together. There are several only if memory is short."""


class Accuracy(Record):
    """Measured, on the frames whose hash is `frames_sha256`."""

    data: str
    frames_sha256: str
    threshold: float
    metrics: dict[str, Estimate]
    margin_shift: float | None
    margin_deviation: float | None
    """None for a hand-crafted baseline, which has no FP32 reference."""
    with_prefilter: dict[str, Estimate] | None = None
    skipped_share: float | None = None
    fitted_on: bool = False
    """The bundle was calibrated or tuned on some of these frames or cases."""
    ulcer_frames: int | None = None
    verdict: Verdict | None = None
    """What the gate would make of these scores, by the bundle's criteria. It is not stored in the bundle."""
    reasons: list[str] = Field(default_factory=list)


class Cascade(Record):
    """The screen in front of a row's engine. The row's `speed` is that of the engine alone."""

    screen: str
    screen_ms: float
    scored_share: float
    """Of the frames of the labelled set, audits included."""


class Row(Record):
    model: str
    bundle: str
    size: int
    backend: str
    precision: str
    processor: str = ""
    rival: bool = False
    standing: str = "unverified"
    warnings: list[str] = Field(default_factory=list)
    graph_sha256: str | None = None
    engine_mb: float | None = None
    speed: Speed | None = None
    alone_ms: Latency | None = None
    """For a program that times only itself, as trtexec does."""
    accuracy: Accuracy | None = None
    published: dict[str, float] | None = None
    """The HAnet paper's figures for its own trained model of this name. Never a measurement of this row."""
    error: str | None = None
    role: str | None = None
    """`student` for a model that was made from another, and `resized` for one that `--sizes` exported."""
    cascade: Cascade | None = None
    commands: list[str] = Field(default_factory=list)
    """What to run to get this row."""

    @property
    def title(self) -> str:
        sized = f"{self.model} at {self.size} px" if self.role else self.model
        distilled = self.role == "student" and not self.model.startswith("pruned")
        return f"{sized}, behind its screen" if self.cascade else f"{sized}, student" if distilled else sized

    @property
    def label(self) -> str:
        return f"{self.title}, {self.backend} {self.precision.upper()}"


class Device(Record):
    name: str
    cpu: str
    cores: int
    memory_gb: float
    gpu: str | None
    power_mode: str | None
    power_meter: str | None
    versions: dict[str, str]


class Run(Record):
    device: Device
    time: str = Field(default_factory=utc_now)
    fps: float
    timed_on: str
    deadline_ms: float | None = None
    """The one that was asked for; by default it is one period."""
    rows: list[Row]


class Results(Record):
    format_version: Literal[1] = 1
    runs: list[Run]


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """From result files or their folders. A run that is in several of them counts once."""
    runs: list[Run] = []
    for path in (path / RESULTS if path.is_dir() else path for path in paths):
        if path.stat().st_size > _MAX_BYTES:
            raise HanetError(f"{path} is past the limit of {_MAX_BYTES >> 20} MB for a result file")
        with explained(f"{path} is not a result of this `hanet bench`", ValidationError):
            results = Results.model_validate_json(path.read_bytes(), extra="ignore")
        runs += [run for run in results.runs if run not in runs]
    return runs
