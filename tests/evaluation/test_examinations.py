import csv
import datetime
import json
import os
import shutil

import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tools import SIZE, as_passed, hanet, hanet_events, hanet_json, write_images

from hanet.calibration.alarm import tune_alarm
from hanet.edge import Bundle, HanetError, Reading
from hanet.edge.bundle.criteria import Criteria
from hanet.edge.bundle.folder import write_manifest
from hanet.edge.bundle.manifest import AlarmRule, Offset, Used
from hanet.edge.bundle.model import Classes
from hanet.edge.core.progress import SILENT
from hanet.edge.imaging.frames import frame_hash
from hanet.edge.imaging.image_files import read_image
from hanet.edge.pipeline.alarm import Alarm
from hanet.edge.pipeline.findings import Findings
from hanet.evaluation import LabelOptions, read_labels
from hanet.evaluation.examinations.counting import LabelledRecording, finding_starts, flags_at
from hanet.evaluation.examinations.lesions import Truth, read_examinations
from hanet.evaluation.examinations.rows import LesionOptions
from hanet.evaluation.examinations.scores import RecordingScores, ScoringJob
from hanet.evaluation.labels import case_hash
from hanet.evaluation.synthetic import SyntheticStudy
from hanet.evaluation.tables import read_table

HEADER = "recording,first frame,last frame,label\n"
ENGINE = "--backend", "openvino", "--precision", "fp32"


def scored(scores, fps=2, **others):
    count = len(scores)
    usual = {"labels": np.zeros(count, int), "views": np.zeros((count, 36)), "skipped": np.zeros(count, bool)}
    nothing = dict.fromkeys(
        ("unfamiliar", "pictured", "pictures", "problems", "appearances", "embeddings"), np.zeros(0)
    )
    return RecordingScores((np.arange(count) / fps).round(6), np.array(scores, float), **usual | others, **nothing)


@pytest.fixture
def read(tmp_path):
    """Reads a table's text. Its recordings are empty files, so it can give frames alone."""
    for name in ("a.mp4", "videos/B.avi"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def reader(text, classes=None, **options):
        (tmp_path / "labels.csv").write_text(text)
        return read_examinations(tmp_path / "labels.csv", classes or Classes(), Reading(), LesionOptions(**options))

    return reader


def lesions_of(exams):
    return [[lesion.frames.tolist() for lesion in exam.lesions] for exam in exams.items]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.mp4,1,2,ulcer\na.mp4,4,4,ulcer\nvideos/B.avi,,,normal\n",
        "Lesions\n\nVideo;Start_Frame;End_Frame;Class\nA;1;2;Ulcer\n;;;\nA;4.0;4.0;AU\nb;;;\n",
        "file\tfrom\tto\nC:\\exams\\a.mp4\t1\t2\na\t4\t4\na\t4\t4\nb.avi\t-\t-\n",
        "Name,recording,first,last,Pathology\nx,a,1,2,ulcer\nx,a,4,4,ulcer\nx,b,0,5,normal\n",
        "recording,first,last,lesion\na,1,2,ulcer\na,4,4,ulcer\nb,0,5,normal\n",
        "recording,first,last,lesion\na,1,2,-\na,4,4,-\nb,,,\n",
        "video,id,first,last\n/data/upload/3/0a1b2c3d-a.mp4,0,1,2\na,1,4,4\n/data/local-files/?d=videos/B.avi,1,,\n",
        "recording,frame\na,2\na,1\na,4\nb,\n",
    ],
)
def test_labels_as_people_keep_them(text, read):
    exams = read(text)
    assert lesions_of(exams) == [[[1, 2], [4]], []]
    assert [exam.truth(6).tolist() for exam in exams.items] == [[0, 1, 1, 0, 1, 0], [0] * 6]
    assert "taken as normal" in exams.notes[0]


