"""`hanet stream` and `hanet scan`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.live import Live
from typer import Argument, Option

from ..edge.bundle import Bundle
from ..edge.events import FrameEvent, SummaryEvent
from ..edge.feed import Reading
from ..edge.monitor import Monitor
from ..edge.sources import Source
from .command import command
from .live_view import LiveView
from .options import BundlePath, Target, Threshold, recording_options, target_options, timing_options
from .terminal import Terminal

app = typer.Typer()
INCOMPLETE = 3


@contextmanager
def _ending_cleanly(monitor: Monitor) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM ends the run with its summary. A second one ends the process, stuck engine or not."""

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        monitor.stop()

    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


def watch(terminal: Terminal, monitor: Monitor, *, events_to_stdout: bool = True) -> SummaryEvent:
    view, total = LiveView(), monitor.start.frames
    console = terminal.err if terminal.as_json else terminal.out
    live = console.is_terminal and not (terminal.as_json and terminal.out.is_terminal)
    done = 0
    with ExitStack() as stack:
        stack.enter_context(_ending_cleanly(monitor))
        if live:
            stack.enter_context(
                Live(view, console=console, transient=True, redirect_stdout=False, refresh_per_second=8)
            )
        for event in stack.enter_context(closing(monitor.events())):
            if events_to_stdout:
                terminal.result(event.model_dump())
            if line := view.update(event):
                terminal.say(*line)
            if isinstance(event, FrameEvent) and not live:
                done += 1
                if done % max(20, (total or 1200) // 10) == 0:
                    terminal.note(f"{done}/{total} frames" if total else f"{done} frames")
    assert isinstance(event, SummaryEvent)  # A run always ends with one.
    return event


def _register(name: str, summary: str) -> None:
    def run(
        terminal: Terminal,
        bundle: BundlePath,
        sources: Annotated[
            list[str],
            Argument(
                metavar="SOURCE...",
                help="A video, an image folder, a camera or a URL. Several files are parts of one recording.",
            ),
        ],
        out: Annotated[Path, Option(help="The new study's folder.")],
        target: Target,
        reading: Reading,
        timing: dict[str, bool],
        threshold: Threshold = None,
        prefilter: Annotated[bool, Option(help="Skip what the bundle's fitted prefilter allows.")] = True,
        title: Annotated[str | None, Option(help="Stored in the study.")] = None,
        resume: Annotated[bool, Option("--resume", help="Append to the study, and record the gap.")] = False,
    ) -> int:
        monitor = Monitor(
            Bundle(bundle),
            Source(*sources),
            out,
            realtime=name == "stream",
            **asdict(target),
            threshold=threshold,
            prefilter=prefilter,
            reading=replace(reading, timestamps=timing["timestamps"], sample=timing["sample"]),
            title=title,
            resume=resume,
            progress=terminal,
        )
        return 0 if watch(terminal, monitor).complete else INCOMPLETE

    run.__doc__ = summary
    command(app, name, target=target_options, reading=recording_options, timing=timing_options)(run)


_register("stream", "Flag ulcers in real time. A file is replayed at the capsule's rate.")
_register("scan", "Flag ulcers in a recording, as fast as the machine goes. Nothing is dropped.")
