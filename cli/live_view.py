"""A run as a person sees it in the terminal. A quiet view must say that it is quiet because frames were scored."""

from collections import Counter, deque
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.text import Text

from ..edge.core.errors import counted
from ..edge.study.events import Event, FaultEvent, FindingEvent, FrameEvent, StartEvent, SummaryEvent, explain
from ..edge.study.reading_time import clock_time
from .terminal import plain, thresholds_in_words

_MARKS = {
    "scored": ("_", "green"),
    "skipped": (".", "dim"),
    "flagged": ("#", "bold red"),
    "unfamiliar": ("~", "magenta"),
}
_UNSCORED = "?", "bold yellow"
_ENDINGS = {"interrupted": "The run was interrupted.", "source_lost": "The source was lost."}


def _summary(event: SummaryEvent) -> Iterator[str]:
    counts = ", ".join(f"{count} {status}" for status, count in event.counts.items() if count or status == "scored")
    frames, findings = counted(event.frames, "frame"), counted(event.findings, "finding")
    yield f"Read {frames}: {counts}. Flagged {event.flagged}, in {findings}."
    if event.latency_ms["p50"] is not None:
        yield "The median latency was {p50} ms, and the longest {max} ms.".format(**event.latency_ms)
    if event.unfamiliar:
        yield f"{counted(event.unfamiliar, 'frame')} looked unfamiliar to the model: a low score there shows nothing."
    if event.late:
        yield f"The result came late for {counted(event.late, 'frame')}."
    if event.unexamined_share is not None:
        yield f"{event.unexamined_share:.0%} of the lit field lay outside the mask, and was not examined."
    if event.not_recorded:
        yield f"The disk did not take {event.not_recorded} of the run's events and pictures."
    if not event.complete:
        ending = _ENDINGS.get(event.ended, f"The study has {counted(event.gaps, 'gap')}.")
        yield f"INCOMPLETE: a frame that was not scored is not a normal frame. {ending}"


class LiveView:
    """`update` returns what belongs in the scrolling log; the object itself renders as the status below that."""

    def __init__(self) -> None:
        self._start: StartEvent | None = None
        self._last: FrameEvent | None = None
        self._findings: dict[int, FindingEvent] = {}
        self._faults: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._recent: deque[str] = deque(maxlen=60)

    def update(self, event: Event) -> tuple[str, str] | None:
        """A line and its style, if the event deserves one."""
        match event:
            case StartEvent():
                self._start = event
                rule = f" on {event.alarm}" if event.alarm else ""
                screen = f",\nbehind a screen: {event.screen}" if event.screen else ""
                lines = [
                    f"Running {event.model} at {thresholds_in_words(event.threshold, event.thresholds)}{rule},",
                    f"with {event.backend} {event.precision.upper()} on {event.device}{screen}.",
                    *(f"warning: {explain(warning)}" for warning in event.warnings + event.changes),
                ]
                return "\n".join(lines), "yellow" if lines[2:] else ""
            case FrameEvent():
                previous, self._last = self._last, event
                self._counts[event.status] += 1
                self._recent.append("flagged" if event.flagged else "unfamiliar" if event.unfamiliar else event.status)
                if event.status not in _MARKS and (previous is None or previous.reason != event.reason):
                    return f"{clock_time(event.time_s)}  frame {event.index} {event.status}: {event.reason}", "yellow"
            case FindingEvent(state="open"):
                self._findings[event.id] = event
                self._counts["findings"] += 1
                return (
                    f"{clock_time(event.first_time_s)}  {event.label.upper()} FLAG: finding {event.id} opens at frame "
                    f"{event.first_index}, score {event.peak_score:.2f}",
                    "bold red",
                )
            case FindingEvent():
                self._findings.pop(event.id, None)
                return (
                    f"{clock_time(event.last_time_s)}  finding {event.id} ends: frames {event.first_index} "
                    f"to {event.last_index}, peak {event.peak_score:.2f} at frame {event.peak_index}",
                    "",
                )
            case FaultEvent(state="began"):
                self._faults[event.kind] = event.message
                return f"FAULT: {event.message}", "bold yellow"
            case FaultEvent():
                self._faults.pop(event.kind, None)
                return f"Fault ended: {event.message}", ""
            case SummaryEvent():
                return "\n".join(_summary(event)), "" if event.complete and not event.unfamiliar else "bold yellow"
        return None

    def _state(self) -> Text:
        state = Text()
        for finding in list(self._findings.values()):
            state.append(f" {plain(finding.label).upper()} FLAG: finding {finding.id} ", "bold white on red")
        for message in list(self._faults.values()):
            state.append(f" FAULT: {plain(message)} ", "bold black on yellow")
        if self._last is None:
            state.append(" waiting for the first frame ", "black on yellow")
        elif self._last.status not in _MARKS:
            state.append(f" NOT SCORED: {self._last.status} ", "bold black on yellow")
        elif self._last.unfamiliar:
            state.append(f" UNFAMILIAR: {self._last.unfamiliar} ", "bold black on yellow")
        return state or Text(" scoring, no flag ", "black on green")

    def __rich__(self) -> RenderableType:
        start, last, counts = self._start, self._last, dict(self._counts)
        status = self._state()
        if last:
            status.append(f"  {clock_time(last.time_s)}  frame {last.index}")
            status.append("" if last.score is None else f"  score {last.score:.2f}  {last.latency_ms:.0f} ms")
        strip = Text.assemble(*(_MARKS.get(kind, _UNSCORED) for kind in list(self._recent)))
        tally = Text("  ".join(f"{name} {count}" for name, count in counts.items()))
        tally.append("   (_ scored  # flagged  . skipped  ~ unfamiliar  ? not scored)", "dim")
        parts: list[RenderableType] = [status, strip, tally]
        if start and start.warnings:
            parts.append(Text(plain("; ".join(start.warnings)), "yellow"))
        if start and start.frames:
            done = sum(counts.values()) - counts.get("findings", 0)
            parts += [Text(f"{done}/{start.frames} frames"), ProgressBar(start.frames, done, width=60)]
        return Group(*parts)
