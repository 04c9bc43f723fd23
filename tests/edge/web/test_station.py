"""The reading station in a real browser: every flagged frame can be seen, and a mark is the one that was meant."""

import json
import random

import pytest
from playwright.sync_api import expect
from station import START, Station, button, change, frame, mark, opened, press, saved
from tools import hanet

from hanet.edge import FaultEvent
from hanet.edge.study.changes import Review
from hanet.edge.study.database import entries

pytestmark = pytest.mark.integration
expect.set_options(timeout=30_000)
TOKEN = "0123456789abcdef"


def listed(page):
    return [int(text.split()[1].rstrip(":")) for text in page.locator("#findings h3").all_inner_texts()]


def test_every_flagged_frame_is_stepped_played_zoomed_and_panned(page, station):
    caption, frame = opened(page, station.serve(), 2).locator("#caption"), page.locator("#stage > div")
    expect(page.locator("#filmstrip .own")).to_have_text(["200.55", "210.90", "220.60"])
    expect(page.locator("#selected")).to_contain_text("2 flagged not seen")
    page.keyboard.press("ArrowLeft")
    expect(caption).to_contain_text("frame 20, score 0.55, FLAGGED")
    page.get_by_label("Frame 21,").tap()
    page.get_by_label("Frames a second").select_option("30")
    page.keyboard.press("Space")
    expect(page.locator("#selected")).not_to_contain_text("not seen")
    expect(button(page, "Play")).to_have_attribute("aria-pressed", "false")
    expect(caption).to_contain_text("frame 28,")

    def drag(by):
        page.mouse.move(400, 400)
        page.mouse.down()
        page.mouse.move(400 + by, 400)
        page.mouse.up()

    drag(100)
    expect(caption).to_contain_text("frame 27,")
    whole = frame.bounding_box()
    page.keyboard.press("+")
    zoomed = frame.bounding_box()
    drag(50)
    assert (zoomed["width"], frame.bounding_box()["x"]) == pytest.approx(
        (1.5 * whole["width"], zoomed["x"] + 50), abs=1
    )
    page.keyboard.press("j")
    assert frame.bounding_box() == whole
    touch = page.context.new_cdp_session(page)
    for kind, spread in (("touchStart", 50), ("touchMove", 100), ("touchEnd", 0)):
        points = [{"x": 500 + side * spread, "y": 400, "id": side + 1} for side in (-1, 1) if spread]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(caption).to_contain_text("zoom 2.0")


def test_a_failed_frame_shows_no_score_though_another_model_gave_one(page, station):
    station.frames(0.9)
    failed = frame(station.index, status="failed").model_copy(update={"scores": {"ulcer": 0.02}})
    station.record(entries([failed]))
    expect(opened(page, station.serve(), 5).get_by_label("Frame 51, failed").locator("b")).to_have_text("\N{EN DASH}")


def test_the_timeline_the_grid_and_the_address_lead_to_a_finding(page, station):
    for _ in range(8):  # The test's 16 pictures recur, so finding 9 shows what finding 1 does.
        station.finding(0.5)
    opened(page, station.serve(), order="score")
    assert listed(page)[:4] == [2, 4, 3, 1]
    box = page.locator("#whole").bounding_box()
    page.mouse.click(box["x"] + box["width"] * 40.5 / 130, box["y"] + 10)
    expect(page.locator("#selected")).to_contain_text("Finding 4:")
    assert page.locator("#whole .here").bounding_box()["x"] == pytest.approx(box["x"] + box["width"] * 40 / 130, abs=1)
    page.keyboard.press("t")
    expect(page.locator("#grid button")).to_have_count(12)
    names = [cell.get_attribute("aria-label").split(":")[0] for cell in page.locator("#grid button").all()]
    assert "Finding 9" in names[names.index("Finding 1") :][:3]
    page.keyboard.press("d")  # No frame is on the page, so no mark is meant.
    page.locator("#grid").get_by_label("Finding 3:").click()
    button(page, "Confirm").click()
    page.get_by_label("Filter by mark").select_option("confirmed")
    saved(page)
    page.reload()
    expect(page.locator("#findings h3")).to_have_text(["Finding 3: CONFIRMED"])
    expect(page.get_by_label("Order of the findings")).to_have_value("score")
    page.get_by_label("Go to a finding").fill("0:02")
    page.keyboard.press("Enter")
    expect(page.locator("#caption")).to_contain_text("frame 4,")
    expect(button(page, "Dismiss")).to_be_disabled()
    assert station.marks() == {3: ("confirmed", "")}


