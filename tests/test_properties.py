"""Rules that must hold for any input. The examples are drawn from a fixed seed."""

import csv
import json
import math
import shutil
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tools import FakeClock, InlineWorker, ScriptedEngine, some_frames, write_images

from hanet.edge import Bundle, HanetError, Monitor, Source
from hanet.edge.bundle.folder import write_manifest
from hanet.edge.pipeline.findings import Findings
from hanet.edge.study.overview import Overview
from hanet.evaluation import read_labels

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
MANIFEST = (Path(__file__).parent / "formats" / "manifest-1.json").read_text()
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)
FRAMES = some_frames(5)


@seeded
@given(st.data())
def test_a_changed_manifest_is_refused_by_name_or_survives_being_written_again(tmp_path, data):
    holder = content = json.loads(MANIFEST)
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3))):
            break
        holder = holder[key]
    if data.draw(st.booleans()):
        holder[key] = data.draw(JSON)
    else:
        del holder[key]
    (tmp_path / "manifest.json").write_text(json.dumps(content))
    try:
        bundle = Bundle(tmp_path)
    except HanetError as error:
        message = str(error)
    else:
        write_manifest(tmp_path, bundle.manifest)
        assert (Bundle(tmp_path).manifest, 0 < bundle.threshold <= 1) == (bundle.manifest, True)
        return
    assert "manifest.json is not valid" in message or "newer release" in message


@seeded
@given(
    rows=st.lists(
        st.tuples(st.sampled_from(["ulcer", "normal", "polyp"]), st.text("aé ,;|\"'=<腸", max_size=6)),
        min_size=1,
        max_size=9,
    ),
    separator=st.sampled_from(",;\t|"),
    spelling=st.sampled_from([str.lower, str.upper, str.title]),
    columns=st.permutations(range(3)),
    dress=st.tuples(
        st.booleans(), st.booleans(), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig"])
    ),
)
def test_a_label_file_reads_the_same_however_it_is_saved(tmp_path, rows, separator, spelling, columns, dress):
    titled, gappy, line_end, encoding = dress
    cells = [[f"{number}{name}.jpg", spelling(label), f"c{name}c"] for number, (label, name) in enumerate(rows)]
    with (tmp_path / "labels.csv").open("w", encoding=encoding, newline="") as file:
        table = csv.writer(file, delimiter=separator, lineterminator=line_end)
        table.writerows([["Ward 3, March"], []] * titled)
        for row in [[spelling(name) for name in ("file", "label", "case")], *cells]:
            table.writerows([[row[column] for column in columns], *[["", "", ""]] * gappy])
    found = [(sample.file, sample.kind, sample.case) for sample in read_labels(tmp_path / "labels.csv").samples]
    kinds = {"ulcer": "lesion", "normal": "normal", "polyp": "other"}
    assert found == [(file, kinds[label.lower()], case) for file, label, case in cells]


@seeded
@given(
    st.lists(
        st.sampled_from(
            [b"a.jpg", b"ulcer", b"normal", b",", b";", b"\n", b"\r", b'"', b"/", b"\0", b"..", b"1%", b"x" * 300]
        )
        | st.binary(max_size=3),
        max_size=25,
    )
)
def test_any_label_file_is_read_or_refused_by_name(tmp_path, pieces):
    (tmp_path / "labels.csv").write_bytes(b"file,label,area\n" + b"".join(pieces))
    try:
        said = read_labels(tmp_path / "labels.csv").name
    except HanetError as error:
        said = str(error)
    assert "labels.csv" in said


@seeded
@given(st.lists(st.tuples(st.sampled_from([0.25, 0.5, 1.5, 2, 2.5]), st.none() | st.floats(0.5, 1)), max_size=40))
def test_findings_are_exactly_the_runs_of_flags_no_more_than_2_s_apart_and_30_s_long(steps):
    findings, time_s, events, runs = Findings(), 0, [], []
    for index, (step, score) in enumerate(steps):
        time_s += step
        events += (news := findings.update(index, time_s, score))
        if score is not None:
            # A quiet frame at exactly 2 s closes the finding, and a flag at that moment continues it.
            if opens := not runs or time_s - runs[-1][-1][1] > 2 or time_s - runs[-1][0][1] > 30:
                runs.append([])
            runs[-1].append((index, time_s, score))
            assert any(event.state == "open" for event in news) == opens
    events += findings.close()
    assert [(event.id, event.state) for event in events] == [
        (n + 1, state) for n in range(len(runs)) for state in ("open", "closed")
    ]
    assert [(e.first_index, e.last_index, e.flags, e.peak_index) for e in events[1::2]] == [
        (run[0][0], run[-1][0], len(run), max(run, key=lambda flag: flag[2])[0]) for run in runs
    ]


@settings(seeded, max_examples=40)
@given(
    st.lists(
        st.sampled_from(["normal", "normal", "other", "ulcer", "nan", "raises", "blank", "junk"]),
        min_size=1,
        max_size=25,
    ),
    st.booleans(),
)
def test_every_frame_gets_exactly_one_status(prefiltered, tmp_path, monkeypatch, kinds, realtime):
    images = dict(zip(("normal", "other", "ulcer", "nan", "raises"), FRAMES, strict=True))
    log_odds = dict(zip((frame.tobytes() for frame in FRAMES), (-3, -2, 3, math.nan, None), strict=True))
    engine = ScriptedEngine(lambda frame: log_odds[frame.tobytes()] + 0)
    monkeypatch.setattr("hanet.edge.pipeline.monitor.Worker", lambda job, batches: InlineWorker(engine))
    folder = write_images(
        Path(tempfile.mkdtemp(dir=tmp_path)) / "images", [images.get(kind, FRAMES[0] * 0) for kind in kinds]
    )
    for index in (index for index, kind in enumerate(kinds) if kind == "junk"):
        (folder / f"{index}.png").write_text("junk")
    monitor = Monitor(prefiltered, Source(folder), folder.parent / "study", realtime=realtime, clock=FakeClock())
    events = list(monitor.events())
    frames = [event for event in events if event.type == "frame"]
    assert [frame.index for frame in frames] == list(range(len(kinds)))
    allowed = {
        "ulcer": {"scored"},
        "nan": {"failed"},
        "raises": {"failed"},
        "blank": {"unreadable"},
        "junk": {"unreadable"},
    }
    for frame, kind in zip(frames, kinds, strict=True):
        assert frame.status in allowed.get(kind, {"scored", "skipped"}) | ({"dropped"} if realtime else set())
        assert (frame.status == "scored") == (frame.score is not None) == (frame.reason is None)
        assert frame.flagged == (kind == "ulcer" if frame.status == "scored" else None)
    counts = {status: count for status, count in events[-1].counts.items() if count}
    assert (counts, sum(counts.values())) == (Overview.read(monitor.study).counts, len(kinds))
    shutil.rmtree(folder.parent)