def test_a_lesion_column_joins_rows_and_a_class_stays_its_own(read):
    text = "recording,first,last,label,lesion\na,0,1,ulcer,x\na,5,5,ulcer,X\na,7,8,bleed,\na,9,9,polyp,\n"
    both = Classes(names=("normal", "ulcer", "bleed"), flagged=("ulcer", "bleed"))
    assert [(each.label, len(each.frames)) for each in read(text, both).items[0].lesions] == [
        ("ulcer", 3),
        ("bleed", 2),
    ]
    assert "1 'bleed', 1 'polyp'" in read(text).notes[-1]
    assert lesions_of(read(text, labels=LabelOptions(ulcer=["polyp"]))) == [[[9]]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,5,2,ulcer", "ends before it begins"),
        ("a,1.200,1300,ulcer", "thousands separator"),
        ("a,1.5,2,ulcer", "not a whole frame number"),
        ("a,1,,ulcer", "not a whole frame number"),
        ("a,,,ulcer", "has no first and last frame"),
        ("a,1,2,sore", "Say which count with --ulcer"),
        ("a,1,2,ulcer\nc,1,2,ulcer", "1 of the 2 recordings .* missing: c"),
        (",1,2,ulcer", "names no recording"),
        ("a,1,2,ulcer\na,3,4,", "no label in rows 3"),
        ("a,1,2,ulcer/normal", "row 2 has conflicting labels"),
    ],
)
def test_a_bad_row_is_refused_by_name(rows, message, read):
    with pytest.raises(HanetError, match=message):
        read(HEADER + rows)


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("ulcer;polyp;stomach;good view", ["1;0;1;0", "1;1;1;1", "0;0;1;1", "0;1;0;0"]),
        ("Is ulcer;Polyp;reviewed", ["yes;no;yes", "Y;Y;yes", "no;no;yes", "no;yes;no"]),
        ("Ulcer;Polyp;Normal;Pylorus", ["x;;;", "X;x;;", ";;x;x", ";;;x"]),
        ("label", ["ulcer", "polyp, ulcer", "normal|stomach", "polyp/blood"]),
        ("choice", ["Ulcer", '{"choices": ["Polyp", "Ulcer"]}', '["Normal"]', "Polyp"]),
        ("seen", ["['AU']", "['polyp', 'U>10']", "N", "no erosion/ulcer"]),
        ("label", ["no bleeding | ulcer", "ulcer, no blood", "negative", "polyp, negative for erosion/ulcer"]),
        ("ulcer;polyp;sex", ["1;0;0", "1;1;1", "0;0;1", "0;1;0"]),
    ],
)
def test_labels_mean_the_same_in_a_recording_as_in_a_set_of_images(heading, cells, read, tmp_path):
    exams = read(f"video;frame;{heading}\n" + "".join(f"a;{at};{cell}\n" for at, cell in enumerate(cells)))
    assert exams.items[0].truth(4).tolist() == [Truth.LESION, Truth.LESION, Truth.NORMAL, Truth.UNLABELLED]
    (path := tmp_path / "set.csv").write_text(
        f"file;{heading}\n" + "".join(f"{at}.png;{cell}\n" for at, cell in enumerate(cells))
    )
    assert [sample.kind for sample in read_labels(path).samples] == ["lesion", "lesion", "normal", "other"]


def test_a_comma_after_a_denial_is_asked_about(read):
    with pytest.raises(HanetError, match="may or may not deny 'ulcer'"):
        read("video;frame;label\na;1;no blood, ulcer\n")


def test_only_zeros_that_are_written_mean_normal(read):
    text = "video,frame,ulcer,colon\na,0,1,1\na,1,0,1\na,2,,1\n"
    with pytest.raises(HanetError, match="no label in rows 4"):
        read(text)
    assert read(text, rest="unlabelled").items[0].truth(3).tolist() == [Truth.LESION, Truth.NORMAL, Truth.UNLABELLED]
    assert lesions_of(read(text, rest="normal", labels=LabelOptions(label_column="ulcer"))) == [[[0]]]


@pytest.mark.parametrize("heading", ["sore", "label", "type", "lesion", "stomach"])
def test_a_column_of_0_and_1_with_an_unknown_heading_is_refused_by_name(heading, read):
    text = f"video,frame,{heading}\na,0,0\na,1,1\n"
    with pytest.raises(HanetError, match=f"under '{heading}'"):
        read(text)
    assert lesions_of(read(text, labels=LabelOptions(ulcer=["1"], normal=["0"]))) == [[[1]]]
    assert lesions_of(read(text, labels=LabelOptions(ulcer=[heading]))) == [[[1]]]


