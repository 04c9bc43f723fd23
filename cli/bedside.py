"""`hanet review` and `marks`."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..edge import HanetError, Source, Study
from ..edge.report.marks import export_marks
from ..edge.sources import SYNTHETIC_RECORDING
from ..edge.web.page_state import PageState
from ..edge.web.recording import Playback
from ..edge.web.worklist import study_folders
from .access import AccessOption, announce
from .command import command
from .options import NewFolder
from .terminal import Terminal

StudyPath = Annotated[Path, Argument(metavar="STUDY", help="A folder made by `hanet stream` or `hanet scan`.")]


@contextmanager
def ending_cleanly(stop: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM calls `stop`. A second one ends the process."""

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop()

    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            restore.callback(signal.signal, number, signal.signal(number, handle))
        yield


@command("hanet review study")
def review(
    terminal: Terminal,
    study: Annotated[Path, Argument(metavar="STUDY", help="A study, or a folder of studies such as a ward's.")],
    access: AccessOption,
    recording: Annotated[list[Path] | None, Option(help="What was scanned; repeat it for parts.")] = None,
    allow_change: Annotated[bool, Option("--allow-change", help="Play it though its checksums differ.")] = False,
) -> None:
    """Confirm or dismiss findings, in a browser. A folder gives a worklist. Each mark is stored as it is made."""
    from ..edge.web.server import folder_site, serving, serving_site

    if not (study / "study.db").exists() and any(study_folders(str(study))):
        if recording:
            raise HanetError(f"--recording belongs to one study, and {study} is a folder of studies")
        serve = partial(serving_site, partial(folder_site, study))
    else:
        opened = Study(study)
        playback = Playback(opened, Source(*recording), allow_change) if recording else None
        serve = partial(serving, PageState(opened, playback=playback))
    done = threading.Event()
    with access.listen() as listener, ending_cleanly(done.set), serve(access, listener):
        announce(terminal, access, listener)
        terminal.result({"url": access.url(listener, with_token=False)})
        done.wait()


@command("hanet marks study --out marked")
def marks(
    terminal: Terminal,
    studies: Annotated[list[Path], Argument(metavar="STUDY...", help="Reviewed studies. Each is one case.")],
    out: NewFolder,
) -> None:
    """Export the marked key frames as a labelled set. `tune` and `verify` take it."""
    result = export_marks([Study(study) for study in studies], out)
    counts = " and ".join(f"{count} {label}" for label, count in result["counts"].items() if count)
    terminal.say(f"Wrote {counts} frames to {result['labels']}.")
    warnings = [SYNTHETIC_RECORDING] if result["synthetic"] else []
    warnings.append("these are flagged frames, and any that a reader added: they hold no easy normal frame")
    if result["left_out"]:
        warnings.append(f"{result['left_out']} marks are left out, since the frame that was marked is not stored")
    terminal.warn(warnings)
    terminal.result(result | {"warnings": warnings})
