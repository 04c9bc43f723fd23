"""A decision is for the finding that is selected and was shown, whatever is typed and wherever the focus is."""

import random
import shutil
import subprocess
from pathlib import Path

import playwright
import pytest
from firefox import firefox_tab
from playwright.sync_api import expect
from station import LOOKED, button, look, opened, press, saved

from hanet.edge.study.changes import Review

pytestmark = pytest.mark.integration
expect.set_options(timeout=30_000)
SENTENCES = "looks deep", "deep ulcer", "Clot, dark\ndone", "unclear", "just", "cd likely", "a small duct\n", "sudden"


def test_the_state_machine_without_a_browser():
    node = Path(playwright.__file__).parent / "driver" / "node"
    done = subprocess.run([node, Path(__file__).with_name("reading.test.mjs")], capture_output=True, text=True)
    assert (done.returncode, "pass 15" in done.stdout) == (0, True), done.stdout + done.stderr


def test_sentences_and_random_keys_from_every_state_decide_only_what_is_selected_and_on_the_screen(page, station):
    chance, url = random.Random(24), station.serve()
    page.goto(url)
    expect(page.locator("#waiting")).to_be_visible()
    page.evaluate("""async () => {
        const { app, everyFinding, redraw } = await import("./station.js");
        let clock = 0;
        app.now = () => clock;
        window.pass = async (ms) => {
            await document.getElementById("picture")?.decode().catch(() => {});
            redraw(), (clock += ms), redraw();
            const picture = document.getElementById("picture"), selected = document.getElementById("selected");
            return {
                marks: Object.fromEntries(everyFinding().map((each) => [`Finding ${each.id}`, each.mark])),
                shown: picture?.naturalWidth && picture.alt.startsWith("Frame") && selected?.innerText.split(":")[0],
                selected: selected?.innerText.split(":")[0],
            };
        };
    }""")

    def click(selector):
        if (found := page.locator(f"{selector} >> visible=true")).count():
            found.nth(chance.randrange(found.count())).click()

    def tab_to(name):
        for control in button(page, name).all():
            control.focus()

    places = [
        *[lambda: click("#findings button")] * 3,
        *(lambda each=each: click(each) for each in ("#to-live", "nav [id^=to-]", "#filmstrip button", "#grid button")),
        *(lambda each=each: click(each) for each in (".note", "#stage", "#writing > button:enabled", "#title")),
        *(lambda each=each: tab_to(each) for each in ("Dismiss", "Undo", "Next finding")),
        lambda: page.get_by_label("Order of the findings").focus(),
    ]
    decided = 0
    for turn in range(4 * len(places)):
        places[turn % len(places)]()
        before = page.evaluate("pass(5000)")
        page.keyboard.type(chance.choice(SENTENCES))
        page.evaluate("document.activeElement.blur()")
        now = page.evaluate("pass(5000)")
        assert now["marks"] == before["marks"]
        for key in chance.choices(["c", "d", "d", "j", "k", "u", "Shift+U", "t", "ArrowRight", "Escape"], k=3):
            page.keyboard.press(key)
            before, now = now, page.evaluate("pass(2000)")
            changed = {name for name, mark in now["marks"].items() if mark != before["marks"][name]}
            assert changed <= {now["selected"] if key[-1] in "uU" else before["shown"]}
            decided += len(changed)
    saved(page)
    stored = {f"Finding {number}": mark for number, (mark, _) in station.marks().items() if mark}
    assert (stored, decided >= 10) == ({name: mark for name, mark in now["marks"].items() if mark}, True)


def test_the_greyed_note_takes_the_letters_and_a_double_press_marks_one_finding(page, station):
    page.goto(station.serve())
    page.get_by_label("Note").click()
    page.keyboard.type("looks deep")
    expect(page.locator("#selected")).to_have_text("No finding is selected")
    page.locator("#findings").get_by_text("Finding 2:").click()
    look(page)
    # In one task, since on a busy machine two of Playwright's presses can arrive further apart than a double press.
    page.evaluate("""for (const key of "dd")
        document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true, cancelable: true }))""")
    expect(page.locator("#said")).to_contain_text("Finding 2 is dismissed")
    saved(page)
    assert station.marks() == {2: ("dismissed", "")}
    button(page, "Undo").click()
    expect(page.locator("#said")).to_contain_text("Undone: dismissing finding 2")
    button(page, "Redo").click()
    expect(page.locator("#selected")).to_contain_text("Finding 2: DISMISSED")


def test_an_outage_keeps_the_count_of_unseen_flags_and_leaves_no_broken_picture(page, station):
    page.route("**/frames?*", lambda route: route.abort())
    page.route("**/frames/30.jpg*", lambda route: route.abort())
    with page.expect_event("requestfailed", lambda request: "30.jpg" in request.url):
        opened(page, station.serve(), 2)
    expect(page.locator("#selected")).to_contain_text("2 flagged not seen")
    page.unroute_all()
    expect(page.get_by_alt_text("Key frame of finding 3")).not_to_have_js_property("naturalWidth", 0)
    page.keyboard.press("ArrowRight")
    expect(page.locator("#selected")).to_contain_text("1 flagged not seen")
    page.keyboard.press("j")
    page.reload()
    page.locator("#findings").get_by_text("Finding 2:").click()
    expect(page.locator("#selected")).to_contain_text("Finding 2: to review 1 flagged not seen")