def test_a_row_with_two_flagged_labels_is_a_lesion_of_each(read):
    both = Classes(names=("normal", "ulcer", "bleed"), flagged=("ulcer", "bleed"))
    for text in (HEADER + "a,1,2,ulcer + bleed + AU\n", "recording,first,last,bleed,ulcer,lesion\na,1,2,1,1,1\n"):
        assert [lesion.label for lesion in read(text, both).items[0].lesions] == ["bleed", "ulcer"]


@pytest.mark.parametrize(
    ("numbers", "ends", "choice", "expected"),
    [
        (range(20), "5,6", None, [5, 6]),
        (range(0, 100, 5), "48,60", None, [10, 11, 12]),
        (range(0, 100, 5), "6,7", None, [6, 7]),
        (range(1, 21), "0,1", None, [0, 1]),
        (range(1, 21), "19,20", None, [18, 19]),
        (range(1, 21), "5,6", "names", [4, 5]),
        (range(0, 100, 5), "5,10", "Names", [1, 2]),
        (range(0, 100, 5), "5,6", "positions", [5, 6]),
        (range(1, 21), "5,6", None, "Give --frame-numbers names or --frame-numbers positions"),
        (range(0, 100, 5), "5,10", None, "begin at c2_5_v1.png by the numbers .* at c2_25_v1.png by position"),
        (range(0, 100, 5), "6,7", "names", r"row 2 \(6 to 7\) does not fit the names"),
        (range(0, 100, 5), "90,120", None, "has frames 0 to 19, .* does not fit the names"),
        (range(20), "5,6", "both", "choose from names and positions"),
    ],
)
def test_frame_numbers_are_not_taken_as_positions_against_the_files_names(
    numbers, ends, choice, expected, read, tmp_path
):
    (tmp_path / "exam").mkdir()
    for number in numbers:
        (tmp_path / f"exam/c2_{number}_v1.png").touch()
    if isinstance(expected, str):
        with pytest.raises(HanetError, match=expected):
            read(f"{HEADER}exam,{ends},ulcer", frame_numbers=choice)
    else:
        assert lesions_of(read(f"{HEADER}exam,{ends},ulcer", frame_numbers=choice)) == [[expected]]


def test_times_are_refused_where_a_players_differ_from_the_capsules(video, tmp_path):
    (table := tmp_path / "labels.csv").write_text(f"recording,start,end\n{video},0:02,0:03.5\n")

    def frames(fps, times=None):
        return lesions_of(read_examinations(table, Classes(), Reading(fps), LesionOptions(times=times)))[0][0]

    assert frames(2) == frames(1, "player") == [4, 5, 6, 7]
    assert frames(1, "capsule") == [2, 3]
    with pytest.raises(HanetError, match="ambiguous: give --times"):
        frames(1)
    table.write_text(f"recording,start time,end time\n{video},29,30\n")
    assert frames(2) == [58, 59]
    table.write_text(f"recording,time\n{video},10.3\n")
    assert frames(2) == [20]
    table.write_text(f"recording,start time,end frame\n{video},10,30\n")
    with pytest.raises(HanetError, match="both as frames, or both as times"):
        frames(2)


def test_a_time_in_a_workbook_is_read_as_it_shows(tmp_path):
    (book := openpyxl.Workbook()).active.append(["start", "end"])
    book.active.append([datetime.time(1, 30), datetime.time(1, 30)])
    book.active["A2"].number_format = "h:mm"
    book.save(tmp_path / "labels.xlsx")
    assert read_table(tmp_path / "labels.xlsx", ["start"]).rows[0].cells == ["1:30", "01:30:00"]


def test_frames_with_no_score_are_no_hours_without_a_false_finding(read):
    each = LabelledRecording(read(HEADER + "a,5,5,ulcer").items[0], scored([0.1] * 4).padded(10, 0.5), 0.5)
    assert (each.hours * 3600, each.normal_frames, each.count(0.5, None).found.tolist()) == (
        pytest.approx(2),
        4,
        [False],
    )


