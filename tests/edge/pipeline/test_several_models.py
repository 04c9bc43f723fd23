import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from playwright.sync_api import expect
from pointing import spotted
from tools import hanet, hanet_events, hanet_json, some_frames, write_images

from hanet.edge import Bundle, FrameScorer, Monitor, Source, Study, combine
from hanet.edge.inference.running import EngineError, InProcess
from hanet.edge.report.marks import export_marks
from hanet.edge.study.changes import DecisionChange
from hanet.edge.study.overview import Overview
from hanet.edge.web.gallery import FrameGallery
from hanet.edge.web.page_state import PageState


@pytest.fixture(scope="session")
def made(once, calibrated, deployed_segmenter, sets):
    def make(folder):
        hanet(
            "tune", ulcer := shutil.copytree(calibrated.path, folder.with_name("u")), sets["tune"], "--sensitivity=.99"
        )
        hanet("combine", ulcer, deployed_segmenter.path, "--out", folder)

    return once("both", make)


@pytest.fixture
def both(made, tmp_path):
    """Its bleeding model has passed the gate, and its ulcer model has not been through it."""
    return shutil.copytree(made, tmp_path / "both")


@pytest.fixture(scope="session")
def recording(once, study):
    """Blood comes into view while the first ulcer is, and stays after it."""
    first = study.lesions[0][1]
    frames = [study.render(shot, index) for index, shot in enumerate(study.shots[: first + 12])]
    frames[first : first + 9] = (spotted(frame, 22, 48, 6)[0] for frame in frames[first : first + 9])
    return once("spotted", lambda folder: write_images(folder, frames))


def of(kind, events, /, **fields):
    return [event for event in events if (fields | {"type": kind}).items() <= event.items()]


def findings(events):
    return sorted([f[name] for name in f if name != "id"] for f in of("finding", events, state="closed"))


def test_each_model_gives_what_it_gives_alone_in_one_study(both, recording, tmp_path):
    events = hanet_events("scan", both, recording, "--out", tmp_path / "study")
    ulcer, bleeding = (hanet_events("scan", both / n, recording, "--out", tmp_path / n) for n in ("ulcer", "bleeding"))
    for frame, one, other in zip(*(of("frame", each) for each in (events, ulcer, bleeding)), strict=True):
        assert frame["scores"] == {"ulcer": one["score"], "bleeding": other["score"]}
        assert frame["flagged"] == (one["flagged"] or other["flagged"])
    assert findings(events) == sorted(findings(ulcer) + findings(bleeding))
    start, study = events[0], Study(tmp_path / "study")
    assert (start["precision"], start["classes"]) == ("fp32 + int8", ["ulcer", "bleeding"])
    assert [model["hashes"] for model in start["models"]] == [ulcer[0]["hashes"], bleeding[0]["hashes"]]
    assert start["warnings"] == ["synthetic model", "unverified", "the ulcer model: synthetic model, unverified"]

    shared = next(frame["index"] for frame in of("frame", events) if len(frame["flags"] or ()) == 2)
    for name in ("ulcer", "bleeding"):
        np.testing.assert_array_equal(study.heat_maps(shared)[name], Study(tmp_path / name).picture(shared)[1])
    assert len({FrameGallery(study, None).outline(shared, label) for label in ("ulcer", "bleeding", None)}) == 3
    report = hanet_json("report", tmp_path / "study")
    assert Counter(f["label"] for f in report["findings"]) == Counter(f[-1] for f in findings(events))
    text = (tmp_path / "study" / "report.html").read_text()
    assert ("<th>for bleeding</th>" in text, "<td>Ulcer, bleeding.</td>" in text) == (True, True)
    assert "dashed line" not in text
    with FrameScorer(Bundle(both)) as scorer:
        assert scorer.score(recording / f"{shared}.png").scores == of("frame", events)[shared]["scores"]

    after_a_crash = Overview()
    for event, utc in study.dated_events():
        if getattr(event, "state", None) != "closed":
            after_a_crash.add(event, utc)
    blood = next(f for f in after_a_crash.findings.values() if f.label == "bleeding")
    assert blood.flags >= of("finding", events, state="closed", id=blood.id)[0]["flags"] > 1
    assert (
        "model is another"
        in hanet("scan", both / "ulcer", recording, "--out", tmp_path / "study", "--resume", status=2).stderr
    )
    hanet("scan", both, recording, "--out", tmp_path / "study", "--resume")


