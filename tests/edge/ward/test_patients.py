"""No patient's frame, mark or title reaches another's study, whatever befalls a ward."""

import errno
import json
import os
import random
import shutil
import time
from collections import Counter
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import PIL.Image
import pytest
from live import ask, eventually
from station import change, marks_of
from tools import SIZE, InlineWorker, ScriptedEngine, hanet, some_frames

from hanet.edge import HanetError, Progress, Study
from hanet.edge.core import clock
from hanet.edge.inference.policy import Policy
from hanet.edge.report.writing import write_report
from hanet.edge.study import database
from hanet.edge.study.overview import Overview
from hanet.edge.study.patient import confirm, joined
from hanet.edge.ward import engines, history
from hanet.edge.ward.config import BedConfig, WardConfig
from hanet.edge.ward.site import WardSite
from hanet.edge.ward.ward import Ward
from hanet.edge.web.access import Access
from hanet.edge.web.server import serving_site

PICTURE = some_frames(1)[0]


class World:
    """A ward with one watched bed. A frame's logit is the number of its patient, which its pixels carry."""

    def __init__(self, bundle, folder, monkeypatch):
        self.inbox, self.studies, self.monkeypatch = folder / "inbox", folder / "studies", monkeypatch
        self.inbox.mkdir()
        bed = BedConfig(name="bed", source=str(self.inbox), watch=True, start=False, fps=100)
        self.config = WardConfig(bundle=bundle.path, studies=self.studies, beds=[bed], precision="fp32")
        engine = ScriptedEngine(lambda frame: int(frame[SIZE // 2, SIZE // 2, 0]) / 10)
        monkeypatch.setattr(engines, "Worker", lambda spec, batches: InlineWorker(engine))
        self.boot, self.away_s, self.patient, self.number, self.written = 0, 0, 1, 0, Counter()
        monkeypatch.setattr(database, "since_boot", lambda: (str(self.boot), clock.since_boot()[1] + self.away_s))
        self.open()

    def open(self):
        self.ward = Ward(self.config, Policy(), None, lambda bed, event: None, Progress())
        self.bed = self.ward.beds["bed"]
        listener = self.ward.enter_context((access := Access(port=0)).listen())
        self.ward.enter_context(serving_site(partial(WardSite, self.ward), access, listener))
        self.url = access.url(listener, with_token=False)
        self.ward.wake()

    def close(self):
        self.ward.close()

    def note(self, study, text):
        """As a tab does that was opened on that study."""
        ask(f"{self.url}studies/{study}/changes", {"study": study, "change": change("note", 1, text)})

    def write(self, count=1):
        for _ in range(count):
            picture = PICTURE.copy()
            picture[SIZE // 2, SIZE // 2, 0], picture[SIZE // 2, 20, :2] = (
                self.patient,
                divmod(self.written.total(), 256),
            )
            PIL.Image.fromarray(picture).save(self.inbox / ".part.png")
            (self.inbox / ".part.png").replace(self.inbox / f"{self.number}.png")
            self.number += 1
            self.written[self.patient] += 1

    def start(self):
        self.bed.start(f"patient {self.patient}")

    def end(self):
        self.bed.end(self.bed.page_state.study.id)

    def all(self):
        return [Study(path.parent) for path in sorted(self.studies.glob("bed/*/study.db"))]

    def contents(self):
        return [(study.title, patients_in(study)) for study in self.all()]

    def settle(self):
        eventually(lambda: sum(len(found) for _, found in self.contents()) >= self.written.total())

    @contextmanager
    def full_disk(self):
        def refuse(*arguments):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with self.monkeypatch.context() as patch:
            patch.setattr(history, "write_atomically", refuse)
            patch.setattr(Study, "append", refuse)
            yield


def patients_in(study):
    scores = [event.score for event in study.events() if event.type == "frame"]
    return [round(10 * np.log(score / (1 - score))) for score in scores]


@pytest.fixture
def world(float_bundle, tmp_path, monkeypatch):
    with closing(World(float_bundle, tmp_path, monkeypatch)) as world:
        yield world


def test_start_works_while_the_next_receiver_writes_and_numbers_its_files_from_0_again(world):
    world.start()
    world.write(3)
    world.end()
    world.patient, world.number = 2, 0
    world.write()
    world.start()
    world.write(3)
    (world.inbox / "kept").mkdir()
    shutil.copy(world.inbox / "0.png", world.inbox / "kept" / "0.png")
    world.settle()
    world.end()
    assert world.contents() == [("patient 1", [1] * 3), (None, [2]), ("patient 2", [2] * 3)]
    assert [study.patient().confirmed for study in world.all()] == [True, False, True]
    assert all(Overview.read(study).complete for study in world.all())


def test_a_new_frame_under_an_old_name_is_read_and_one_that_is_only_touched_is_not(world):
    world.start()
    world.write(2)
    world.settle()
    world.number = 0
    (world.inbox / "1.png").touch()
    world.write()
    world.end()
    confirm(world.all()[0], same=False, title="patient one")
    assert world.contents() == [("patient one", [1] * 3)]


def test_a_beds_latest_study_is_the_one_begun_last_whatever_the_clock_said(world, monkeypatch):
    for patient, now in ((1, "2026-01-01"), (2, "1970-01-01")):
        monkeypatch.setattr(database, "utc_now", lambda now=now: f"{now}T00:00:00.000+00:00")
        world.bed.start(f"patient {patient}")
        world.end()
    world.close()
    world.open()
    assert eventually(lambda: json.loads(ask(f"{world.url}state")[1])["beds"][0]["latest"])["title"] == "patient 2"


def test_only_a_short_break_is_resumed_and_a_person_joins_or_names_the_rest(world):
    world.start()
    for away_s, boot in ((100, 0), (230, 0), (230, 1)):
        world.write()
        world.settle()
        world.close()
        world.away_s, world.boot = away_s, boot
        world.open()
    world.write()
    world.end()
    first, second, third = world.all()
    assert world.contents() == [("patient 1", [1, 1]), (None, [1]), (None, [1])]
    with pytest.raises(HanetError, match="not confirmed either"):
        confirm(third, same=True)
    confirm(second, same=True)
    confirm(third, same=False, title="another")
    assert [study.id for study in joined(first)] == [study.id for study in joined(second)] == [first.id, second.id]
    assert [study.title for study in world.all()] == ["patient 1", "patient 1", "another"]


def test_a_released_wards_bed_goes_on_into_a_study_that_is_not_confirmed(world):
    world.start()
    world.write()
    world.settle()
    world.close()
    (study,) = world.all()
    with study.marking() as stored:
        stored.executescript("DROP TABLE patients; DROP TABLE last_written; PRAGMA user_version = 3")
    record = {"study": study.path.parent.name, "bundle": str(world.config.bundle), "title": "patient 1"}
    (world.studies / "bed" / "bed.json").write_text(json.dumps(record | {"source_id": None, "ended": False}))
    world.open()
    world.write()
    world.end()
    assert world.contents() == [("patient 1", [1]), (None, [1])]


def test_a_live_stream_is_resumed_after_a_long_break_only_if_that_is_meant(world, tmp_path):
    world.start()
    world.close()
    world.away_s = 180
    command = "stream", world.config.bundle, world.inbox, "--watch", "--resume", "--out", world.all()[0].path.parent
    assert "broke off 3 minutes ago" in hanet(*command, status=2).stderr


@pytest.mark.parametrize("seed", range(3))
def test_no_frame_mark_or_title_reaches_another_patient_and_no_frame_is_lost(seed, world, tmp_path):
    chance, tabs, now = random.Random(seed), [], time.time

    def next_patient():
        world.patient += 1
        world.write(chance.randrange(2))

    def kill():
        """Like a killed process, it stores no summary."""
        if world.bed.running:
            world.settle()
        with world.full_disk():
            world.close()

    def end_on_a_full_disk():
        world.settle()
        with world.full_disk():
            world.end()

    for _ in range(14):
        step = chance.choice(["end", "end", "restart", "long break", "clock", "report"])
        if not world.bed.running:
            world.start()
        tabs.append((world.bed.page_state.study.id, world.patient))
        world.write(chance.randrange(1, 4))
        if step == "end":
            chance.choice([world.end, end_on_a_full_disk])()
            next_patient()
        if step == "clock":
            jump = chance.choice([-now(), 3600, -3600])
            world.monkeypatch.setattr(time, "time", lambda jump=jump: now() + jump + 60)
        if step == "report":
            write_report(
                chance.choice(world.all()[:-1] or world.all()), tmp_path / f"{len(tabs)}" / "report.html", "time"
            )
        if step in ("restart", "long break") or chance.random() < 0.3:
            chance.choice([world.close, kill])()
            if step == "long break":
                world.boot, world.away_s = chance.choice([(world.boot + 1, 0), (world.boot, world.away_s + 121)])
                next_patient()
                for study in world.all():
                    study.path.touch()
            world.open()
        study, patient = chance.choice(tabs)
        world.note(study, f"patient {patient}")
        if patient != world.patient:
            with pytest.raises(HanetError, match="not the one under way"):
                world.bed.end(study)
    if not world.bed.running:
        world.start()
    world.settle()
    world.end()
    contents = world.contents()
    assert Counter(patient for _, found in contents for patient in found) == +world.written
    assert all(title is None or {f"patient {each}" for each in found} <= {title} for title, found in contents)
    notes = [(note, patients_in(study)) for study in world.all() for _, note in marks_of(study).values()]
    assert notes
    assert all({f"patient {each}" for each in found} == {note} for note, found in notes)
    assert all(Overview.read(study).end_s < 1000 for study in world.all())
