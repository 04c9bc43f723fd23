"""`hanet stream` and `hanet scan`."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

from rich.live import Live
from typer import Argument, Option

from ..edge import Bundle, HanetError, Monitor, Source, SummaryEvent
from ..edge.core.lazy import cv2
from ..edge.core.machine import keep_freed_memory
from ..edge.hospital.metrics import Metrics, watchdog
from ..edge.hospital.notifier import Notifier
from ..edge.sources.push import PUSH
from ..edge.web.page_state import PageState
from .access import AccessOption, announce
from .bedside import ending_cleanly
from .command import Group, command
from .live_view import LiveView
from .options import BundlePath, PolicyOption, ReadingOption, TargetOption, Threshold
from .terminal import Terminal

INCOMPLETE = 3


def watch(terminal: Terminal, monitor: Monitor, *, events_to_stdout: bool = True) -> SummaryEvent:
    view, unwritten = LiveView(), 0
    console = terminal.err if terminal.as_json else terminal.out
    live = console.is_terminal and not (terminal.as_json and terminal.out.is_terminal)
    with ExitStack() as stack:
        stack.enter_context(ending_cleanly(monitor.stop))
        if live:
            terminal.rest()
            stack.enter_context(
                Live(view, console=console, transient=True, redirect_stdout=False, refresh_per_second=8)
            )
        for event in stack.enter_context(closing(monitor.events())):
            line = view.update(event)
            try:
                if events_to_stdout and terminal.as_json:
                    terminal.result(event.model_dump())
                if line:
                    terminal.say(*line)
            except BrokenPipeError:
                raise
            except OSError:  # The output is a file on a full disk. Flagging goes on, for the page and the study.
                unwritten += 1
    assert isinstance(event, SummaryEvent)  # A run always ends with one.
    if unwritten:
        terminal.abandon_output()
    return event.model_copy(update={"not_recorded": event.not_recorded + unwritten})


def run_options(
    bundle: BundlePath,
    sources: Annotated[
        list[str], Argument(metavar="SOURCE...", help="A camera, a URL, push:, or a recording's parts.")
    ],
    out: Annotated[Path, Option(help="The new study's folder.")],
    target: TargetOption,
    reading: ReadingOption,
    policy: PolicyOption,
    threshold: Threshold = None,
    prefilter: Annotated[bool, Option(help="Skip what the bundle's fitted prefilter allows.")] = True,
    title: Annotated[str | None, Option(help="Stored in the study.")] = None,
    resume: Annotated[bool, Option("--resume", help="Carry the study on, from the same source.")] = False,
    create: Annotated[bool, Option("--create", help="With --resume: start the study if there is none yet.")] = False,
    allow_change: Annotated[bool, Option("--allow-change", help="Resume with another source, model or title.")] = False,
    give_up_after: Annotated[float | None, Option(min=0, help="Seconds for which a live source may be lost.")] = None,
    watch: Annotated[bool, Option("--watch", help="SOURCE is a folder that is still being written to.")] = False,
    track: Annotated[int | None, Option(help="Of a file with several video tracks, counted from 0.")] = None,
    camera_format: Annotated[str | None, Option(help="Such as mjpeg or yuyv422.")] = None,
    camera_size: Annotated[str | None, Option(help="Such as 640x480.")] = None,
    camera_rate: Annotated[float | None, Option(help="In frames a second.")] = None,
) -> Callable[..., Monitor]:
    """What `stream` and `scan` are both told."""

    def monitor(terminal: Terminal, *, realtime: bool, serve: bool = False) -> Monitor:
        if not serve and PUSH in map(str.lower, sources):
            raise HanetError(f"frames reach {PUSH} through the page's server: use `hanet stream` with --serve")
        keep_freed_memory(64)
        if not realtime:
            cv2.setNumThreads(0)  # Every core is busy, so sharing out one small picture only adds work.
        mode: dict[str, Any] = {"camera_format": camera_format, "camera_size": camera_size, "camera_rate": camera_rate}
        return Monitor(
            Bundle(bundle),
            Source(*sources, watch=watch, keep_trying=realtime, track=track, **mode),
            out,
            realtime=realtime,
            threshold=threshold,
            prefilter=prefilter,
            title=title,
            resume=resume and (not create or (out / "study.db").exists()),
            allow_change=allow_change,
            give_up_after=give_up_after,
            **target,
            reading=reading,
            policy=policy,
            progress=terminal,
        )

    return monitor


_Run = Annotated[Callable[..., Monitor], Group(run_options)]
Notify = Annotated[str | None, Option(metavar="URL", help="Post each finding and fault there, as JSON.")]


def notifying(stack: ExitStack, url: str | None, terminal: Terminal) -> Notifier | None:
    return stack.enter_context(Notifier(url, terminal.note)) if url else None


def _started(stack: ExitStack, monitor: Monitor, notifier: Notifier | None) -> Monitor:
    stack.enter_context(monitor)
    if notifier:
        monitor.listen(notifier.listener(study=monitor.study.id))
    return monitor


@command("hanet stream bundle /dev/video0 --out study --serve")
def stream(
    terminal: Terminal,
    run: _Run,
    access: AccessOption,
    serve: Annotated[bool, Option("--serve", help="Serve the live page, /healthz and /metrics.")] = False,
    notify: Notify = None,
) -> int:
    """Flag ulcers in real time. A file is replayed at the capsule's rate."""
    with ExitStack() as stack:
        listener = stack.enter_context(access.listen()) if serve else None
        notifier, metrics = notifying(stack, notify, terminal), Metrics()
        monitor = _started(stack, run(terminal, realtime=True, serve=serve), notifier)
        metrics.watch(monitor.study.path.parent, notifier)
        stack.enter_context(ending_cleanly(monitor.stop))
        if listener:
            from ..edge.web.server import serving

            stack.enter_context(serving(PageState.following(monitor), access, listener, metrics))
            announce(terminal, access, listener)
        monitor.listen(metrics.vitals().hear)
        stack.enter_context(watchdog(metrics))
        terminal.rest()
        return 0 if watch(terminal, monitor).complete else INCOMPLETE


@command("hanet scan bundle exam.mp4 --out study")
def scan(terminal: Terminal, run: _Run, notify: Notify = None) -> int:
    """Flag ulcers in a recording, as fast as the machine goes. Nothing is dropped."""
    with ExitStack() as stack:
        notifier = notifying(stack, notify, terminal)
        return 0 if watch(terminal, _started(stack, run(terminal, realtime=False), notifier)).complete else INCOMPLETE