@pytest.mark.parametrize("order", ["newest", "score"])
def test_what_arrives_takes_no_letter_and_no_click_and_moves_nothing(page, station, order):
    def places():
        return [each.bounding_box() for each in (button(page, "Dismiss"), *page.locator("#findings li").all()[:4])]

    before = listed(opened(page, station.serve(), 3, order=order)), places()
    page.keyboard.press("n")
    page.keyboard.type("deep, ")
    station.frames(0.99)
    station.record(entries([FaultEvent(kind="engine", state="began", message="a long reason " * 40)]))
    expect(page.locator("#headline")).to_contain_text("ENGINE FAULT ▲ ULCER FLAG: finding 5")
    page.keyboard.type("jagged and red")
    assert (listed(page), places()) == ([*before[0], 5] if order == "score" else [5, *before[0]], before[1])
    page.keyboard.press("Escape" if order == "score" else "Enter")
    press(page, "c")
    saved(page)
    assert station.marks() == {3: ("confirmed", "deep, jagged and red")}


def test_a_mark_is_for_the_finding_on_the_screen_and_for_no_flag_that_was_not_shown(page, station):
    page.goto(station.serve())
    expect(page.locator("#waiting")).to_be_visible()
    page.keyboard.type("ndark clot")  # No finding is selected, so there is nothing to write on.
    page.keyboard.press("Escape")
    opened(page, page.url.partition("#")[0], 2).get_by_label("Frame 22,").click()
    page.keyboard.press("j")
    page.get_by_label("Frame 24,").click()
    for _ in range(2):
        page.keyboard.press("ArrowLeft")
    expect(page.locator("#said")).to_contain_text("Finding 3: the filmstrip ends here")
    expect(page.locator("#caption")).to_contain_text("frame 24,")
    station.frames(0.6)
    page.locator("#findings").get_by_text("Finding 5:").click()
    station.frames(0.9)
    expect(page.locator("#selected")).to_contain_text("2 flags")
    press(page, "d")
    expect(page.locator("#said")).to_contain_text("has grown since you opened it")
    assert station.marks() == {}
    press(page, "d")
    button(page, "OK").click()
    saved(page)
    assert station.marks() == {5: ("dismissed", "")}


def test_a_double_click_means_one_mark_and_undo_takes_it_back(page, station):
    opened(page, station.serve(), mark="unmarked")
    button(page, "Details").click()
    page.get_by_label("Reader's name").fill("reader A")
    button(page, "Frame").click()
    button(page, "Confirm").dblclick()
    page.keyboard.press("j")
    button(page, "Dismiss").dblclick()
    for key in ("j", "Enter", "Space"):
        page.keyboard.press(key)
    saved(page)
    assert station.marks() == {1: ("confirmed", ""), 2: ("dismissed", "")}
    page.reload()
    button(page, "Undo").dblclick()
    saved(page)
    assert station.marks() == {1: ("confirmed", "")}
    history = [(c.value, c.reviewer, bool(c.undoes)) for c, _ in Review.read(station.study).history]
    assert history == [("confirmed", "reader A", False), ("dismissed", "reader A", False), (None, "reader A", True)]


