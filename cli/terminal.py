"""Where a command's words go: results to stdout, as text or as JSON, and everything else to stderr."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from rich import progress as bars
from rich.console import Console
from rich.table import Table

from ..edge import Progress
from ..edge.study.events import explain

T = TypeVar("T")


def plain(text: object) -> str:
    """File names and labels stay text: none of their characters can drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(text))


class Terminal(Progress):
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self._stdout = sys.stdout
        self.out = Console(file=sys.stdout, markup=False, highlight=False, emoji=False)
        self.err = Console(markup=False, highlight=False, emoji=False, stderr=True)
        self._warned: set[str] = set()
        self._bars: bars.Progress | None = None

    def track(self, items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
        if not self.err.is_terminal:
            self.note(f"{label}...")
            yield from items
            return
        self.stop_bars()
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
        )
        self._bars = shown = bars.Progress(
            *columns, console=self.err, transient=True, redirect_stdout=False, refresh_per_second=4
        )
        with shown:
            task = shown.add_task(plain(label), total=total)
            for item in items:
                yield item
                shown.advance(task)

    def stop_bars(self) -> None:
        if self._bars:
            self._bars.stop()

    def note(self, message: str) -> None:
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
