"""`hanet prefilter fit`."""

from pathlib import Path
from typing import Annotated

from pydantic_core import to_jsonable_python
from typer import Option

from ..calibration.prefilter import PrefilterFit, fit_prefilter
from ..calibration.screen import ScreenFit, fit_screen
from ..edge import Bundle, HanetError
from .command import command
from .options import BundlePath, FrameNumbers, ReadingOption, Recordings, TargetOption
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
    stored = (
        "The prefilter is stored in the bundle. It runs once `hanet verify` has passed with it, on other recordings."
    )
    terminal.say(stored if fit.stored else f"Nothing will be skipped: {fit.reason}.")


def _show_screen(terminal: Terminal, fit: ScreenFit) -> None:
    terminal.say(
        f"The screen is {fit.screen}. It takes {fit.time_share:.0%} of the full model's time.\n"
        f"Its cut, {fit.cut:.3g}, skips {fit.skipped} of these {fit.frames} frames, and loses {fit.flags_lost} of "
        f"their {fit.flags} flags."
    )
    terminal.warn(fit.warnings)
    stored = (
        f"It is stored in the bundle. Quiet stretches should run {fit.speedup} times as fast.\n"
        "It runs once `hanet verify` has passed with it, on other frames or recordings."
    )
    terminal.say(stored if fit.stored else f"The screen is refused: {fit.reason}.")


@command("hanet prefilter fit bundle a.mp4 b.mp4 c.mp4")
def fit_command(
    terminal: Terminal,
    bundle: BundlePath,
    recordings: Recordings,
    target: TargetOption,
    reading: ReadingOption,
    labels: Annotated[Path | None, Option(help="A table of the recordings' lesions, as for `evaluate`.")] = None,
    frame_numbers: FrameNumbers = None,
    screen: Annotated[
        Path | None, Option(metavar="SMALL", help="Fit the second stage instead: this small bundle's cut.")
    ] = None,
) -> int:
    """Fit the limits that skip most and keep the findings, and check them on the last third of the recordings."""
    Bundle(bundle).require_changeable()
    if screen:
        if labels:
            raise HanetError("--labels does not go with --screen, which keeps all of the full model's flags")
        cut = fit_screen(Bundle(bundle), Bundle(screen), recordings, **target, reading=reading, progress=terminal)
        _show_screen(terminal, cut)
        terminal.result(to_jsonable_python(cut))
        return 0 if cut.stored else 1
    fit = fit_prefilter(
        Bundle(bundle),
        recordings,
        labels=labels,
        frame_numbers=frame_numbers,
        **target,
        reading=reading,
        progress=terminal,
    )
    show_prefilter(terminal, fit)
    terminal.result(to_jsonable_python(fit))
    return 0 if fit.stored else 1
