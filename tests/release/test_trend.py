import shutil

from station import START, Station, decision, frame, store
from tools import hanet, hanet_json

from hanet.edge.study import database
from hanet.edge.study.database import Entry, entries


def test_each_release_and_month_has_its_flags_unfamiliar_frames_and_dismissals(tmp_path, monkeypatch):
    for name in ("a", "b"):
        made = Station(tmp_path / "bed" / name)
        made.frames(0.1, 0.1)
        made.record([Entry(START.model_copy(update={"installed": "0002-b"}), "2031-05-01T10:00:00.000+00:00")])
        for scores in ((0.6,), (0.9, 0.6), (0.7,)):
            made.finding(*scores)
        made.frames(0.1, status="dropped")
        made.record(entries([frame(made.index + i).model_copy(update={"unfamiliar": "hue"}) for i in range(6)]))
        store(made.study, decision(made.study, 1, "dismissed"), decision(made.study, 2, "confirmed"))
        made.study.close()
    shutil.copytree(tmp_path / "bed/a", tmp_path / "copy")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/study.db").write_text("not a study")
    parsed, parse = [], database.parse_event
    monkeypatch.setattr(database, "parse_event", lambda text: parsed.append(text) or parse(text))

    told = hanet_json("info", tmp_path)
    (later,), (earlier,) = ([row for row in told["trend"] if (row["release"] == "0002-b") == own] for own in (1, 0))
    assert (told["studies"], len(told["warnings"]), earlier["frames"], earlier["dismissed_share"]) == (2, 1, 4, None)
    expected = {"month": "2031-05", "studies": 2, "frames": 72, "unfamiliar": 12, "reviewed": 4, "dismissed_share": 0.5}
    assert later.items() >= expected.items()
    assert round(later["flags_per_hour"]) == 4 * 3600 / 18
    assert not [text for text in parsed if '"flagged":false' in text]
    assert "50% of 4" in hanet("info", tmp_path).stdout


def test_runs_that_differ_in_any_class_threshold_have_rows_of_their_own(tmp_path, monkeypatch):
    for name, value in (("a", 0.2), ("b", 0.3)):
        thresholds = {"ulcer": 0.5, "bleeding": value}
        monkeypatch.setattr("station.START", START.model_copy(update={"thresholds": thresholds}))
        (made := Station(tmp_path / name)).frames(0.1)
        made.end()
    assert [row["thresholds"]["bleeding"] for row in hanet_json("info", tmp_path)["trend"]] == [0.2, 0.3]
    assert "bleeding 0.3" in hanet("info", tmp_path).stdout
