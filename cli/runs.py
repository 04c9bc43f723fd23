"""`hanet stream` and `hanet scan`."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.live import Live
from typer import Argument, Option

from ..edge import Bundle, FrameEvent, Monitor, Reading, Source, SummaryEvent
from ..edge.bedside.access import Access
from ..edge.bedside.page_state import Board
from ..edge.core.machine import keep_freed_memory
from .bedside import access_options, ending_cleanly, page
from .command import command
from .live_view import LiveView
from .options import BundlePath, Target, Threshold, reading_options, target_options
from .terminal import Terminal

app = typer.Typer()
INCOMPLETE = 3
OpenSource = Callable[..., Source]
_CAMERA = "What to ask a camera for"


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
    out: Path
    threshold: float | None
    prefilter: bool
    title: str | None
    resume: bool
    allow_change: bool
    give_up_after: float | None

    def monitor(
        self, terminal: Terminal, source: OpenSource, target: Target, reading: Reading, *, realtime: bool
    ) -> Monitor:
        keep_freed_memory(64)
        return Monitor(
            Bundle(self.bundle),
            source(patient=realtime),
            self.out,
            realtime=realtime,
            **asdict(target),
            threshold=self.threshold,
            prefilter=self.prefilter,
            reading=reading,
            title=self.title,
            resume=self.resume,
            allow_change=self.allow_change,
            give_up_after=self.give_up_after,
            progress=terminal,
        )


def run_options(
    bundle: BundlePath,
    out: Annotated[Path, Option(help="The new study's folder.")],
    threshold: Threshold = None,
    prefilter: Annotated[bool, Option(help="Skip what the bundle's fitted prefilter allows.")] = True,
    title: Annotated[str | None, Option(help="Stored in the study.")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry the study on, from the same source.")] = False,
    create: Annotated[bool, Option("--create", help="With --resume: start the study if there is none yet.")] = False,
    allow_change: Annotated[
        bool, Option("--allow-change", help="With --resume: another source, model or title is meant.")
    ] = False,
    give_up_after: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="End when a live source stays lost for this long.")
    ] = None,
) -> Run:
    resume &= not create or (out / "study.db").exists()
    return Run(bundle, out, threshold, prefilter, title, resume, allow_change, give_up_after)


def source_options(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            help="A video, an image folder, a camera or a URL. Several files are parts of one recording.",
        ),
    ],
    watch: Annotated[bool, Option("--watch", help="SOURCE is a folder that is still being written to.")] = False,
    track: Annotated[int | None, Option(help="Of a file with several video tracks, counted from 0.")] = None,
    camera_format: Annotated[str | None, Option(help="Such as mjpeg or yuyv422.", rich_help_panel=_CAMERA)] = None,
    camera_size: Annotated[str | None, Option(help="Such as 640x480.", rich_help_panel=_CAMERA)] = None,
    camera_rate: Annotated[float | None, Option(help="In frames a second.", rich_help_panel=_CAMERA)] = None,
) -> OpenSource:
    return partial(
        Source,
        *sources,
        watch=watch,
        track=track,
        camera_format=camera_format,
        camera_size=camera_size,
        camera_rate=camera_rate,
    )


@command(
    app,
    "stream",
    "hanet stream bundle /dev/video0 --out study --serve",
    run=run_options,
    source=source_options,
    target=target_options,
    reading=reading_options,
    access=access_options,
)
def stream(
    terminal: Terminal,
    run: Run,
    source: OpenSource,
    target: Target,
    reading: Reading,
    access: Access,
    serve: Annotated[bool, Option("--serve", help="Serve the live page.")] = False,
) -> int:
    """Flag ulcers in real time. A file is replayed at the capsule's rate."""
    with ExitStack() as stack:
        listener = stack.enter_context(access.listen()) if serve else None
        monitor = run.monitor(terminal, source, target, reading, realtime=True)
        stack.enter_context(ending_cleanly(monitor.stop))
        if listener:
            board = Board(monitor.study, monitor.preprocessing.mask_diameter)
            board.marking = monitor.end_finding
            monitor.listen(board.hear)
            stack.enter_context(page(terminal, board, access, listener))
        return 0 if watch(terminal, monitor).complete else INCOMPLETE


@command(
    app,
    "scan",
    "hanet scan bundle exam.mp4 --out study",
    run=run_options,
    source=source_options,
    target=target_options,
    reading=reading_options,
)
def scan(terminal: Terminal, run: Run, source: OpenSource, target: Target, reading: Reading) -> int:
    """Flag ulcers in a recording, as fast as the machine goes. Nothing is dropped."""
    monitor = run.monitor(terminal, source, target, reading, realtime=False)
    return 0 if watch(terminal, monitor).complete else INCOMPLETE