def test_kvasirs_metadata_gives_its_ulcer_runs_and_leaves_the_rest_unlabelled(real_data, tmp_path):
    table = shutil.copy(real_data / "label-layouts/kvasir-capsule/metadata.csv", tmp_path / "metadata.csv")
    for video in {line.split(";")[1] for line in table.read_text().splitlines()[1:]}:
        (tmp_path / f"{video}.mp4").touch()
    exams = read_examinations(table, Classes(), Reading(), LesionOptions())
    lengths = [len(frames) for exam in lesions_of(exams) for frames in exam]
    assert (len(exams.items), len(lengths), sum(lengths), sum(n < 3 for n in lengths)) == (43, 108, 854, 35)
    assert {exam.rest for exam in exams.items} == {Truth.UNLABELLED}


def test_a_finding_where_nothing_is_labelled_is_not_judged(read):
    exams = read("video_id;frame_number;finding_class\na;0;Ulcer\na;10;Normal clean mucosa\na;11;Normal clean mucosa\n")
    each = LabelledRecording(exams.items[0], scored([float(index % 10 == 0) for index in range(30)]), 0.5)
    counted = each.count(0.5, None)
    assert (counted.true.tolist(), counted.false.tolist()) == ([True, False, False], [False, True, False])
    assert (each.hours * 3600, each.unlabelled_hours * 3600) == pytest.approx((1.5, 13.5))


@settings(deadline=None, max_examples=150)
@given(st.integers(0, 1 << 30), st.sampled_from([0.4, 2, 3]), st.sampled_from([None, (2, 3), (3, 5)]), st.floats(0, 1))
def test_the_rules_on_arrays_are_the_pipelines(seed, fps, window, threshold):
    random = np.random.default_rng(seed)
    rule = window and AlarmRule(needed=window[0], window=window[1], at_once=0.95, fps=fps)
    scores = np.where(random.random(300) < 0.05, np.nan, random.random(300))
    views = np.cumsum(random.random(300) < 0.01)[:, None] * np.full(36, 2.0)
    labels, skipped = np.cumsum(random.random(300) < 0.005) % 2, (random.random(300) < 0.1) & ~np.isnan(scores)
    recording = scored(scores, fps, views=views, labels=labels)
    alarm, findings, flags, firsts = Alarm(threshold, rule), Findings(), [], []
    for index, (time_s, score) in enumerate(zip(recording.times, scores, strict=True)):
        flags.append(bool(alarm.update(None if skipped[index] or np.isnan(score) else score, skipped[index])))
        news = findings.update(index, time_s, score if flags[-1] else None, views[index], str(labels[index]))
        firsts += [finding.first_index for finding in news if finding.state == "open"]
    assert flags_at(scores, skipped, threshold, rule).tolist() == flags
    assert np.flatnonzero(flags)[finding_starts(recording, np.flatnonzero(flags))].tolist() == firsts


def test_a_rule_is_taken_when_it_finds_more_and_what_it_loses_is_stated(float_bundle, read):
    """Lone false scores of 0.7 lie above long lesions of 0.6. Of two lesions one frame long, one is certain."""
    scores = np.append(np.full(400, 0.01), np.full(400, np.nan))
    scores[10:200:10], scores[300:305], scores[320:325], scores[340], scores[360] = 0.7, 0.6, 0.6, 0.999, 0.6
    exams = read(HEADER + "a,300,304,ulcer\na,320,324,ulcer\na,340,340,ulcer\na,360,360,ulcer\n")

    class Cache(dict):
        bundle, reading, identities = float_bundle, Reading(), dict.fromkeys([exams.items[0].path], "id")

        def __getitem__(self, exam):
            return scored(scores)

    float_bundle.store_heat_map_offset("tune", Offset(x=0, y=0, frames=8))  # So that no frame need be read.
    tuned = tune_alarm(Cache(), exams, 0, SILENT)
    assert (tuned.without_alarm.lesions_found, tuned.chosen.lesions_found, tuned.chosen.alarm.needed) == (1, 3, 2)
    assert (tuned.lost, tuned.short_lost, tuned.lost_to_alarm) == (["a: from frame 360"], 1, 1)
    assert (tuned.chosen.false_findings_per_hour, tuned.chosen.mean_delay_s) == (0, pytest.approx(1 / 3))
    assert Bundle(float_bundle.path).alarm_rule(tuned.chosen.threshold, 2) == tuned.chosen.alarm
    assert float_bundle.manifest.threshold.specificity == pytest.approx(1 - 19 / 388)
    assert tune_alarm(Cache(), exams, 0, SILENT, alarm=False).chosen == tuned.without_alarm


