"""`hanet optimise`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..calibration.parts import Given
from ..edge import Bundle
from ..edge.core.machine import keep_freed_memory
from ..optimisation.optimise import DEFAULT_MINUTES, Optimised, optimise
from .command import command
from .gate import show_comparison, show_verdict
from .options import BundlePath, Criteria, CropOption, Labels, Records
from .terminal import Terminal


def _show_candidates(terminal: Terminal, done: Optimised) -> None:
    rows = [
        [
            f"{number}. {each.name}",
            f"{each.rate:.0f}",
            f"{each.auc_change:+.3f}",
            "chosen" if each is done.chosen else "falls short" if each.shortfalls else "would do",
        ]
        for number, each in enumerate(done.candidates, 1)
    ]
    terminal.table(["on the cases that choose", "frames/s", "AUC change (95% interval)", ""], rows)
    for number, each in enumerate(done.candidates, 1):
        if each.shortfalls:
            terminal.say(f"Candidate {number}: {'; '.join(each.shortfalls)}.")
    for reason in done.not_tried:
        terminal.say(f"Left out, {reason}.")
    terminal.say(f"Time against accuracy: {done.plot}\n")


@command("hanet optimise bundle labels.csv --out fast")
def optimise_command(
    terminal: Terminal,
    bundle: BundlePath,
    out: Annotated[Path, Option(help="The new bundle's folder.")],
    labels: Labels,
    limits: Criteria,
    crop: CropOption,
    data: Annotated[Path | None, Argument(help="One labelled set, which is split by case.")] = None,
    minutes: Annotated[
        float, Option(min=0, max=100_000, help="For the search. Timing and the gate follow.")
    ] = DEFAULT_MINUTES,
    backend: Annotated[str, Option(help="auto, tensorrt, tensorrt-rtx, torch, openvino or onnxruntime.")] = "auto",
    calibration: Annotated[
        Path | None, Option(metavar="DATA", help="Frames to prune, distil and calibrate on.")
    ] = None,
    tune: Annotated[Path | None, Option(metavar="DATA", help="Labelled frames to tune and choose on.")] = None,
    verify: Annotated[Path | None, Option(metavar="DATA", help="Labelled frames for the gate.")] = None,
    records: Records = None,
) -> int:
    """Find the fastest plan here that meets the criteria. It tries precision, pruning, size, a student and a screen."""
    keep_freed_memory(2000)
    given = Given(data, {"calibration": calibration, "tune": tune, "verify": verify}, labels)
    done = optimise(
        Bundle(bundle),
        given,
        out,
        minutes=minutes,
        backend=backend.lower(),
        limits=limits,
        crop=crop,
        records=records,
        progress=terminal,
    )
    _show_candidates(terminal, done)
    if done.gate and done.chosen and done.record:
        show_comparison(terminal, done.gate)
        show_verdict(terminal, done.gate)
        terminal.say(f"Release record: {done.record['record_html']}")
        same = f" --backend {done.gate.record.backend}" + (f" --crop {crop}" if crop else "")
        made, against = (
            shlex.quote(str(done.gate.spec.bundle.path)),
            f" --against {shlex.quote(str(bundle))}" * bool(done.chosen.how),
        )
        if done.passed:
            terminal.say(
                f"Wrote {out}: {done.chosen.name}.\n"
                f"Next, flag a recording: hanet scan {made} RECORDING --out study{same}"
            )
        elif done.gate.verdict == "inconclusive":
            terminal.say(f"More cases could yet pass the candidate: hanet verify {made} MORE_DATA{against}{same}")
    if not done.passed:
        terminal.say(f"Nothing has passed, so the original stays: {out} is a copy of {bundle}.", "bold yellow")
        if done.chosen and done.chosen.how:
            terminal.say("To gate the original in its fastest precision instead, run this again with --minutes 0.")
    terminal.result(
        {
            "bundle": str(out),
            "verdict": done.gate.verdict if done.gate else "fail",
            "chosen": done.chosen and done.chosen.name,
            "candidate": done.gate and str(done.gate.spec.bundle.path),
            "candidates": [each.describe() for each in done.candidates],
            "left_out": done.not_tried,
            "plot": str(done.plot),
            "record": done.record,
        }
    )
    return 0 if done.passed else 1
