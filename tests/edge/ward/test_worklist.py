"""A ward's studies in a real browser: each stays within reach, and a tab stays with its patient."""

import json

import pytest
from live import ask, free_port
from playwright.sync_api import expect
from pypdfium2 import PdfDocument
from station import Station, marks_of, press

from hanet.edge import Study
from hanet.edge.imaging.frames import encode_jpeg
from hanet.edge.study.database import Patient

pytestmark = pytest.mark.integration
expect.set_options(timeout=30_000)
COUNT_BEEPS = "beeps = 0; Object.assign(OscillatorNode.prototype, { start: () => beeps++, stop: () => {} });"


@pytest.fixture
def ward(launch, bundle, tmp_path):
    """Starts a ward of two waiting beds, always on one port."""
    lines, port = [f'bundle = "{bundle.path}"', 'studies = "studies"'], free_port()
    for name in "ab":
        (tmp_path / name).mkdir()
        lines += ["[[beds]]", f'name = "{name}"', f'source = "{name}"', "watch = true", "start = false", "fps = 0.02"]
    (tmp_path / "ward.toml").write_text("\n".join(lines))
    return lambda: launch("ward", tmp_path / "ward.toml", "--port", port)


@pytest.fixture
def ulcer(study):
    return encode_jpeg(list(study)[study.lesions[-1][1]])


def start(page, run, bed, title):
    page.get_by_label(f"Title for {bed}").fill(title)
    page.keyboard.press("Enter")
    run.until(bed=bed, type="start")


def end(page, run, bed):
    page.locator(f"#bed-{bed}").get_by_role("button", name="End").click()
    page.get_by_role("button", name="End it").click()
    run.until(bed=bed, type="summary")


def test_the_first_patient_is_read_and_reported_after_the_next_and_a_restart(tabs, ward, ulcer, tmp_path):
    (page := tabs()).goto(url := (run := ward()).url())
    start(page, run, "a", "Ann <b>")
    (tmp_path / "a" / "ann.jpg").write_bytes(ulcer)
    expect(page.locator("#bed-a")).to_contain_text("1 to review")
    for picture in ("Latest frame", "Newest unreviewed finding"):
        expect(page.get_by_alt_text(picture)).not_to_have_js_property("naturalWidth", 0)
    (left_open := tabs()).goto(f"{url}beds/a/#finding=1")
    left_open.get_by_label("Note").fill("deep")
    (first,) = map(Study, tmp_path.glob("studies/a/2*"))
    assert left_open.url.startswith(f"{url}studies/{first.id}/")

    end(page, run, "a")
    (tmp_path / "a" / "ann.jpg").unlink()
    start(page, run, "a", "Bob")
    (tmp_path / "a" / "bob.jpg").write_bytes(ulcer + b"\0")
    expect(left_open.locator("#elsewhere")).to_contain_text("FLAG in a")
    expect(left_open.locator("#headline")).to_contain_text("NOT MONITORING")
    left_open.keyboard.type(", and wide")
    end(page, run, "a")
    run.end()
    ward().url()

    page.reload()
    expect(page.locator("#bed-a h2")).to_have_text("a Bob")
    expect(page.locator("#bed-a")).to_have_attribute("data-look", "waiting")
    expect(page.get_by_alt_text("Newest unreviewed finding")).not_to_have_js_property("naturalWidth", 0)
    left_open.keyboard.press("Enter")
    press(left_open, "d")
    expect(left_open.locator("#saved")).to_have_text("All marks saved")
    expect(left_open.locator("#title")).to_have_text("Ann <b>, bed a")
    assert "Ann <b>, bed a" in left_open.title()
    marks = {study.title: marks_of(study) for study in map(Study, tmp_path.glob("studies/a/2*"))}
    assert marks == {"Ann <b>": {1: ("dismissed", "deep, and wide")}, "Bob": {}}

    page.get_by_role("link", name="Worklist").click()
    expect(page.locator("#studies h2")).to_have_text(["Bob bed a", "Ann <b> bed a"])
    page.get_by_label("Search").fill("ann")
    expect(page.locator("#studies li")).to_have_count(1)
    with page.expect_download() as saved:
        page.get_by_role("link", name="PDF").click()
    assert "Ann <b>" in PdfDocument(saved.value.path())[0].get_textpage().get_text_range()
    page.get_by_role("link", name="Ann").click()
    page.get_by_role("button", name="Confirm", exact=True).click()
    expect(page.locator("#saved")).to_have_text("All marks saved")
    page.get_by_role("link", name="Report").click()
    expect(page.locator("h1")).to_have_text("Capsule study: Ann <b>")
    expect(page.locator("body")).to_contain_text("1 confirmed")
    assert not list(tmp_path.glob("studies/**/report*"))


