"""`hanet ward`."""

import queue
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from ..edge import Event, FaultEvent, FindingEvent, StartEvent, SummaryEvent
from ..edge.core.machine import keep_freed_memory
from ..edge.hospital.metrics import watchdog
from ..edge.ward.bed import Bed
from ..edge.ward.config import read_config
from ..edge.ward.ward import Ward
from .access import AccessOption, announce
from .bedside import ending_cleanly
from .command import command
from .live_view import LiveView
from .options import PolicyOption
from .runs import INCOMPLETE, Notify, notifying
from .terminal import Terminal

_BACKLOG, _RETRY_S = 100_000, 10.0


def _write(terminal: Terminal, events: Iterable[tuple[str, Event]]) -> None:
    for bed, event in events:
        told = isinstance(event, StartEvent | FindingEvent | FaultEvent | SummaryEvent)
        with suppress(OSError):
            terminal.result({"bed": bed, **event.model_dump()})
            if told and (line := LiveView().update(event)):
                terminal.say(f"{bed}: {line[0]}", line[1])


@command("hanet ward ward.toml")
def ward(
    terminal: Terminal,
    config: Annotated[Path, Argument(metavar="CONFIG.toml", help="The bundle, the studies' folder and the beds.")],
    access: AccessOption,
    policy: PolicyOption,
    notify: Notify = None,
) -> int:
    """Monitor several beds with one engine, behind one port. Ctrl-C ends it; examinations go on at its next start."""
    from ..edge.ward.site import WardSite
    from ..edge.web.server import serving_site

    settings, done = read_config(config), threading.Event()
    unwritten: queue.Queue[tuple[str, Event] | None] = queue.Queue(_BACKLOG)

    def heard(bed: Bed, event: Event) -> None:
        with suppress(queue.Full):  # The studies hold every event, whatever becomes of this output.
            unwritten.put_nowait((bed.name, event))

    (writer := threading.Thread(target=_write, args=(terminal, iter(unwritten.get, None)), daemon=True)).start()
    keep_freed_memory(64)
    with ExitStack() as stack:
        listener = stack.enter_context(access.listen())
        notifier = notifying(stack, notify, terminal)
        running = stack.enter_context(Ward(settings, policy, notifier, heard, terminal))
        running.metrics.watch(settings.studies, notifier)
        stack.enter_context(ending_cleanly(done.set))
        stack.enter_context(serving_site(partial(WardSite, running), access, listener))
        stack.callback(running.stop)  # While the pages can still say so.
        announce(terminal, access, listener)
        stack.enter_context(watchdog(running.metrics))
        said: dict[str, str | None] = {}
        while not done.wait(_RETRY_S if said else 0):
            running.wake()
            for bed in running.beds.values():
                if bed.problem and bed.problem != said.get(bed.name):
                    terminal.complain(f"{bed.name} is not monitored: {bed.problem}")
                said[bed.name] = bed.problem
    with suppress(queue.Full):
        unwritten.put_nowait(None)
    writer.join(_RETRY_S)
    return INCOMPLETE if any(bed.problem or bed.lost_frames for bed in running.beds.values()) else 0
