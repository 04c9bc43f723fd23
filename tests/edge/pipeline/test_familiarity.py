import numpy as np
import pytest
from PIL import Image
from tools import frame_event, hanet, hanet_events, hanet_json, some_frames, write_images

from hanet.edge import Bundle, FrameScorer, Study, choose_engine
from hanet.edge.bundle.criteria import Criteria
from hanet.edge.core.lazy import cv2
from hanet.edge.pipeline.familiarity import UNLIKE, Familiarity
from hanet.edge.pipeline.faults import Faults
from hanet.edge.report.timeline import timeline
from hanet.edge.study.overview import Overview

FRAMES = some_frames(24)


def grey(frame):
    return cv2.cvtColor(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda frame: frame, None),
        (grey, "no colour"),
        (lambda frame: frame[..., ::-1], "unusual colours"),
        (lambda frame: np.random.default_rng(0).normal(frame, 12).clip(0, 255).astype(np.uint8), "noisy"),
        (lambda frame: cv2.GaussianBlur(frame, (0, 0), 3), "blurred"),
    ],
)
def test_a_spoilt_frame_is_scored_and_says_what_is_wrong(change, reason, bundle):
    with FrameScorer(bundle) as scorer:
        results = [scorer.score(change(frame)) for frame in FRAMES]
    assert {result.status for result in results} == {"scored"}
    assert sum(result.unfamiliar == reason for result in results) >= 22


def test_every_cpu_engine_gives_the_features_that_the_profile_knows(bundle):
    familiarity, reference = Familiarity(bundle.manifest.profiles.values()), None
    for kind in (("openvino", "fp32"), ("onnxruntime", "fp32"), ("openvino", "int8"), ("onnxruntime", "int8")):
        embeddings = choose_engine(bundle, *kind).open().infer(FRAMES).embedding
        reference = embeddings if reference is None else reference
        assert np.linalg.norm(embeddings - reference) < 0.05 * np.linalg.norm(reference)
        assert sum(familiarity.of_embedding(row) is None for row in embeddings) >= 22
    assert familiarity.of_embedding(reference[0][::-1]) == UNLIKE


def test_unfamiliar_frames_are_never_skipped_nor_quiet(prefiltered, tmp_path):
    stills = [np.clip(cv2.GaussianBlur(FRAMES[0], (0, 0), 3) + np.uint8(number % 2), 0, 255) for number in range(22)]
    folder = write_images(tmp_path / "frames", stills)
    events = hanet_events("scan", prefiltered.path, folder, "--out", tmp_path / "study")
    frames = [event for event in events if event["type"] == "frame"]
    assert {(frame["status"], frame["unfamiliar"]) for frame in frames} == {("scored", "blurred")}
    (fault,) = [place for place, event in enumerate(events) if event.get("kind") == "unfamiliar"]
    assert (events[fault - 1]["index"], events[fault]["time_s"], events[-1]["unfamiliar"]) == (19, 0, 22)
    assert 'class="quiet" d=""/>' in timeline(Overview.read(Study(tmp_path / "study")), 0, 11)
    assert hanet_json("report", tmp_path / "study")["unfamiliar"] == {"blurred": 22}
    page = (tmp_path / "study/report.html").read_text()
    assert ("22 frames with no flag were UNFAMILIAR" in page, "banner pass" in page) == (True, False)


@pytest.mark.parametrize("least", [0, 1])
def test_tuning_makes_its_frames_familiar_only_if_they_meet_the_criteria(least, bundle, sets, tmp_path):
    (tmp_path / "frames").mkdir()
    for path in (sets["tune"].parent / "frames").iterdir():
        Image.fromarray(grey(np.array(Image.open(path)))).save(tmp_path / "frames" / path.name, quality=95)
    (tmp_path / "labels.csv").write_text(sets["tune"].read_text())
    bundle.store_criteria(Criteria(min_sensitivity=least, min_specificity=least))
    hanet("tune", bundle.path, tmp_path / "labels.csv")
    with FrameScorer(Bundle(bundle.path)) as scorer:
        colour, greys = (sum(not scorer.score(f).unfamiliar for f in frames) for frames in (FRAMES, map(grey, FRAMES)))
    assert (greys >= 20, colour >= 20) == (not least, bool(least))


def changes(faults, **columns):
    """The frames at which a fault began or ended."""
    ((name, values),) = columns.items()
    events = (frame_event(index, time_s=index / 2, **{name: value}) for index, value in enumerate(values))
    return [(event.index, fault.kind, fault.state) for event in events for fault in faults.judged(event)]


def test_the_fault_takes_ten_seconds_of_them_and_outlasts_a_familiar_frame():
    assert changes(Faults(), unfamiliar=["noisy"] * 19 + [None] * 4 + ["noisy"] * 19) == []
    frames = ["noisy"] * 10 + [None] + ["noisy"] * 10 + [None] * 4
    assert changes(Faults(), unfamiliar=frames) == [(20, "unfamiliar", "began"), (24, "unfamiliar", "ended")]


def test_a_flag_rate_far_above_the_verified_one_is_a_fault():
    flags = [True] * 72 + [False] * 40
    assert changes(Faults(flag_rate=0.2), flagged=flags) == [(59, "flag_rate", "began"), (95, "flag_rate", "ended")]
    assert changes(Faults(flag_rate=0.2), flagged=[True, False] * 60) == changes(Faults(), flagged=flags) == []
