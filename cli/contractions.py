"""`hanet contractions fit`, `evaluate` and `detect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..calibration.threshold import check_sensitivity
from ..contractions.detection import detect
from ..contractions.detector import Detector
from ..contractions.evaluation import evaluate, headline_models
from ..contractions.examples import read_examples
from ..contractions.protocol import PAPER_RUNS, TARGETS, fit_detector
from ..edge import HanetError, Reading, Source
from ..edge.core.errors import counted
from ..edge.core.files import refuse_existing, refuse_occupied, write_atomically
from ..edge.study.reading_time import duration
from .command import Group, command
from .options import CropBox, Fps, FrameNumbers, NewFolder, Recordings, Sensitivity, reading_options
from .terminal import Terminal

ContractionLabels = Annotated[
    Path, Option(help="A CSV of recording and frame or time, where each contraction is most closed.")
]


def _recording_options(fps: Fps = 2.0, crop: CropBox = None) -> Reading:
    return reading_options(fps, crop)


_Recording = Annotated[Reading, Group(_recording_options)]


@command("hanet contractions fit a.mp4 b.mp4 c.mp4 --labels contractions.csv --out detector.json")
def fit_command(
    terminal: Terminal,
    recordings: Recordings,
    labels: ContractionLabels,
    out: Annotated[Path, Option(help="The new detector's JSON file.")],
    reading: _Recording,
    sensitivity: Sensitivity = TARGETS[0],
    frame_numbers: FrameNumbers = None,
) -> None:
    """Fit a detector at the operating point that reaches a sensitivity with the least reading."""
    check_sensitivity(sensitivity)
    refuse_existing(out)
    examples = read_examples(recordings, labels, reading, terminal, frame_numbers)
    detector = fit_detector(examples, sensitivity, reading.fps)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, detector.model_dump_json().encode(), public=True)
    point, stage = detector.point, detector.training.stage
    warnings = ["synthetic recordings", *examples.warnings] if examples.synthetic else list(examples.warnings)
    if point.sensitivity < sensitivity - 1e-9:
        warnings.append(f"{sensitivity:.0%} is out of reach: the threshold stage loses more than that allows")
    terminal.warn(warnings)
    terminal.say(
        f"Stage {stage}, then {point.model} >= {point.threshold:.3f}: {point.sensitivity:.1%} of the contractions for "
        f"{duration(point.reading_s)} of reading, on the videos that chose it. Wrote {out}."
    )
    terminal.result(
        {"detector": str(out), "stage": stage.model_dump(), "point": point.model_dump(), "warnings": warnings}
    )


@command("hanet contractions evaluate a.mp4 b.mp4 c.mp4 --labels contractions.csv --out results")
def evaluate_command(
    terminal: Terminal,
    recordings: Recordings,
    labels: ContractionLabels,
    out: NewFolder,
    reading: _Recording,
    runs: Annotated[int, Option(help="Of the paper's protocol.")] = PAPER_RUNS,
    frame_numbers: FrameNumbers = None,
) -> None:
    """Measure all 256 classifiers, by the paper's protocol and split by video."""
    if not 1 <= runs <= 1000:
        raise HanetError(f"--runs is {runs}; expected 1 to 1000")
    refuse_occupied(out)
    examples = read_examples(recordings, labels, reading, terminal, frame_numbers)
    result = evaluate(examples, out, runs, terminal)
    terminal.warn(["synthetic recordings", *result["warnings"]] if result["synthetic"] else result["warnings"])
    rows = [
        [model, *(f"{result[way]['auc'][model]:.4f}" for way in ("paper", "by_video"))]
        for model in headline_models(result)
    ]
    terminal.table(["AUC", "the paper's protocol", "by video"], rows)
    terminal.say(f"Stage {result['stage']['rule']}. Reading every frame takes {duration(result['manual_s'])}.")
    for point in result["by_video"]["held_out_points"]:
        terminal.say(
            f"Chosen for {point['wanted_sensitivity']:.0%} on other videos: "
            f"{point['found']} of {result['contractions']} "
            f"found in {point['flagged']} frames, {duration(point['reading_s'])}."
        )
    terminal.say(f"Report: {out / 'index.html'}")
    terminal.result(result)


@command("hanet contractions detect detector.json exam.mp4 --out found")
def detect_command(
    terminal: Terminal,
    detector: Annotated[Path, Argument(help="From `hanet contractions fit`.")],
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="One recording, in one or several parts.")],
    out: NewFolder,
    reading: _Recording,
) -> int:
    """List a recording's contractions, each with a strip of its nine frames."""
    result = detect(Detector.load(detector), Source(*sources), out, reading, terminal)
    terminal.warn(result["warnings"])
    if found := result["contractions"]:
        terminal.table(
            ["frame", "time", "score", "strip"],
            [[c["index"], duration(c["time_s"]), f"{c['score']:.2f}", c["strip"]] for c in found],
        )
    terminal.say(f"Found {counted(len(found), 'contraction')}, or {result['rate_per_minute']:.2f} a minute.")
    terminal.say(f"Report: {out / 'index.html'}")
    terminal.result(result)
    return 3 if result["unreadable_frames"] else 0
