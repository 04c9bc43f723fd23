"""Where a command's words go: results to stdout, as text or as JSON, and everything else to stderr."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from rich import progress as bars
from rich.console import Console
from rich.table import Table

from ..edge import Progress
from ..edge.study.events import explain
from ..edge.study.reading_time import duration

T = TypeVar("T")
QUIET_S, QUIET_IN_A_LOG_S = 10.0, 30.0


def plain(text: object) -> str:
    """File names and labels stay text: none of their characters can drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(text))


def thresholds_in_words(threshold: float, by_class: Mapping[str, float]) -> str:
    each = (f"{value:.4g} for {name}" for name, value in by_class.items())
    return f"the thresholds {' and '.join(each)}" if len(by_class) > 1 else f"the threshold {threshold:.4g}"


def _how_far(step: bars.Task) -> str:
    done = f"{step.completed} of {step.total}" if step.total else f"{step.completed} so far"
    return f"{step.description}: {done}" + (f", about {duration(left)} left" if (left := step.time_remaining) else "")


class Terminal(Progress):
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._stdout = sys.stdout
        self.out = Console(file=sys.stdout, markup=False, highlight=False, emoji=False)
        self.err = Console(markup=False, highlight=False, emoji=False, stderr=True)
        self._warned: set[str] = set()
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            bars.SpinnerColumn(),
            console=self.err,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._noted, self._resting = time.monotonic(), threading.Event()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Until `rest`, no step is silent for long, even one that has nothing to count."""
        threading.Thread(target=self._break_silences, args=(time.monotonic(),), daemon=True).start()
        try:
            yield
        finally:
            self.rest()

    def rest(self) -> None:
        """From now on the command waits for frames or readers, so silence is right."""
        self._resting.set()

    def _break_silences(self, began: float) -> None:
        quiet = QUIET_S if self.err.is_interactive else QUIET_IN_A_LOG_S
        while not self._resting.wait(self._noted + quiet - time.monotonic()):
            if self._bars.live.is_started:
                self._noted = time.monotonic()
            elif time.monotonic() >= self._noted + quiet:
                steps = "; ".join(map(_how_far, self._bars.tasks))
                self.note(f"  {steps or f'Still working, after {duration(time.monotonic() - began)}'}")

    def track(self, items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
        if self.err.is_interactive:
            self._bars.start()
        else:
            self.note(f"{label}...")
        task = self._bars.add_task(plain(label), total=total)
        try:
            for item in items:
                yield item
                self._bars.advance(task)
        finally:
            self._bars.remove_task(task)
            if not self._bars.tasks:
                self.stop_bars()

    def stop_bars(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def note(self, message: str) -> None:
        self._noted = time.monotonic()
        with suppress(OSError):  # A log on a full disk is no reason to give up the job.
            self.err.print(plain(message), style="dim", soft_wrap=True)

    def complain(self, message: str) -> None:
        self.stop_bars()
        self.err.print(f"error: {plain(message)}", style="red", soft_wrap=True)

    def say(self, text: str, style: str | None = None) -> None:
        if not self.as_json:
            self.stop_bars()
            self.out.print(plain(text), style=style, soft_wrap=True)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self.say(f"warning: {explain(warning)}", "yellow")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        if not self.as_json:
            table = Table(box=None, pad_edge=False)
            for name in header:
                table.add_column(name, overflow="fold")
            for row in rows:
                table.add_row(*map(plain, row))
            self.out.print(table)

    def abandon_output(self) -> None:
        """Python would otherwise fail on what it still cannot write when it exits, and change the exit status."""
        for stream in (self._stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

    def result(self, content: Any) -> None:
        if self.as_json:
            self._stdout.write(json.dumps(content, allow_nan=False, separators=(",", ":")) + "\n")
            self._stdout.flush()