@pytest.fixture(scope="session")
def archive(once):
    """A video and a folder. One true lesion has no label, and one label has no lesion."""

    def make(folder):
        first, second = (SyntheticStudy(seed, 90, size=SIZE, ulcer_every=30) for seed in (31, 32))
        write_images(folder / "=<b>", list(second))
        first.write_video(folder / "first.mp4")
        rows = [("first.mp4", span) for span in first.lesions[1:]] + [("=<b>", s) for s in [*second.lesions, [0]]]
        (folder / "labels.csv").write_text(HEADER + "".join(f"{name},{s[0]},{s[-1]},ulcer\n" for name, s in rows))

    return once("archive", make) / "labels.csv"


def counted_from_scans(bundle, table, out, *options):
    with table.open() as file:
        rows = list(csv.DictReader(file))
    counts = dict.fromkeys(("lesions_found", "false_findings", "skipped"), 0)
    for number, name in enumerate({row["recording"] for row in rows}):
        events = hanet_events("scan", bundle, table.parent / name, "--out", out / str(number), *options)
        spans = [{*range(int(r["first frame"]), int(r["last frame"]) + 1)} for r in rows if r["recording"] == name]
        flags = {event["index"] for event in events if event["type"] == "frame" and event["flagged"]}
        findings = [range(e["first_index"], e["last_index"] + 1) for e in events if e.get("state") == "closed"]
        counts["lesions_found"] += sum(bool(span & flags) for span in spans)
        counts["false_findings"] += sum(all(span.isdisjoint(finding) for span in spans) for finding in findings)
        counts["skipped"] += events[-1]["counts"]["skipped"]
    return counts


def test_the_counts_are_those_of_a_scan_and_another_threshold_scores_nothing(
    prefiltered, archive, tmp_path, monkeypatch
):
    command = "evaluate", prefiltered.path, archive, "--out", tmp_path / "out", *ENGINE
    result = hanet_json(*command)
    expected = counted_from_scans(prefiltered.path, archive, tmp_path / "scans", *ENGINE)
    assert {name: result[name] for name in expected} == expected
    assert (result["lesions"], result["lesions_found"], result["hours"]) == (6, 5, pytest.approx(90 / 3600))
    assert min(expected.values()) > 0
    page = (tmp_path / "out/evaluation.html").read_text()
    assert (page.count("data:image/jpeg"), "<b>," in page) == (1 + result["false_findings"], False)
    assert "'=<b>" in (tmp_path / "out/lesions.csv").read_text()
    assert json.loads((tmp_path / "out/evaluation.json").read_text()) == result
    assert (result["outcome"], "would not use" in str(result["warnings"])) == ("inconclusive", False)
    assert "it finds 5 lesions, and the gate takes 34; this stores no verdict" in result["conclusion"]
    assert (result["data_sha256"] in page, "and the gate takes 34" in page) == (True, True)
    monkeypatch.setattr(ScoringJob, "run", None)
    assert hanet_json(*command, "--threshold", 1)["findings"] == 0
    prefiltered.store_criteria(Criteria(min_lesions_found=0.9))
    write_manifest(prefiltered.path, prefiltered.manifest.model_copy(update={"verdicts": ()}))
    said = " ".join(hanet(*command).output.split())
    assert "falls short, since the share of lesions found is 0.8333, below --min-lesions-found 0.9" in said
    assert "a shortcut that a run would not use: the prefilter is off until" in said
    assert f"from data with the hash {result['data_sha256'][:16]}" in said
    assert Bundle(prefiltered.path).manifest.verdicts == ()
    assert "never overwritten" in hanet(*command, "--out", tmp_path / "scans", status=2).stderr


