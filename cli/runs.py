"""`hanet stream` and `hanet scan`."""

from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.live import Live
from typer import Argument, Option

from ..edge.bedside.access import Access
from ..edge.bedside.board import Board
from ..edge.bundle import Bundle
from ..edge.events import FrameEvent, SummaryEvent
from ..edge.feed import Reading
from ..edge.machine import keep_freed_memory
from ..edge.monitor import Monitor
from ..edge.sources import Source
from .bedside import access_options, ending_cleanly, page
from .command import command
from .live_view import LiveView
from .options import BundlePath, Target, Threshold, reading_options, target_options
from .terminal import Terminal

app = typer.Typer()
INCOMPLETE = 3


def watch(terminal: Terminal, monitor: Monitor, *, events_to_stdout: bool = True) -> SummaryEvent:
    view, total = LiveView(), monitor.start.frames
    console = terminal.err if terminal.as_json else terminal.out
    live = console.is_terminal and not (terminal.as_json and terminal.out.is_terminal)
    done = unwritten = 0
    with ExitStack() as stack:
        stack.enter_context(ending_cleanly(monitor.stop))
        if live:
            stack.enter_context(
                Live(view, console=console, transient=True, redirect_stdout=False, refresh_per_second=8)
            )
        for event in stack.enter_context(closing(monitor.events())):
            line, done = view.update(event), done + isinstance(event, FrameEvent)
            try:
                if events_to_stdout and terminal.as_json:
                    terminal.result(event.model_dump())
                if line:
                    terminal.say(*line)
                if isinstance(event, FrameEvent) and not live and done % max(20, (total or 1200) // 10) == 0:
                    terminal.note(f"{done}/{total} frames" if total else f"{done} frames")
            except BrokenPipeError:
                raise
            except OSError:  # The output is a file on a full disk. Flagging goes on, for the page and the study.
                unwritten += 1
    assert isinstance(event, SummaryEvent)  # A run always ends with one.
    if unwritten:
        terminal.abandon_output()
    return event.model_copy(update={"not_recorded": event.not_recorded + unwritten})


@dataclass(frozen=True)
class Run:
    """What `stream` and `scan` are both told."""

    bundle: Path
    sources: list[str]
    out: Path
    threshold: float | None
    prefilter: bool
    title: str | None
    resume: bool
    watch: bool
    give_up_after: float | None

    def monitor(self, terminal: Terminal, target: Target, reading: Reading, *, realtime: bool) -> Monitor:
        keep_freed_memory(64)
        return Monitor(
            Bundle(self.bundle),
            Source(*self.sources, watch=self.watch, patient=realtime),
            self.out,
            realtime=realtime,
            **asdict(target),
            threshold=self.threshold,
            prefilter=self.prefilter,
            reading=reading,
            title=self.title,
            resume=self.resume,
            give_up_after=self.give_up_after,
            progress=terminal,
        )


def run_options(
    bundle: BundlePath,
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="A video, an image folder, a camera or a URL. Several files are parts of one recording.",
        ),
    ],
    out: Annotated[Path, Option(help="The new study's folder.")],
    threshold: Threshold = None,
    prefilter: Annotated[bool, Option(help="Skip what the bundle's fitted prefilter allows.")] = True,
    title: Annotated[str | None, Option(help="Stored in the study.")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry the study on, and record the gap.")] = False,
    create: Annotated[bool, Option("--create", help="With --resume: start the study if there is none yet.")] = False,
    watch: Annotated[bool, Option("--watch", help="SOURCE is a folder that is still being written to.")] = False,
    give_up_after: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="End when a live source stays lost for this long.")
    ] = None,
) -> Run:
    resume &= not create or (out / "study.db").exists()
    return Run(bundle, sources, out, threshold, prefilter, title, resume, watch, give_up_after)


@command(
    app,
    "stream",
    "hanet stream bundle /dev/video0 --out study --serve",
    run=run_options,
    target=target_options,
    reading=reading_options,
    access=access_options,
)
def stream(
    terminal: Terminal,
    run: Run,
    target: Target,
    reading: Reading,
    access: Access,
    serve: Annotated[bool, Option("--serve", help="Serve the live page.")] = False,
) -> int:
    """Flag ulcers in real time. A file is replayed at the capsule's rate."""
    with ExitStack() as stack:
        listener = stack.enter_context(access.listen()) if serve else None
        monitor = run.monitor(terminal, target, reading, realtime=True)
        stack.enter_context(ending_cleanly(monitor.stop))
        if listener:
            board = Board(monitor.study, monitor.preprocessing.mask_diameter)
            monitor.listen(board.hear)
            stack.enter_context(page(terminal, board, access, listener))
        return 0 if watch(terminal, monitor).complete else INCOMPLETE


@command(
    app,
    "scan",
    "hanet scan bundle exam.mp4 --out study",
    run=run_options,
    target=target_options,
    reading=reading_options,
)
def scan(terminal: Terminal, run: Run, target: Target, reading: Reading) -> int:
    """Flag ulcers in a recording, as fast as the machine goes. Nothing is dropped."""
    return 0 if watch(terminal, run.monitor(terminal, target, reading, realtime=False)).complete else INCOMPLETE
