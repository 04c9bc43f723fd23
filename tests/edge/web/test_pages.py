"""The live page, the review page and the report, in a real browser."""

import csv
import io
import json
import shutil
import signal

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from pypdfium2 import PdfDocument
from station import Station, button, marks_of, press
from tools import SIZE, hanet, hanet_events, hanet_json, write_images

from hanet.edge import Source, Study
from hanet.edge.core.lazy import cv2
from hanet.edge.imaging.field import shown
from hanet.edge.imaging.frames import disc, encode_jpeg
from hanet.edge.report import writing as reports
from hanet.edge.report.pictures import decode_jpeg
from hanet.edge.web.recording import Playback
from hanet.evaluation import read_labels

TRICKY = """=1+1 "a" 'b' <img src=x onerror=alert(1)> &amp;"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def frames(study):
    """The synthetic study's frames, with a white border for the name that is burnt into it."""
    return [np.where(disc(SIZE, SIZE, SIZE * 7 // 8)[..., None], frame, 255) for frame in study]


@pytest.fixture(scope="module")
def scanned(calibrated, frames, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scanned")
    (folder / "images").mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / "images" / f"{TRICKY}{index}.png")
    (folder / "images" / f"{TRICKY}0.png").write_text("junk")
    bundle = shutil.copytree(calibrated.path, folder / "bundle")
    hanet_events("scan", bundle, folder / "images", "--out", folder / "study", "--title", TRICKY, status=3)
    return folder / "study"


@pytest.fixture
def folder(scanned, tmp_path):
    return shutil.copytree(scanned, tmp_path / "study")


def corners(page, selector):
    """The brightest value in the corner of each of these pictures."""
    script = """async (images) => Promise.all(images.map(async (image) => {
        image.loading = "eager";
        await image.decode();
        const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
        canvas.drawImage(image, 0, 0);
        return Math.max(...canvas.getImageData(0, 0, 6, 6).data.filter((_, place) => place % 4 < 3));
    }))"""
    return page.eval_on_selector_all(selector, script)


def test_a_flag_appears_a_mark_survives_a_reload_and_a_dead_server_shows(page, launch, bundle, frames, study, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    run = launch(
        "stream", bundle.path, inbox, "--watch", "--out", tmp_path / "study", "--title", TRICKY, "--serve", "--port", 0
    )
    page.goto(run.url())
    body, headline = page.locator("body"), page.locator("#headline")
    expect(page.locator("#title")).to_contain_text(TRICKY)
    expect(body).to_have_attribute("data-look", "fault")

    (inbox / f"{TRICKY}0.jpg").write_bytes(encode_jpeg(frames[0]))
    expect(headline).to_contain_text("Scoring, no flag")
    expect(page.locator("#caption")).to_contain_text(TRICKY)
    expect(page.locator("#health")).to_contain_text("synthetic model; untuned; unverified")
    assert max(corners(page, "#picture")) < 10
    expect(page.locator("#heat")).to_be_visible()
    page.keyboard.press("h")
    expect(page.locator("#heat")).to_be_hidden()

    page.evaluate(
        "() => { beeps = 0; Object.assign(OscillatorNode.prototype, { start: () => beeps++, stop: () => {} }); }"
    )
    page.keyboard.press("s")
    (inbox / "ulcer.jpg").write_bytes(encode_jpeg(frames[study.lesions[-1][1]]))
    expect(headline).to_contain_text("ULCER FLAG: finding 1")
    assert page.evaluate("beeps") >= 3
    expect(page.locator("#waiting")).to_have_text("1 to review")
    expect(page.get_by_alt_text("Key frame of finding 1")).to_be_visible()
    page.keyboard.press("j")
    press(page, "c")
    expect(page.locator("#saved")).to_have_text("All marks saved")
    page.reload()
    expect(page.locator("#findings h3")).to_have_text("Finding 1: CONFIRMED")

    expect(headline).to_contain_text("NO FRAMES")
    expect(page.locator("#veil")).to_have_text("NOT LIVE")
    expect(page.locator("#whole .unscored").first).to_be_visible()
    (inbox / "z.jpg").write_bytes(encode_jpeg(frames[1]))
    expect(body).to_have_attribute("data-look", "normal")

    run.process.send_signal(signal.SIGSTOP)  # The hardest death to notice: every connection stays open.
    expect(headline).to_contain_text("CONNECTION LOST", timeout=5000)
    run.process.send_signal(signal.SIGCONT)
    expect(headline).not_to_contain_text("CONNECTION LOST")
    run.end(signal.SIGKILL)
    expect(headline).to_contain_text("CONNECTION LOST", timeout=5000)
    expect(body).to_have_attribute("data-look", "fault")
    page.get_by_role("button", name="Dismiss", exact=True).click()
    expect(page.locator("#problem")).to_contain_text("NOT saved")
    assert marks_of(Study(tmp_path / "study")) == {1: ("confirmed", "")}


def test_a_run_that_ends_says_so(page, launch, bundle, video, tmp_path):
    run = launch("stream", bundle.path, video, "--out", tmp_path / "study", "--serve", "--port", 0)
    page.goto(run.url())
    expect(page.locator("#picture")).to_be_visible()
    assert run.end(signal.SIGINT) == 3
    expect(page.locator("#headline")).to_contain_text("NOT MONITORING")


def test_a_study_is_reviewed_by_keyboard_reported_and_exported(page, launch, folder, bundle, tmp_path):
    assert "hanet review" in hanet("marks", folder, "--out", tmp_path / "set", status=2).stderr
    run = launch("review", folder, "--port", 0)
    page.goto(run.url())
    expect(page.locator("#filmstrip img").first).to_be_visible()
    assert max(corners(page, "#picture, #filmstrip img")) < 10
    press(page, "c")
    press(page, "d")
    page.get_by_label("Note").fill(TRICKY)
    page.get_by_role("button", name="Confirm", exact=True).click()
    expect(page.locator("#findings .marked")).to_have_count(3)
    expect(page.locator("#saved")).to_have_text("All marks saved")
    assert run.end() == 0

    facts = hanet_json("report", folder)
    by_score = sorted(facts["findings"], key=lambda finding: -finding["peak_score"])
    assert [(f["mark"], f["note"]) for f in by_score] == [("confirmed", ""), ("dismissed", ""), ("confirmed", TRICKY)]
    assert json.loads((folder / "report.json").read_text())["findings"] == facts["findings"]
    rows = list(csv.DictReader(io.StringIO((folder / "report.csv").read_text())))
    assert {row["study"] for row in rows} == {row["note"] for row in rows} - {""} == {f"'{TRICKY}"}
    assert all(
        row["peak_name"] == f"'{TRICKY}{row['peak_index']}.png" and "synthetic" in row["warnings"] for row in rows
    )

    page.goto((folder / "report.html").as_uri())
    expect(page.locator("h1")).to_have_text(f"Capsule study: {TRICKY}")
    for text in ("INCOMPLETE", f"{TRICKY}0.png is not an image", f"Note: {TRICKY}", "2 confirmed", "synthetic model"):
        expect(page.locator("body")).to_contain_text(text)
    assert page.locator("img[src=x]").count() == 0
    assert page.pdf().startswith(b"%PDF")

    def order():
        return sorted((1, 2, 3), key=lambda number: page.get_by_text(f"Finding {number}:").bounding_box()["y"])

    first, dismissed, last = (finding["id"] for finding in by_score)
    assert order() == [first, last, dismissed]
    page.get_by_label("by time").check()
    assert order() == [*sorted([first, last]), dismissed]

    labels = hanet_json("marks", folder, folder, "--out", tmp_path / "set")["labels"]
    assert read_labels(labels).counts() == {"ulcer": 2, "normal": 1, "other": 0}
    assert hanet_json("tune", bundle.path, labels)["sensitivity"] == 1


def test_the_report_counts_coverage_and_reading_time(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "ILLUSTRATED", 1)
    facts = hanet_json("report", folder, "--out", tmp_path / "out" / "a.html")
    assert [(gap["kind"], gap["from_s"], gap["to_s"], gap["frames"]) for gap in facts["gaps"]] == [
        ("unreadable", 0, 0.5, 1)
    ]
    assert facts["reading_s"] == {"findings": 3 * 2 + 0.2, "flags": facts["flagged"] * 2 + 0.2, "everything": 12}
    html = (tmp_path / "out" / "a.html").read_text()
    assert (html.count('<article class="finding"'), html.count('<div class="card brief"')) == (1, 2)
    assert facts["runs"][0]["start"]["hashes"]["engine"] in html
    (tmp_path / "labels.csv").write_text("mine")
    assert "exists" in hanet("report", folder, "--out", tmp_path / "labels.html", status=2).stderr


def test_an_unfamiliar_frame_never_looks_quiet(page, launch, bundle, frames, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    run = launch("stream", bundle.path, inbox, "--watch", "--out", tmp_path / "study", "--serve", "--port", 0)
    page.goto(run.url())
    (inbox / "0.jpg").write_bytes(encode_jpeg(cv2.GaussianBlur(frames[0], (0, 0), 3)))
    expect(page.locator("#headline")).to_contain_text("UNFAMILIAR FRAME")
    expect(page.locator("body")).to_have_attribute("data-look", "fault")
    expect(page.locator("#health")).to_contain_text("Unfamiliar⚠ 1")


def test_the_recording_plays_any_frame_and_the_reader_adds_a_finding_and_landmarks(
    page, launch, folder, scanned, video, tmp_path
):
    assert "another patient's" in hanet("review", folder, "--recording", video, status=2).stderr
    unstored = next(index for index in range(1, 60) if not Study(folder).picture(index))
    page.goto(launch("review", folder, "--recording", scanned.with_name("images"), "--port", 0).url())
    for index, choice in ((1, "First duodenal frame"), (59, "First caecal frame"), (unstored, "Add a finding: ulcer")):
        page.get_by_label("Go to a finding").fill(f"frame {index}")
        page.keyboard.press("Enter")
        expect(page.locator("#caption")).to_contain_text(f"frame {index}, score")
        page.locator("#picture").evaluate("(picture) => picture.decode()")
        button(page, "This frame…").click()
        button(page, choice).click()
    assert max(corners(page, "#picture")) < 10
    page.get_by_label("Note").fill("long " * 99)
    expect(page.locator("#saved")).to_have_text("All marks saved")
    assert hanet_json("marks", folder, "--out", tmp_path / "set")["counts"]["ulcer"] == 1
    assert list((tmp_path / "set").glob(f"*-{unstored:06}.jpg"))

    facts = hanet_json("report", folder, "--confirmed-only", "--pdf")
    (added,) = facts["findings"]
    assert (facts["transit_s"], added["peak_index"], added["place"][:11]) == (
        {"small_bowel": 29},
        unstored,
        "small bowel",
    )
    assert (facts["marks"]["unreviewed"], facts["unreadable_files"]) == (3, [f"{TRICKY}0.png"])
    sheets = [" ".join(sheet.get_textpage().get_text_range().split()) for sheet in PdfDocument(facts["pdf"])]
    assert len(sheets) > 1
    assert all(f"{TRICKY}, {facts['created'][:10]}" in sheet for sheet in sheets)
    assert (sheets[0].count("long"), "3 findings NOT REVIEWED" in sheets[0]) == (99, True)
    assert "report.pdf" in hanet("report", folder, "--no-pdf").stdout
    assert not (folder / "report.pdf").exists()
    (folder / "report.pdf").write_text("signed")
    assert "never overwritten" in hanet("report", folder, "--pdf", status=2).stderr


def test_the_pdfs_timeline_has_each_flag_and_gap_at_its_time(tmp_path):
    station = Station(tmp_path, live=False)
    station.frames(*[0.1] * 10, status="dropped")
    station.frames(*[0.1] * 80, *[0.9] * 10)
    station.end()
    pdf = PdfDocument(hanet_json("report", tmp_path, "--confirmed-only", "--pdf")["pdf"])
    sheet = np.asarray(pdf[1].render(scale=2).to_pil().convert("RGB"))
    red, hatched, plot = ((sheet == colour).all(-1) for colour in ((194, 26, 14), (255, 210, 63), (241, 243, 246)))
    rows = plot.mean(1) > 0.5
    flags, gaps = (np.flatnonzero(marked[rows].any(0)) for marked in (red, hatched))
    shares = (np.array([gaps[-1], flags[0]]) - gaps[0]) / (flags[-1] - gaps[0])
    assert shares == pytest.approx([0.1, 0.9], abs=0.01)


def test_a_video_is_played_by_the_studys_own_frame_numbers(bundle, video, tmp_path):
    hanet("scan", bundle.path, video, "--out", tmp_path / "study", "--sample", "--fps", 1)
    playback = Playback(study := Study(tmp_path / "study"), Source(video))
    playback.reader.join()
    stored = {index: found[0] for index in range(30) if (found := study.picture(index))}
    assert (playback.share_read, playback.problem, playback.jpeg(30), len(stored) > 5) == (1, None, None, True)
    mask = bundle.manifest.preprocessing.mask_diameter
    sampled = [shown(capture.image, mask) for capture in Source(video).captures()][::2]
    assert [playback.jpeg(index) for index in range(30)] == [encode_jpeg(frame, 85) for frame in sampled]
    assert all(jpeg in (encode_jpeg(sampled[index], q) for q in (80, 90)) for index, jpeg in stored.items())


def test_a_flagged_frame_is_stored_at_the_sources_size(bundle, frames, study, tmp_path):
    large = cv2.resize(frames[study.lesions[-1][1]].astype(np.uint8), (3 * SIZE, 3 * SIZE))
    hanet(
        "scan",
        bundle.path,
        write_images(tmp_path / "images", [large]),
        "--out",
        tmp_path / "study",
        "--threshold",
        0.001,
    )
    stored = decode_jpeg(Study(tmp_path / "study").key_frame(1)[0])
    assert (stored.shape, stored[:12, :12].max() < 10) == (large.shape, True)
