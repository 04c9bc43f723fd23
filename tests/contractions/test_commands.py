import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from tools import SIZE, hanet, hanet_json, write_images

from hanet.contractions import protocol
from hanet.contractions.examples import CONTRACTIONS, read_examples
from hanet.edge import HanetError, Progress, Reading
from hanet.evaluation.recordings import read_positives
from hanet.evaluation.synthetic import SyntheticStudy, write_recordings


@pytest.fixture(scope="module")
def recordings(once):
    def write(out):
        out.mkdir()
        write_recordings(out, (SyntheticStudy(s, 1500, size=SIZE, contraction_every=30) for s in (1, 2, 3)))

    out = once("contractions", write)
    return [*sorted(out.glob("*.mp4")), "--labels", out / "contractions.csv"]


@pytest.fixture(scope="module")
def detector(recordings, once):
    return once(
        "detector.json", lambda to: hanet("contractions", "fit", *recordings, "--out", to, "--sensitivity", 0.85)
    )


def test_evaluate_writes_the_table_and_the_plots(recordings, tmp_path):
    result = hanet_json("contractions", "evaluate", *recordings, "--out", tmp_path / "out", "--runs", 3)
    assert (result["synthetic"], result["contractions"], result["manual_s"]) == (True, 150, 900)
    assert result["paper"]["auc"]["bagging"] > 0.9
    assert result["by_video"]["auc"]["bagging"] > max(0.9, result["by_video"]["auc"]["stage"])
    thorough, quick = result["paper"]["operating_points"]
    assert 0.8 <= quick["sensitivity"] < 0.98 <= thorough["sensitivity"]
    assert quick["reading_s"] < thorough["reading_s"] <= result["stage"]["reading_s"]
    assert len((tmp_path / "out" / "auc.csv").read_text().splitlines()) == 1 + 256 + 1
    assert "synthetic recordings" in (tmp_path / "out" / "index.html").read_text()
    assert all(Image.open(tmp_path / "out" / name).width > 500 for name in ("roc.png", "reading-time.png"))


def test_the_split_by_video_tests_every_video_once_and_never_trains_on_it(recordings):
    videos = read_examples(recordings[:3], recordings[-1], Reading(), Progress()).videos
    folds = list(protocol._folds(videos, 10))
    assert sum(test.frames for _, test in folds) == 3 * 1500
    for others, test in folds:
        assert len(others) == 2
        assert not any(np.array_equal(other.windows.variance, test.windows.variance) for other in others)


def test_detect_finds_the_contractions_of_a_new_study_with_their_strips(detector, tmp_path):
    study = SyntheticStudy(30, 1200, size=SIZE, contraction_every=30)
    study.write_video(tmp_path / "<b>new.mp4")
    result = hanet_json("contractions", "detect", detector, tmp_path / "<b>new.mp4", "--out", tmp_path / "out")
    found = np.array([contraction["index"] for contraction in result["contractions"]])
    hits = sum(np.abs(found - centre).min() <= 2 for centre in study.contractions)
    assert hits >= 0.7 * max(len(study.contractions), len(found))
    assert result["rate_per_minute"] == pytest.approx(len(found) / ((1200 - 8) / 120))
    assert Image.open(tmp_path / "out" / result["contractions"][0]["strip"]).size == (9 * 160, 160)
    assert "<b>" not in (tmp_path / "out" / "index.html").read_text()


def test_short_black_constant_and_broken_recordings(detector, study, tmp_path):
    frame = next(iter(study))

    def detect(name, images, status):
        return hanet_json(
            "contractions",
            "detect",
            detector,
            write_images(tmp_path / name, images),
            "--out",
            tmp_path / f"{name}-out",
            status=status,
        )

    assert "it has 8 frames" in detect("short", [frame] * 8, 2)["error"]
    assert "12 of them blank" in detect("black", [frame * 0] * 12, 2)["error"]
    assert not (tmp_path / "black-out").exists()
    assert detect("constant", [frame] * 12, 0)["contractions"] == []
    assert detect("gap", [frame] * 10 + [frame * 0] + [frame] * 9, 3)["examined_frames"] == 3


