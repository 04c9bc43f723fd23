"""Eight hours at the bedside, sped up; and what an open page costs a frame."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import psutil

from hanet.edge import Bundle, FrameEvent, HanetError, Monitor, Source
from hanet.edge.core.clock import Clock
from hanet.edge.web.access import Access
from hanet.edge.web.page_state import PageState
from hanet.edge.web.server import serving
from hanet.evaluation.synthetic import SyntheticStudy

from .browser import browser_tab

_HANET = (sys.executable, "-m", "hanet.cli")
_PART_FRAMES = 1440


@contextmanager
def _served(*arguments: object) -> Iterator[tuple[psutil.Process, str, IO[str]]]:
    """A `stream --serve`: its process, its page's address and its events."""
    command = [*_HANET, "stream", *map(str, arguments), "--serve", "--port", "0", "--json"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as run,
    ):
        assert run.stdout is not None
        first = run.stdout.readline()
        log.seek(0)
        if not (url := re.search(r"http://\S+", log.read())):
            raise HanetError(f"the stream did not start: {first}")
        try:
            yield psutil.Process(run.pid), url[0], run.stdout
        finally:
            run.kill()


class _FastClock(Clock):
    def __init__(self, speed: float) -> None:
        self._speed = speed

    def now(self) -> float:
        return super().now() * self._speed

    def wait_until(self, moment: float, stop: threading.Event) -> None:
        stop.wait(max(0.0, moment - self.now()) / self._speed)


def _megabytes(*processes: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def soak(bundle: Path, out: Path, frames: int = 57_600, speed: float = 50) -> dict[str, Any]:
    """Stream a synthetic recording by a clock that runs `speed` times as fast, with the page open; then report it."""
    out.mkdir(parents=True)
    opened, access, megabytes = Bundle(bundle), Access(port=0), []
    size = opened.manifest.preprocessing.size
    SyntheticStudy(1, min(frames, _PART_FRAMES), size=size, ulcer_every=18).write_video(out / "part.mp4")
    source = Source(*[out / "part.mp4"] * -(-frames // _PART_FRAMES))
    monitor = Monitor(opened, source, out / "study", realtime=True, clock=_FastClock(speed))
    step = max(1, frames // 100)
    processes = psutil.Process(), *psutil.Process().children()
    page_state = PageState(monitor.study, monitor.mask_diameter)
    monitor.listen(page_state.hear)
    with browser_tab() as tab, access.listen() as listener, serving(page_state, access, listener):
        tab.goto(access.url(listener, with_token=False))
        for event in monitor.events():
            if isinstance(event, FrameEvent) and event.index % step == 0 and processes[-1].is_running():
                megabytes.append(_megabytes(*processes))
    start = time.perf_counter()
    report = subprocess.run([*_HANET, "report", out / "study", "--json"], capture_output=True, check=True)
    report_s, facts = time.perf_counter() - start, json.loads(report.stdout)
    with browser_tab() as tab:
        start = time.perf_counter()
        tab.goto(Path(facts["html"]).absolute().as_uri())
        tab.evaluate("new Promise((painted) => requestAnimationFrame(() => requestAnimationFrame(painted)))")
        open_s = time.perf_counter() - start
    settled = megabytes[len(megabytes) // 10 :]
    indices = [event.index for event in monitor.study.events() if isinstance(event, FrameEvent)]
    return {
        "synthetic": True,
        "statuses": facts["counts"],
        "each_index_once": indices == list(range(source.count or 0)),
        "findings": len(facts["findings"]),
        "memory_mb": {"after_a_tenth": round(settled[0]), "most_after_that": round(max(settled))},
        "memory_growth": round(max(settled) / settled[0] - 1, 4),
        "study_mb": round(monitor.study.path.stat().st_size / 1e6, 1),
        "report_s": round(report_s, 1),
        "report_mb": round(Path(facts["html"]).stat().st_size / 1e6, 1),
        "report_opens_s": round(open_s, 2),
    }


def page_cost(bundle: Path, recording: Path, precision: str = "int8", turn: int = 10) -> dict[str, Any]:
    """One stream, whose page is opened and closed by turns of `turn` frames, in a browser on the same cores."""
    latencies: dict[bool, list[float]] = {False: [], True: []}
    with (
        tempfile.TemporaryDirectory() as study,
        browser_tab() as tab,
        _served(bundle, recording, "--out", study, "--precision", precision, "--no-prefilter") as (_, url, lines),
    ):
        for event in map(json.loads, lines):
            if event["type"] == "frame":
                turns, place = divmod(event["index"], turn)
                if place == 0:
                    tab.goto(url if turns % 2 else "about:blank")
                elif place > 1 and event["status"] == "scored":  # The first frames of a turn meet the page loading.
                    latencies[bool(turns % 2)].append(event["latency_ms"])
    closed, opened = (statistics.median(latencies[is_open]) for is_open in (False, True))
    return {
        "closed_ms": closed,
        "open_ms": opened,
        "rise": round(opened / closed - 1, 4),
        "frames": len(latencies[True]),
    }