def test_the_top_100_keeps_the_readers_place_and_back_returns_to_it(page, station):
    for number in range(110):
        station.frames(0.5 + number / 250, *[0.1] * 4)
    opened(page, station.serve()).keyboard.press("t")
    grid, tiles = page.locator("#grid"), page.locator("#grid button")
    expect(tiles).to_have_count(100)
    own, following = (tiles.nth(at).get_attribute("aria-label").split(":")[0] for at in (70, 71))
    tiles.nth(70).scroll_into_view_if_needed()
    tiles.nth(71).scroll_into_view_if_needed()
    scrolled = grid.evaluate("(grid) => new Promise((done) => requestAnimationFrame(() => done(grid.scrollTop)))")
    tiles.nth(70).click()
    press(page, "c")
    expect(page.locator("#selected")).to_contain_text(f"{following}:")
    page.go_back()
    expect(grid.locator("[aria-current=true]")).to_have_attribute("aria-label", f"{following}: to review")
    expect(tiles.nth(70)).to_have_attribute("aria-label", f"{own}: CONFIRMED")
    assert grid.evaluate("(grid) => grid.scrollTop") == scrolled > 0


def test_a_live_finding_comes_into_view_with_its_frame_beside_the_headline(page, station):
    for _ in range(12):
        station.finding(0.7)
    page.goto(station.serve())
    expect(page.locator("#findings-heading")).to_have_text("Findings: 16")
    station.frames(0.9, 0.1)
    expect(page.locator("#findings").get_by_text("Finding 17:")).to_be_in_viewport()
    expect(page.locator("#detail")).to_contain_text("The live frame is not flagged")
    assert "frames/170.jpg" in page.locator("#banner").get_by_alt_text("The flagged frame").get_attribute("src")


def test_keys_work_after_the_frames_menu_and_a_mistyped_place_hides_nothing(page, station):
    opened(page, station.serve(), 2).set_viewport_size({"width": 390, "height": 664})
    button(page, "This frame…").click()
    button(page, "First duodenal frame").dblclick()
    expect(page.locator("#said")).to_contain_text("The first duodenal frame is at 0:00:10")
    page.keyboard.press("j")
    expect(page.locator("#selected")).to_contain_text("Finding 3:")
    assert page.locator("#picture").bounding_box()["width"] >= 340
    button(page, "List").click()
    page.get_by_label("Go to a finding").fill("the far end of the small bowel " * 3)
    page.keyboard.press("Enter")
    for part in ("#title", "#said"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    assert page.locator("#title").evaluate("(title) => title.scrollWidth <= title.clientWidth")


def test_the_main_reading_jobs_in_firefox(station, tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on the PATH")
    with firefox_tab(program, tmp_path / "profile") as tab:
        tab.command("browsingContext.navigate", url=f"{station.serve()}#finding=2", wait="complete")
        tab.expect("#selected", "2 flagged not seen")
        tab.type(" ")
        tab.expect("#said", "the filmstrip ends here")
        tab.click(".note")
        tab.type("deep\n")
        tab.evaluate(LOOKED)
        tab.type("c")
        tab.expect("#selected", "Finding 3:")
        tab.expect("#saved", "All marks saved")
        tab.evaluate(LOOKED)
        tab.type("dark clot")
        tab.expect("#said", "letters")
        tab.click("#marks button:enabled", "Dismiss")
        tab.click("#marks button", "Undo")
        tab.expect("#said", "Undone: dismissing finding 3")
        tab.click("#said button", "Redo")
        tab.click("#to-top")
        tab.click("#grid button", "4,")
        tab.expect("#selected", "Finding 4:")
        tab.type("→")
        tab.evaluate(LOOKED)
        for choice in ("First caecal frame", "Add a finding"):
            tab.click("#writing button:enabled", "This frame")
            tab.click("#menu button", choice)
        tab.command("browsingContext.traverseHistory", delta=-1)
        tab.expect("#grid [aria-current=true]", "4,")
        tab.click("#to-conclusion")
        tab.click("#conclusion")
        tab.type("One ulcer.\nNo blood.")
        tab.command("browsingContext.reload", wait="complete")
        tab.expect("#details", "5 findings: 2 confirmed, 1 dismissed")
        tab.expect("#saved", "All marks saved")
    review = Review.read(station.study)
    assert station.marks() == {2: ("confirmed", "deep"), 3: ("dismissed", ""), "frame-41": ("ulcer", "")}
    assert (review.conclusion[0].value, review.landmarks) == ("One ulcer.\nNo blood.", {"caecal": 41})


@pytest.mark.parametrize("control", ["timeline", "tile"])
def test_a_click_counts_though_what_is_under_the_pointer_is_drawn_again_meanwhile(control, page, station):
    opened(page, station.serve(), 2).keyboard.press("t")
    under = page.locator("#whole svg" if control == "timeline" else "#grid [aria-label^='Finding 4:'] img").first
    box = (drawn := under.element_handle()).bounding_box()
    page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + box["height"] / 2)
    page.mouse.down()
    station.frames(0.1) if control == "timeline" else drawn.dispatch_event("error")
    page.wait_for_function("(drawn) => !drawn.isConnected", arg=drawn)
    page.mouse.up()
    expect(page.locator("#selected")).to_contain_text("Finding 4:")