def test_a_review_beside_the_live_page_follows_the_run_and_erases_nothing(tabs, station, launch):
    live = opened(tabs(), station.serve())
    review = opened(tabs(), launch("review", station.study.path.parent, "--port", 0).url())
    expect(review.locator("#headline")).to_contain_text("still being recorded")
    review.get_by_label("Note").fill("from the review")
    button(live, "Confirm").click()
    station.finding(0.9)
    expect(review.locator("#findings li")).to_have_count(5)
    expect(review.locator("#selected")).to_contain_text("CONFIRMED")
    expect(live.get_by_label("Note")).to_have_value("from the review")
    station.end()
    expect(review.locator("#headline")).to_have_text("Review")
    assert station.marks() == {1: ("confirmed", "from the review")}


def test_a_note_survives_a_reload_and_an_outage_and_the_warning_lasts_until_all_is_stored(page, station):
    opened(page, station.serve()).get_by_label("Note").fill("half a tho")
    page.reload()
    expect(page.get_by_label("Note")).to_have_value("half a tho")
    saved(page)
    station.stop()
    page.get_by_label("Note").fill("half a thought")
    button(page, "Dismiss").click()
    expect(page.locator("#problem")).to_contain_text("2 changes NOT saved")
    page.route("**/changes", lambda route: route.fulfill(status=503, body="the disk is full"))
    station.serve()
    page.reload()
    expect(page.locator("#problem")).to_contain_text("2 changes NOT saved yet, since the disk is full")
    page.unroute("**/changes")
    saved(page)
    assert station.marks() == {1: ("dismissed", "half a thought")}
    page.route("**/changes", lambda route: route.fulfill(status=422, body="it is wrong"), times=1)
    press(page, "c")
    press(page, "c")
    expect(page.locator("#findings .confirmed h3")).to_have_text(["Finding 2: CONFIRMED"])
    expect(page.locator("#problem")).to_contain_text("NOT saved. Finding 1: it is wrong")


def test_random_actions_in_two_tabs_end_with_exactly_the_marks_that_were_meant(tabs, station):
    chance, url, count, meant, restarts = random.Random(17), station.serve(), 4, {}, 0
    pages = [opened(tabs(), url), opened(tabs(), url, 2, order="score", mark="unmarked")]
    loaded = "document.getElementById('picture')?.decode().then(() => true, () => false)"
    for step in range(70):
        page, action = (
            chance.choice(pages),
            chance.choice(["move"] * 3 + ["mark", "key", "note"] * 2 + ["arrive", "reload"]),
        )
        number = int(page.locator("#selected").inner_text().split()[1].rstrip(":"))
        decision, note = meant.get(number, (None, ""))
        if step % 12 in (5, 9):
            restarts += bool(station.stop() if station.state else station.serve())
        elif action == "move":
            page.keyboard.press(chance.choice("jjk"))
        elif action in ("mark", "key") and not page.evaluate(loaded):  # In an outage, a picture may not have come.
            continue
        elif action == "mark":
            name, decision = chance.choice([("Confirm", "confirmed"), ("Dismiss", "dismissed"), ("Clear", None)])
            button(page, name).click(click_count=chance.choice([1, 2]))
        elif action == "key":
            press(page, (decision := chance.choice(["confirmed", "dismissed"]))[0])
        elif action == "note":
            page.get_by_label("Note").fill("")
            page.keyboard.type(note := f"cd{step}")
            page.keyboard.press("Enter")
        elif action == "arrive":
            station.finding(chance.uniform(0.5, 1))
            count += 1
        elif station.state:
            page.reload()
            expect(page.locator("#selected")).to_contain_text(f"Finding {number}:")
        meant[number] = decision, note
    station.state or station.serve()
    saved(*pages)
    assert station.marks() == {number: mark for number, mark in meant.items() if any(mark)}
    assert min(restarts, count - 4, len(meant)) >= 4