def test_a_model_that_fails_is_named_and_the_others_flags_stand(both, recording, tmp_path):
    class Broken(InProcess):
        def submit(self, frames):
            raise EngineError("it died")

    def open_engine(spec, waits, stop):
        return (Broken if spec.bundle.path.name == "ulcer" else InProcess)(spec.open())

    with Monitor(Bundle(both), Source(recording), tmp_path / "study", realtime=False, open_engine=open_engine) as run:
        *events, summary = (event.model_dump() for event in run.events())
    frames = of("frame", events)
    assert {(f["status"], f["score"], f["reason"], *f["scores"]) for f in frames} == {
        ("failed", None, "the ulcer model: it died", "bleeding")
    }
    assert Counter(frame["flagged"] for frame in frames) == {True: 9, None: len(frames) - 9}
    assert [fault["message"] for fault in of("fault", events, kind="engine")] == ["the ulcer model: it died"]
    report = hanet_json("report", tmp_path / "study")
    assert (summary["flagged"], report["flagged"], report["complete"]) == (9, 9, False)
    assert {finding["label"] for finding in report["findings"]} == {"bleeding"}


def test_the_whole_is_verified_signed_installed_and_handed_over_only_as_one(
    both, sets, spots, keys, recording, tmp_path
):
    device, trust = tmp_path / "device", ["--trust", keys / "release.pub"]
    said = hanet("verify", both, spots["verify"], status=1).stdout
    assert said.splitlines()[-2:] == [
        f"INCONCLUSIVE: {both} is not verified: ulcer has not passed.",
        "  How often one model flags another's lesions was not judged.",
    ]
    assert hanet_json("info", both)["standing"] == "unverified"
    hanet("handover", both, "--out", tmp_path / "engine", status=1)
    assert (
        "is unverified"
        in hanet("scan", both, recording, "--out", tmp_path / "no", "--require-verified", status=2).stderr
    )
    hanet("sign", both, "--key", keys / "release.key")
    refused = hanet("install", both, "--into", device, *trust, "--verify", spots["verify"], status=1).stderr
    assert ("its model ulcer:" in refused, (device / "current").exists()) == (True, False)

    done = hanet_json(
        "install", both, "--into", device, *trust, "--verify", spots["verify"], "--verify", sets["verify"]
    )
    assert (done["standing"], len(done["records"]), hanet_json("info", device)["standing"]) == (
        "verified",
        2,
        "verified",
    )
    start = hanet_events("scan", device, recording, "--out", tmp_path / "study", "--require-verified")[0]
    assert (start["installed"], start["hashes"]["signer"]) == (done["release"], start["models"][1]["hashes"]["signer"])
    assert "read-only" in hanet("tune", device / "current" / "ulcer", sets["tune"], status=2).stderr
    contract = hanet_json("handover", device, "--out", tmp_path / "engine")
    assert all((tmp_path / "engine" / each["folder"] / each["engine"]["file"]).exists() for each in contract["models"])
    hanet("sign", alone := shutil.copytree(both / "bleeding", tmp_path / "alone"), "--key", keys / "release.key")
    assert "flags ulcer, and this does not" in hanet("install", alone, "--into", device, status=1).stderr
    hanet("install", alone, "--into", device, "--verify", spots["verify"], "--allow-worse")
    assert hanet_json("rollback", device)["release"] == done["release"]

    assert hanet_json("verify", both, sets["verify"])["verdicts"] == {"ulcer": "pass", "bleeding": "pass"}
    assert not list(both.rglob("*records*"))
    hanet("tune", both / "bleeding", spots["tune"], "--sensitivity=0.5")
    assert (
        "changed since it was signed"
        in hanet("scan", both, recording, *trust, "--out", tmp_path / "no", status=2).stderr
    )
    assert "changed since it was signed" in hanet("combine", both, "--out", tmp_path / "no", status=2).stderr


def test_it_is_evaluated_and_timed(both, recording, study, spots, tmp_path):
    ulcer = study.lesions[0]
    rows = f"{recording},{ulcer[0]},{ulcer[-1]},ulcer\n{recording},{ulcer[1]},{ulcer[1] + 8},bleeding"
    (tmp_path / "lesions.csv").write_text(f"recording,first frame,last frame,label\n{rows}")
    found = hanet_json("evaluate", both, tmp_path / "lesions.csv", "--out", tmp_path / "evaluation")["models"]
    assert [(each["folder"], each["lesions"], each["lesions_found"]) for each in found] == [
        ("ulcer", 1, 1),
        ("bleeding", 1, 1),
    ]
    (data := tmp_path / "frames.csv").write_text(
        f"file,label\n{recording}/{ulcer[0]}.png,ulcer\n{recording}/0.png,normal\n{spots['tune'].parent}/1.png,bleeding"
    )
    options = "--backend=openvino", "--precision=fp32", "--frames=2", "--fps=100", "--source", recording, "--data", data
    (row,) = hanet_json("bench", both, *options, "--out", tmp_path / "bench")["runs"][0]["rows"]
    assert (row["error"], row["standing"], row["accuracy"]["metrics"]["sensitivity"]["value"]) == (
        None,
        "unverified",
        1,
    )
    assert row["model"] == Bundle(both).model_name