@pytest.mark.integration
def test_one_recording_is_enough_to_fit_with_a_warning(tmp_path):
    videos = hanet_json("synthetic", "--out", tmp_path / "s", "--videos", 1, "--frames", 2200, "--size", 64)["videos"]
    fitted = hanet_json(
        "contractions", "fit", *videos, "--labels", tmp_path / "s/contractions.csv", "--out", tmp_path / "d.json"
    )
    assert any("optimistic" in warning for warning in fitted["warnings"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("synthetic-01.mp4,100\nsynthetic-01.mp4,1500", "frames 0 to 1499, which leaves out row 3"),
        ("synthetic-01.mp4,100", "too few contractions"),
        ("elsewhere.mp4,100", "labels elsewhere.mp4, but"),
        ("synthetic-01.mp4,-1", "row 2: '-1' is not a whole frame number"),
        ("synthetic-01.mp4,1.000", "ambiguous"),
    ],
)
def test_bad_labels_are_named(recordings, rows, message, tmp_path):
    (tmp_path / "labels.csv").write_text(f"recording,frame\n{rows}\n")
    command = "contractions", "fit", recordings[0], "--labels", tmp_path / "labels.csv", "--out", tmp_path / "d.json"
    assert message in hanet(*command, status=2).stderr


@pytest.fixture
def positives(tmp_path):
    """A table's contractions in one recording, and its warnings."""

    def read(text, **reading):
        (labels := tmp_path / "labels.csv").write_text(text)
        sources = {tmp_path / "a.mp4": SimpleNamespace(count=300)}
        exams, warnings = read_positives(labels, sources, CONTRACTIONS, Reading(**reading), ranges=False)
        return exams[tmp_path / "a.mp4"].lesion_frames(300), warnings

    return read


def test_times_are_read_as_people_type_them(positives):
    frames, warnings = positives("Video;Time\nA.MP4;10\nclips\\a.mp4;10,5\na;1:05\na;0:02:00.5\nb;1\n")
    assert frames == [20, 21, 130, 241]
    assert "1 labels are for other recordings" in warnings[0]
    with pytest.raises(HanetError, match="when the rate varies"):
        positives("time\n12.5\n", timestamps=True)


@pytest.mark.parametrize(
    "text",
    [
        "index,time\n0,12.5\n",
        "time\n12.8\n",
        "frame,time\n,12.5\n",
        "frame,time,start,end\n25,1,21,29\n",
        "frame,event\n25,peak\n",
        "frame,label\n25,1\n",
        "frame,label\n25,Contraction\n40,normal\n",
        "frame,is_contraction\n25,yes\n40,no\n",
    ],
)
def test_a_contraction_is_labelled_in_any_usual_way(text, positives):
    assert positives(text)[0] == [25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frame,label\n5,1\n9,0\n", "several labels"),
        ("video,frame,label\na,5,polyp\nb,9,contraction\n", "labels no contraction"),
        ("frame,label\n5,peak\n,peak\n", "row 3: 'peak' has no first and last frame"),
        ("frame,label\n5,0\n", "labels no contraction"),
        ("frame,label\n5,normal\n", "labels no contraction"),
        ("frame,label\n5,contraction\n9,\n", "no label in rows 3"),
        ("frame,closed\n5,1\n9,0\n", "0 and 1 under 'closed'"),
        ("start,end\n5,9\n", "needs a `frame` or `time` column"),
        ("time\nsoon\n", "row 2: 'soon' is not a time"),
    ],
)
def test_a_table_that_does_not_say_which_frames_are_contractions_is_refused(text, message, positives):
    with pytest.raises(HanetError, match=message):
        positives(text)


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "newer release"), ({"training": {}}, "not a contraction detector")]
)
def test_a_detector_is_plain_data_that_is_checked_when_read(detector, video, change, message, tmp_path):
    (tmp_path / "d.json").write_text(json.dumps(json.loads(detector.read_text()) | change))
    assert (
        message
        in hanet("contractions", "detect", tmp_path / "d.json", video, "--out", tmp_path / "out", status=2).stderr
    )