def test_a_filter_over_1200_marked_findings_asks_for_few_pictures(page, tmp_path):
    station, asked = Station(tmp_path / "large", live=False), []
    station.frames(*[0.9, 0.1, 0.1, 0.1, 0.1] * 1200)
    with station.study.marking() as database:
        made = (change("decision", n + 1, "confirmed", frame_index=5 * n, last_index=5 * n) for n in range(1200))
        database.executemany("INSERT INTO changes VALUES (NULL, ?, '', ?)", ((c["key"], json.dumps(c)) for c in made))
    station.end()
    try:
        opened(page, station.serve(), mark="unmarked").on("request", lambda request: asked.append(request.url))
        page.get_by_label("Filter by mark").select_option("all")
        expect(page.locator("#findings-heading")).to_have_text("Findings: 1200")
        page.locator("#scroller").evaluate("(box) => box.scrollTo(0, 1e6)")
        expect(page.locator("#findings h3").last).to_have_text("Finding 1200: CONFIRMED")
        assert (len(asked) < 100, page.locator("#headline").inner_text()) == (True, "Review")
    finally:
        station.stop()


def test_what_was_not_examined_is_put_in_words_and_every_tab_hears_the_end(tabs, station):
    station.record(entries([START.model_copy(update={"live": True, "continues": True})]))
    station.frames(*[None] * 130, status="skipped")
    station.record(entries([FaultEvent(kind="source_lost", state="began", message="the cable is out", time_s=60)]))
    url = station.serve()
    station.state.outside_mask = lambda: 0.27
    first, second = opened(tabs(), url), opened(tabs(), url)
    expect(first.locator("#health")).to_contain_text("Not scored130 (130 skipped)")
    button(first, "Details").click()
    for words in ("From 0:01:00 until now, source lost: the cable is out.", "27% of the lit field lies outside"):
        expect(first.locator("#details")).to_contain_text(words)
    second.evaluate(
        "() => { beeps = 0; OscillatorNode.prototype.start = () => beeps++; OscillatorNode.prototype.stop = () => {}; }"
    )
    second.keyboard.press("s")
    before = second.evaluate("beeps")
    station.end()
    station.stop()
    for page in (first, second):
        expect(page.locator("#headline")).to_have_text("⚠ RUN ENDED: NOT MONITORING")
    assert second.evaluate("beeps") >= before + 3


def test_the_token_is_asked_for_and_a_wrong_one_is_not_a_dead_server(page, station):
    page.goto(station.serve(token=TOKEN))
    for typed, answer in (("wrong", "not this page's token"), (TOKEN, "to review")):
        page.get_by_label("Token").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("body")).to_contain_text(answer)
    station.stop()
    station.serve(token=TOKEN[::-1])
    expect(page.locator("#headline")).to_contain_text("TOKEN NEEDED")


def test_on_any_screen_the_alarm_stays_in_sight_and_every_control_can_be_touched(page, station):
    opened(page, station.serve(), 2)
    station.stop()
    button(page, "Confirm").click()
    expect(page.locator("#problem")).to_contain_text("NOT saved")
    unfit = """(controls) => controls.filter((control) => {
        control.scrollIntoView({ block: "center" });
        const box = control.getBoundingClientRect();
        const top = document.elementFromPoint(box.x + box.width / 2, box.bottom - 2);
        return box.width && (Math.min(box.width, box.height) < 44 || box.right > innerWidth || !control.contains(top));
    }).map((control) => control.outerHTML)"""
    for width, height in ((1920, 950), (1366, 650), (820, 1180), (390, 844), (390, 664)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.eval_on_selector_all(".controls > :is(button, select, input), #waiting", unfit) == []
        page.locator("main").evaluate("(main) => main.scrollTo(0, 0)")
        for part in ("#headline", "#problem", "#picture", "footer"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    words = """({ firstChild }) => {
        const word = new Range();
        word.setStart(firstChild, 2);
        word.setEnd(firstChild, 12);
        return word.getClientRects().length;
    }"""
    assert page.locator("#headline").evaluate(words) == 1


def test_the_report_is_green_only_once_every_finding_is_reviewed(station):
    station.end()
    station.serve()
    for number in range(1, 5):
        hanet("report", station.study.path.parent)
        assert 'class="banner pass"' not in station.study.path.with_name("report.html").read_text()
        mark(station.state, number, "dismissed")
    hanet("report", station.study.path.parent)
    assert 'class="banner pass"' in station.study.path.with_name("report.html").read_text()