def test_an_interrupted_evaluation_goes_on(float_bundle, archive, tmp_path, monkeypatch):
    run, begun = ScoringJob.run, []

    def interrupted(job, progress):
        begun.append(job.recording.name)
        if len(begun) == 2:
            raise KeyboardInterrupt
        return run(job, progress)

    monkeypatch.setattr(ScoringJob, "run", interrupted)
    for status in (130, 0):
        hanet("evaluate", float_bundle.path, archive, "--out", tmp_path / "out", status=status)
    assert begun == ["first.mp4", "=<b>", "=<b>"]


def test_the_cache_knows_content_and_keeps_no_failed_read(float_bundle, study, tmp_path, monkeypatch):
    frames = list(study)[:6]
    folder, table = write_images(tmp_path / "exam", [*frames, frames[0] * 0]), tmp_path / "labels.csv"
    table.write_text(f"{HEADER}exam,1,1,ulcer\n")

    def evaluated():
        result = hanet_json("evaluate", float_bundle.path, table, "--out", tmp_path / "out", status=3)
        return result["unscored"], len(list(tmp_path.rglob("*.npz"))), result["data_sha256"]

    def refuse(path):
        raise HanetError("Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr("hanet.edge.sources.images.read_image", lambda p: refuse(p) if p.stem == "2" else read_image(p))
        assert evaluated()[:2] == (2, 0)
    whole = evaluated()
    assert whole[:2] == (1, 1)
    content, stamp = (folder / "3.png").read_bytes(), (folder / "3.png").stat().st_mtime_ns
    (folder / "3.png").write_bytes(bytes(len(content)))
    os.utime(folder / "3.png", ns=(stamp, stamp))
    damaged = evaluated()
    assert (damaged[:2], damaged[2] == whole[2]) == ((2, 1), False)
    (folder / "3.png").write_bytes(content)
    folder.rename(tmp_path / "moved")
    table.write_text(f"{HEADER}moved,1,1,ulcer\n")
    monkeypatch.setattr(ScoringJob, "run", None)
    assert evaluated() == whole


def test_what_a_model_was_trained_on_is_refused(float_bundle, exported, sets, archive, tmp_path, monkeypatch):
    def refusal(used, *command):
        write_manifest(float_bundle.path, float_bundle.manifest.model_copy(update={"trained": used}))
        said = hanet(*command, "--out", tmp_path / "out", status=2).stderr
        assert not (tmp_path / "out").exists()
        return said

    evaluate, compare = ("evaluate", float_bundle.path, archive), ("compare", exported.path, float_bundle.path)
    frame = Used.of([frame_hash(read_image(archive.parent / "=<b>/4.png"))], (), ())
    assert "4.png of =<b> was used to train" in refusal(frame, *evaluate)
    monkeypatch.setattr("hanet.edge.inference.engines.EngineSpec.open", None)
    for command in (evaluate, (*compare, archive, "--cache", tmp_path / "cache")):
        assert "used to train float-bundle: first.mp4" in refusal(Used.of(["0"], (), [case_hash("first")]), *command)
    case = Used.of((), [case_hash("synthetic-13-2")], ())
    assert "used to train float-bundle: synthetic-13-2" in refusal(case, *compare, sets["verify"])


def test_a_cluster_gives_what_one_machine_does(float_bundle, archive, tmp_path):
    from distributed import LocalCluster

    def evaluated(name, *options):
        result = hanet_json("evaluate", float_bundle.path, archive, "--out", tmp_path / name, *options)
        return result | {"created": None}

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        spread = evaluated("spread", "--scheduler", cluster.scheduler_address, "--cache", tmp_path / "cache")
        assert cluster.scheduler.n_tasks == 2
    assert spread == evaluated("alone")


def test_a_tuned_rule_reaches_the_runs(float_bundle, archive, tmp_path):
    tuned = hanet_json("tune", float_bundle.path, archive, "--false-findings-per-hour", 130)
    measured = hanet_json("evaluate", float_bundle.path, archive, "--out", tmp_path / "out")
    assert (tuned["lesions"], tuned["lesions_found"]) == (6, measured["lesions_found"])
    assert tuned["false_findings_per_hour"] == pytest.approx(measured["false_findings_per_hour"]["value"])
    assert (tuned["false_findings_per_hour"] <= 130, tuned["lesions_found"] >= 5) == (True, True)
    assert bool(tuned["alarm"]) == (tuned["lesions_found"] > tuned["without_alarm"]["lesions_found"])
    assert Bundle(float_bundle.path).manifest.profiles["recordings"].frames == 180
    (tmp_path / "cut.csv").write_text("file,label,case\n0.png,normal,first\n1.png,ulcer,first\n")
    refused = hanet("verify", float_bundle.path, tmp_path / "cut.csv", "--root", archive.parent, status=2)
    assert "were used to tune" in refused.stderr
    rule, stored = AlarmRule(needed=3, window=5, at_once=1, fps=2), Bundle(float_bundle.path).manifest.threshold
    float_bundle.store_threshold(stored.model_copy(update={"value": 0.5, "alarm": rule}))
    result = hanet_json("evaluate", float_bundle.path, archive, "--out", tmp_path / "out")
    assert "a run would not use: the alarm rule is off" in str(result["warnings"])
    expected = counted_from_scans(as_passed(float_bundle).path, archive, tmp_path / "scans")
    assert ({name: result[name] for name in expected}, result["median_delay_s"]) == (expected, 1)
    assert "2 of the recordings were used to tune" in str(result["warnings"])
    other = hanet_events("scan", float_bundle.path, archive.parent / "first.mp4", "--fps=3", "--out", tmp_path / "s")[0]
    assert (other["alarm"], "the alarm rule is off" in str(other["warnings"])) == (None, True)


def test_a_label_past_the_end_is_refused_before_any_scoring(float_bundle, video, tmp_path):
    (tmp_path / "labels.csv").write_text(f"{HEADER}{video},58,60,ulcer\n")
    refused = hanet("evaluate", float_bundle.path, tmp_path / "labels.csv", "--out", tmp_path / "out", status=2)
    assert "has frames 0 to 59, which leaves out row 2" in refused.stderr
    assert not list(tmp_path.rglob("*.npz"))


def test_two_bundles_are_compared_at_one_sensitivity(float_bundle, checkpoint, sets, archive, tmp_path):
    hanet("export", checkpoint, "--channels", "bgr", "--no-fp16", "--out", worse := tmp_path / "worse")
    result = hanet_json("compare", float_bundle.path, worse, sets["verify"], "--out", tmp_path / "out")
    specificity, rows = result["metrics"]["specificity"], result["disagreements"]
    false = [sum(row["label"] == "normal" and row["flagged_by"] == side for row in rows) for side in "ab"]
    assert specificity["difference"]["value"] == pytest.approx((false[0] - false[1]) / 64)
    assert specificity["difference"]["high"] < 0
    assert result["metrics"]["auc"]["difference"] == result["non_inferiority"]["AUC"]
    assert (result["outcome"], result["conclusion"].startswith("B is worse than A: the ")) == ("fail", True)
    page = (tmp_path / "out/comparison.html").read_text()
    assert all(result[name] in page for name in ("conclusion", "created", "data_sha256"))
    itself = hanet_json("compare", float_bundle.path, float_bundle.path, sets["verify"])
    assert (itself["outcome"], itself["data_sha256"]) == ("pass", result["data_sha256"])
    assert all(row["difference"] == {"value": 0, "low": 0, "high": 0} for row in itself["metrics"].values())
    assert sum((row["label"] == "ulcer") * (1 if row["flagged_by"] == "a" else -1) for row in rows) == 0
    assert (tmp_path / "out/comparison.html").read_text().count("data:image/jpeg") == min(len(rows), 100)
    rows = hanet_json("compare", float_bundle.path, worse, archive, "--sensitivity", 0.5)["disagreements"]
    assert any(row["label"] == "normal" and ", frames " in row["file"] for row in rows)
    same = hanet_json("compare", float_bundle.path, float_bundle.path, archive, "--sensitivity", 0.8)
    difference = same["metrics"]["false findings an hour"]["difference"]
    assert (same["disagreements"], difference["value"], difference["high"]) == ([], 0, 0)
    assert (same["outcome"], same["conclusion"].startswith("The cases are too few")) == ("inconclusive", True)