def test_sound_stays_on_and_tells_of_another_bed_and_a_waiting_finding_is_not_green(page, ward, ulcer, study, tmp_path):
    page.add_init_script(COUNT_BEEPS)
    page.goto(url := (run := ward()).url())
    assert [ask(f"{url}beds/{name}/")[0] for name in ("a", "none")] == [404, 404]
    for name in "ab":
        start(page, run, name, f"in {name}")
        (tmp_path / name / "0.jpg").write_bytes(encode_jpeg(next(iter(study))))
    expect(page.locator("#headline")).to_have_text("✓ Scoring 2 beds, no flag")
    page.get_by_role("button", name="Sound off").click()
    page.get_by_role("link", name="a in a").click()
    page.locator("#title").click()
    expect(page.locator("#sound-switch")).to_have_text("Sound on")
    before = page.evaluate("beeps")
    (tmp_path / "b" / "1.jpg").write_bytes(ulcer)
    expect(page.locator("#elsewhere")).to_have_text("▲ FLAG in b: 1 to review")
    assert page.evaluate("beeps") >= before + 2

    (tmp_path / "b" / "2.jpg").write_bytes(encode_jpeg(list(study)[1]))
    page.get_by_role("button", name="Ward").click()
    expect(page.locator("#headline")).to_have_text("▲ TO REVIEW in b")
    page.get_by_alt_text("Newest unreviewed finding").click()
    page.get_by_role("button", name="Dismiss", exact=True).click()
    expect(page.locator("#saved")).to_have_text("All marks saved")
    page.get_by_role("button", name="Ward").click()
    expect(page.locator("body")).to_have_attribute("data-look", "normal")


def test_an_unconfirmed_study_says_so_everywhere_until_it_is_joined_or_named(page, ward, tmp_path):
    patients = {
        "a/1": Patient(title="Ann"),
        "a/2": Patient(bed="a", confirmed=False, after="1"),
        "b/1": Patient(bed="b", confirmed=False),
    }
    for folder, patient in patients.items():
        (station := Station(tmp_path / "studies" / folder)).finding(0.9)
        station.end()
        station.study.store_patient(patient)
    page.goto(url := ward().url())
    expect(page.locator("#headline")).to_have_text("⚠ CHECK a, b")
    expect(page.get_by_role("button", name="Same patient")).to_have_text(["Same patient as Ann"])
    assert json.loads(ask(f"{url}state")[1])["warnings"] == []
    page.get_by_role("link", name="Worklist").click()
    expect(page.locator("#studies h2")).to_have_text([*(f"Patient not confirmed bed {b}" for b in "ba"), "Ann bed a"])
    page.get_by_role("button", name="Same patient as Ann").click()
    expect(page.locator("#studies h2")).to_have_text(["Patient not confirmed bed b", "Ann bed a"])
    page.get_by_role("link", name="Part 2").click()
    expect(page.locator("#title")).to_have_text("Ann, bed a")
    assert Study(tmp_path / "studies/a/2").id in page.url

    page.goto(f"{url}beds/b")
    expect(page.locator("#headline")).to_have_text("⚠ PATIENT NOT CONFIRMED")
    page.get_by_label("The patient's name").press_sequentially("Dee, cd")
    page.keyboard.press("Enter")
    expect(page).to_have_title("Dee, cd, bed b: Review")
    named = Study(tmp_path / "studies/b/1")
    assert (named.patient().confirmed, named.title, marks_of(named)) == (True, "Dee, cd", {})
