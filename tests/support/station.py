"""A study that a test adds findings to, served in this process."""

import time
import uuid
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from playwright.sync_api import expect
from tools import SIZE, some_frames

from hanet.edge import FrameEvent, StartEvent, Study
from hanet.edge.pipeline.findings import Findings
from hanet.edge.pipeline.tally import Tally
from hanet.edge.study.changes import CHANGE, Review, store_change
from hanet.edge.study.database import Entry, Patient, entries
from hanet.edge.study.key_frames import KeyFrameSelector
from hanet.edge.study.overview import Overview
from hanet.edge.study.pictures import Picture
from hanet.edge.web.access import Access
from hanet.edge.web.page_state import PageState
from hanet.edge.web.server import serving

FRAMES = some_frames(16)
MASK = SIZE * 7 // 8
START = StartEvent(
    mode="stream",
    model="",
    backend="",
    precision="",
    device="",
    threshold=0.5,
    fps=2,
    prefilter=False,
    frames=None,
    hashes={},
    warnings=[],
)
LOOKED = """(async () => {
    const { place } = await import("./place.js"), { LOOK_MS } = await import("./acts.js"), began = performance.now();
    const shown = () => place.shownAt !== null && place.drawn === place.frame;
    while (!shown() || performance.now() - Math.max(place.shownAt, began) < LOOK_MS) {
        if (performance.now() - began > 30_000) throw new Error("no finding is on the page");
        await new Promise((resume) => setTimeout(resume, 20));
    }
})()"""
_CAM = np.pad(np.ones((2, 2), np.float32), 3)


def frame(index, score=0.1, status="scored"):
    result = {"score": score, "flagged": score >= 0.5} if status == "scored" else {"reason": "as the test says"}
    return FrameEvent(index=index, time_s=index / 2, name=None, status=status, latency_ms=1, **result)


def marks_of(study):
    """Each finding's decision and note, if it has either."""
    review = Review.read(study)
    decisions = {name: change.value for name, (change, _) in review.marks.items()}
    marks = {name: (decisions.get(name), review.notes.get(name, "")) for name in {*decisions, *review.notes}}
    return {name: mark for name, mark in marks.items() if any(mark)}


def change(kind, subject, value, **more):
    """As the page sends it."""
    made = {"key": uuid.uuid4().hex, "made": time.time_ns() // 1_000_000}
    return made | {"kind": kind, "subject": subject, "value": value} | more


def decision(study, number, value):
    """On the finding as it now stands."""
    found = Overview.read(study).findings[number]
    return change("decision", number, value, frame_index=found.peak_index, last_index=found.last_index)


def store(study, *changes):
    for each in changes:
        store_change(study, CHANGE.validate_python(each))


def mark(state, number, value, note=None):
    """As a page does that shows this state."""
    (found,) = (each for each in state.state(0)["findings"] if each["id"] == number)
    decided = change("decision", number, value, frame_index=found["peak_index"], last_index=found["last_index"])
    for each in (decided, *([change("note", number, note)] if note else [])):
        state.change(CHANGE.validate_python(each))


def opened(page, url, finding=1, **view):
    page.goto(f"{url}#finding={finding}" + "".join(f"&{name}={value}" for name, value in view.items()))
    expect(page.locator("#selected")).to_contain_text(f"Finding {finding}:")
    return page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def saved(*pages):
    for page in pages:
        expect(page.locator("#saved")).to_have_text("All marks saved")


def look(page):
    """As long as a reader must, before a key decides."""
    page.evaluate(LOOKED)


def press(page, key):
    look(page)
    page.keyboard.press(key)


class Station:
    def __init__(self, folder, live=True):
        self.study, self.live, self.access = Study.create(folder), live, Access(port=0)
        self.index, self.state, self._serving = 0, None, ExitStack()
        self._findings, self._selector = Findings(), KeyFrameSelector(MASK)
        self.study.claim()
        self.record(entries([START]))

    def record(self, news, picture=None):
        self.study.append(news)
        if self.state and self.live:
            self.state.hear(news, picture)

    def frames(self, *scores, status="scored"):
        news = []
        for index, score in enumerate(scores, self.index):
            event, picture = frame(index, score, status), Picture(index, FRAMES[index % len(FRAMES)], _CAM)
            found = self._findings.update(index, event.time_s, score if event.flagged else None)
            news += [Entry(event, "", *self._selector.choose(picture, self._findings.open)), *entries(found)]
        self.index += len(scores)
        self.record(news, picture)

    def finding(self, *scores):
        """It takes 10 frames, with its flags first."""
        self.frames(*scores, *[0.1] * (10 - len(scores)))

    def end(self):
        self.record(entries([Tally(0).summary("stopped", self.index / 2).model_copy(update={"frames": self.index})]))
        self.study.close()

    def serve(self, **options):
        """On the port that it had before, if it has been served."""
        listener = self._serving.enter_context(replace(self.access, **options).listen())
        self.access = replace(self.access, **options, port=listener.getsockname()[1])
        self.state = PageState(Study(self.study.path.parent), MASK if self.live else None)
        self._serving.enter_context(serving(self.state, self.access, listener))
        return f"http://127.0.0.1:{self.access.port}/"

    def stop(self):
        self._serving.close()
        self.state = None

    def marks(self):
        return marks_of(self.study)


def stored(folder, findings=1, **patient):
    station = Station(folder, live=False)
    for _ in range(findings):
        station.finding(0.9)
    station.end()
    station.study.store_patient(Patient(**patient))
    return station.study