def test_a_ward_shows_both_findings_and_a_dismissal_of_one_calls_no_frame_normal(
    both, recording, launch, page, study, tmp_path
):
    frame = spotted(study.render(study.shots[index := study.lesions[0][1]], index), 22, 48, 6)[0]
    inbox = write_images(tmp_path / "inbox", [frame])
    (tmp_path / "ward.toml").write_text(
        f'bundle = "both"\nstudies = "studies"\n[[beds]]\nname = "a"\nsource = "{inbox}"\nwatch = true'
    )
    page.goto(f"{(run := launch('ward', tmp_path / 'ward.toml', '--port', 0)).url()}beds/a/#finding=2")
    assert list(flags := run.scored()["flags"]) == ["ulcer", "bleeding"]
    page.reload()
    expect(page.locator("#heat")).to_have_attribute("src", re.compile("label=bleeding"))
    expect(page.locator("body")).to_contain_text("thresholds ulcer 0.")
    expect(page.locator("#caption")).to_contain_text(re.compile(r"ulcer [\d.]+, bleeding [\d.]+, FLAGGED"))
    assert float(page.locator("#filmstrip .own b").inner_text()) == pytest.approx(flags["bleeding"], abs=0.006)
    page.get_by_role("button", name="Top 100").click()
    for tile in ("1, ulcer ", "2, bleeding "):
        expect(page.locator("#grid")).to_contain_text(tile)
    run.end()
    (stored,) = (Study(path.parent) for path in (tmp_path / "studies").rglob("study.db"))
    for finding, value in ((1, "confirmed"), (2, "dismissed")):
        fields = {"key": f"k{finding}", "made": finding, "frame_index": 0, "last_index": 0}
        PageState(stored).change(DecisionChange(kind="decision", subject=finding, value=value, **fields))
    assert export_marks([stored], tmp_path / "marks")["counts"] == {"ulcer": 1, "normal": 0}


def test_what_cannot_be_combined_or_done_to_several_is_refused(both, sets, tmp_path):
    out = "--out", tmp_path / "out"
    for message, *command in (
        ("two of the models flag ulcer", "combine", both, both / "ulcer", *out),
        ("give 2 to 8 models", "combine", both / "ulcer", *out),
        ("is inside", "combine", both / "ulcer", both / "bleeding", "--out", both / "more"),
        (f"give {both / 'ulcer'} or {both / 'bleeding'}", "tune", both, sets["tune"]),
        ("a threshold of its own", "scan", both, write_images(tmp_path / "f", some_frames(1)), "--threshold=.3", *out),
        ("are for one model", "verify", both, sets["verify"], "--ulcer=ulcer"),
    ):
        assert message in hanet(*command, status=2).stderr
    assert not (tmp_path / "out").exists()
    again = combine([Bundle(both / "bleeding"), Bundle(both / "ulcer")], tmp_path / "again")
    assert [model.manifest for model in again.models[::-1]] == [model.manifest for model in Bundle(both).models]
    (both / "manifest.json").write_text(json.dumps({"format_version": 4, "models": ["ulcer", "../again/bleeding"]}))
    assert "is damaged" in hanet("info", both, status=2).stderr


def test_combine_says_that_a_model_has_failed(both, sets, tmp_path):
    command = "combine", both / "ulcer", both / "bleeding", "--out"
    assert "As a whole, on this machine: unverified." in hanet(*command, tmp_path / "before").stdout
    hanet("tune", both / "ulcer", sets["tune"], "--sensitivity=.05")
    hanet("verify", both / "ulcer", sets["verify"], status=1)
    models = hanet_json(*command, tmp_path / "a")["models"]
    assert [each["standing"] for each in models] == ["refused", "verified"]
    assert re.search(
        "(?s)ulcer: .*failed.*As a whole, on this machine: refused", hanet(*command, tmp_path / "b").stdout
    )
