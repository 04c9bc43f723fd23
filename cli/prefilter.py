"""`hanet prefilter fit`."""

from pathlib import Path
from typing import Annotated

from pydantic_core import to_jsonable_python
from typer import Option

from ..calibration.prefilter import PrefilterFit, fit_prefilter
from ..edge import Bundle
from .command import command
from .options import BundlePath, ReadingOption, Recordings, TargetOption
from .terminal import Terminal


def show_prefilter(terminal: Terminal, fit: PrefilterFit) -> None:
    if fit.fitted and fit.held_out:
        rows = [
            [
                name,
                f"{p.skipped} of {p.frames} ({p.skipped / max(p.frames, 1):.1%})",
                f"{p.findings_lost} of {p.findings}",
                f"{p.mean_delay_s:.2f} s, at most {p.max_delay_s:.1f} s",
            ]
            for name, p in (("fitted", fit.fitted), (f"held out: {fit.held_out_from}", fit.held_out))
        ]
        terminal.table(["", "frames skipped", "findings lost", "delay to the first flag"], rows)
    terminal.warn(fit.warnings)
    terminal.say("The prefilter is stored in the bundle." if fit.stored else f"Nothing will be skipped: {fit.reason}.")


@command("hanet prefilter fit bundle a.mp4 b.mp4 c.mp4")
def fit_command(
    terminal: Terminal,
    bundle: BundlePath,
    recordings: Recordings,
    target: TargetOption,
    reading: ReadingOption,
    labels: Annotated[Path | None, Option(help="A CSV of recording and frame or time, for every ulcer frame.")] = None,
) -> int:
    """Fit the limits that skip most and keep the findings, and check them on the last third of the recordings."""
    fit = fit_prefilter(Bundle(bundle), recordings, labels=labels, **target, reading=reading, progress=terminal)
    show_prefilter(terminal, fit)
    terminal.result(to_jsonable_python(fit))
    return 0 if fit.stored else 1
