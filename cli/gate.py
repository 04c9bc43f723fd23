"""`hanet data`, `tune` and `verify`."""

from dataclasses import asdict

import typer

from ..calibration.threshold import DEFAULT_SENSITIVITY, Tuning, tune
from ..edge import Bundle, Crop, HanetError
from ..edge.core.errors import listing
from ..evaluation.gate import Limits
from ..evaluation.label_rows import LabelOptions
from ..evaluation.labels import read_labels
from ..evaluation.record import record_folder, write_record
from ..evaluation.verification import Verification, verify
from .command import command
from .options import (
    BundlePath,
    DataPath,
    Fps,
    Records,
    Sensitivity,
    Target,
    Threshold,
    crop_option,
    label_options,
    limit_options,
    target_options,
)
from .terminal import Terminal

app = typer.Typer()
_MOST_CASES = 30


@command(app, "data", "hanet data labels.csv", labels=label_options)
def data_command(terminal: Terminal, data: DataPath, labels: LabelOptions) -> int:
    """Show what was understood of a labelled set. The images need not be there."""
    read = read_labels(data, labels)
    described = read.describe()
    terminal.say(
        "{ulcer} ulcer, {normal} normal, {other} other (left out of every measurement)".format(**read.counts())
    )
    if read.columns:
        terminal.say("Columns: " + "; ".join(f"{role} from {name}" for role, name in read.columns.items()))
    for note in read.notes:
        terminal.say(note)
    terminal.table(["label", "counts as", "frames"], [row.values() for row in described["labels"]])
    cases = [[case, *counts.values()] for case, counts in described["cases"].items()]
    if cases:
        terminal.table(["case", "ulcer", "normal", "other"], cases[:_MOST_CASES])
    terminal.say(f"{len(cases)} cases" + " (--json lists them all)" * (len(cases) > _MOST_CASES))
    terminal.warn(
        f"{len(described[kind])} {kind}: {listing(described[kind], 3)}"
        for kind in ("missing", "duplicates")
        if described[kind]
    )
    terminal.warn([f"{read.ignored_files} files are not images, and are left out"] * bool(read.ignored_files))
    for problem in described["problems"]:
        terminal.complain(f"{read.name} has {problem}")
    terminal.result(described)
    return HanetError.exit_status if described["problems"] else 0


def show_tuning(terminal: Terminal, tuning: Tuning) -> None:
    terminal.say(
        f"Threshold {tuning.threshold:.4g}: sensitivity {tuning.metrics['sensitivity']}, specificity "
        f"{tuning.metrics['specificity']}, on {tuning.counts['ulcer']} ulcer and "
        f"{tuning.counts['normal']} normal frames. "
        f"That implies {tuning.false_flags_per_hour:.0f} false flags an hour."
    )
    terminal.warn(tuning.warnings)


@command(app, "tune", "hanet tune bundle val.csv --sensitivity 0.9", labels=label_options, crop=crop_option)
def tune_command(
    terminal: Terminal,
    bundle: BundlePath,
    data: DataPath,
    labels: LabelOptions,
    crop: Crop | None,
    sensitivity: Sensitivity = DEFAULT_SENSITIVITY,
    fps: Fps = 2.0,
) -> None:
    """Choose the flag threshold for a wanted sensitivity, on the FP32 reference."""
    opened = Bundle(bundle)
    tuning = tune(opened, read_labels(data, labels), sensitivity=sensitivity, fps=fps, crop=crop, progress=terminal)
    terminal.warn(opened.manifest.warnings)
    show_tuning(terminal, tuning)
    reached = {name: tuning.metrics[name].value for name in ("sensitivity", "specificity")}
    terminal.result(asdict(tuning) | reached | {"synthetic": opened.manifest.synthetic})


def show_verification(terminal: Terminal, gate: Verification) -> None:
    comparison, losses = gate.comparison, gate.comparison.losses
    rows = [
        [
            name,
            *(
                f"{side[name].value:.4f}" if side[name].value is not None else "undefined"
                for side in (comparison.reference, comparison.engine)
            ),
            comparison.difference[name],
        ]
        for name in comparison.reference
    ]
    terminal.table(["", "reference", str(gate.spec), "difference (95% interval)"], rows)
    terminal.say(
        f"Ulcer frames: {losses.ulcers_lost} of {losses.reference_found} lost, "
        f"{losses.ulcers_gained} gained. False flags: "
        f"{losses.false_flags_added} added, {losses.false_flags_removed} removed. Largest score change: "
        f"{losses.largest_score_change:.3f}. Intervals are over {comparison.intervals_over}."
    )
    if lost := gate.lost():
        terminal.say(f"Lost: {listing([gate.frames.samples[place].name for place in lost], 20)}")
    where = f"{gate.spec} on {gate.record.processor}, at the threshold {comparison.threshold:.4g}"
    where += " (synthetic model)" * gate.spec.bundle.manifest.synthetic
    colour = {"pass": "bold green", "fail": "bold red"}.get(gate.verdict, "bold yellow")
    terminal.say(f"{gate.verdict.upper()}: {where}" + "".join(f"\n  {reason}" for reason in comparison.reasons), colour)
    terminal.warn(gate.warnings)


@command(
    app,
    "verify",
    "hanet verify bundle test.csv",
    target=target_options,
    labels=label_options,
    limits=limit_options,
    crop=crop_option,
)
def verify_command(
    terminal: Terminal,
    bundle: BundlePath,
    data: DataPath,
    target: Target,
    labels: LabelOptions,
    limits: Limits,
    crop: Crop | None,
    threshold: Threshold = None,
    records: Records = None,
) -> int:
    """The release gate: an engine against the FP32 reference. `auto` verifies INT8 if the bundle has it."""
    opened, folder = Bundle(bundle), record_folder(bundle, records)
    gate = verify(
        opened,
        read_labels(data, labels),
        **asdict(target),
        threshold=threshold,
        limits=limits,
        crop=crop,
        progress=terminal,
    )
    show_verification(terminal, gate)
    record = write_record(opened, [gate], folder)
    terminal.say(f"Release record: {record['record_html']}")
    terminal.result(gate.describe() | {name: record[name] for name in ("synthetic", "record_html", "record_json")})
    return 0 if gate.verdict == "pass" else 1
