// The reading station's state machine, with no browser. The clock, the drawing and the server are the test's own.
import assert from "node:assert/strict";
import { beforeEach, test } from "node:test";
import { LOOK_MS, acts, addFinding, decide, setLandmark } from "../../../edge/web/static/acts.js";
import { REST_MS, press, rest, settle } from "../../../edge/web/static/keys.js";
import { Outbox } from "../../../edge/web/static/outbox.js";
import { browse, choose, drawn, follow, openFinding, openScreen, place, playTo, sequence, setView } from "../../../edge/web/static/place.js";
import { app, everyFinding, finding, landmark, listed, relist, take, unseen, within } from "../../../edge/web/static/station.js";

const FLAGS = [[10, 10], [14, 16], [30, 30], [34, 38], [60, 61]]; // Neighbours lie in each other's filmstrips.
const SENTENCES = [
  "looks deep", "deep ulcer", "Clot, dark", "d/w the team", "cd likely", "DD: Crohn's", "under the fold", "unclear", "duct", "cut", "just", "such", "us",
  "stuck", "sudden", "2 cm", "c diff", " dull", "dusk falls", "success", "ulcère dû à", "язва d", "to do\ncheck", "full", "k, done", "cd", "c ",
];
let clock = 0, loading = false, sound = false;
const page = { n() {}, s: () => (sound = !sound), f() {} };
Object.assign(globalThis, { location: { pathname: "/" }, fetch: () => new Promise(() => {}) });

const found = ([first_index, last_index], at) =>
  ({ id: at + 1, origin: "model", first_index, last_index, peak_index: first_index, flags: last_index - first_index + 1, peak_score: 0.5 + at / 10, mark: null, note: "" });
const row = (index) => ({ index, time_s: index / 2, score: 0.1 });
const marks = () => everyFinding().map((each) => each.mark?.[0] ?? "-").join("");
const sent = () => app.outbox.waiting.length;

function draw() {
  const index = place.screen === "frame" && !loading ? place.frame : null;
  drawn(index, FLAGS.some(([first, last]) => first <= index && index <= last));
}

function wait(ms) {
  draw();
  clock += ms;
  rest();
}

function key(name, after = 2 * REST_MS) {
  press({ key: name, shiftKey: /^[A-Z]$/.test(name) }, page);
  wait(after);
}

const keys = (...names) => names.forEach((name) => key(name));
const opened = (id) => (openFinding(id), wait(1000));
const playing = (frames) => Array.from({ length: frames }, () => place.playing && (playTo(place.frame + 1), wait(200)));

beforeEach(() => {
  const state = { frames: 100, context: 6, landmarks: {}, conclusion: "", live: true };
  Object.assign(app, { state, outbox: new Outbox("s", () => {}), findings: new Map(), listed: [], order: "time", mark: "all", seen: new Set(), now: () => clock });
  Object.assign(acts, { done: [], undone: [] });
  Object.assign(place, { screen: "frame", anchor: null, among: "list" });
  loading = false;
  take(FLAGS.map(found));
  settle();
  follow();
});

test("steps stay in the chosen finding, and a neighbour's frame decides nothing", () => {
  opened(1);
  keys(...Array(20).fill("ArrowRight"));
  assert.deepEqual([place.selected, place.frame], [1, 16]);
  keys("d");
  assert.deepEqual([marks(), place.frame], ["-----", 10]);
  keys("d");
  assert.equal(marks(), "d----");
});

test("presses that follow too fast mark only the finding that was seen", () => {
  opened(1);
  for (const name of "dddddd") key(name, 40);
  assert.deepEqual([marks(), place.selected], ["d----", 2]);
});

test("a finding whose picture has not come cannot be decided", () => {
  loading = true;
  opened(1);
  keys("d");
  decide("confirmed");
  assert.deepEqual([marks(), sent()], ["-----", 0]);
});

test("a fast reader's marks are all made, and are sent while the keys go on", () => {
  opened(1);
  for (const name of "cdcdc") key(name, LOOK_MS + 50);
  assert.deepEqual([marks(), sent()], ["cdcdc", 4]);
});

test("a note may follow a mark, and a stray letter names the mark that it takes back", () => {
  opened(1);
  for (const name of "cn") key(name, 500);
  wait(5000);
  for (const name of "dx") key(name, 500);
  assert.deepEqual([marks(), sent()], ["c----", 1]);
  assert.match(place.said.text, /Taken back: dismissing finding 2/);
  wait(5000);
  wait(500);
  for (const name of "de") key(name, 1500);
  assert.match(place.said.text, /Stored just before them: dismissing finding 2/);
});

test("undo says what it took back, goes there, and can be redone", () => {
  opened(1);
  keys("c");
  browse(50);
  setLandmark("caecal", row(50));
  opened(3);
  keys("u");
  assert.deepEqual([place.said.text, place.frame, landmark("caecal")], ["Undone: setting the first caecal frame.", 50, null]);
  keys("u");
  assert.deepEqual([place.said.text, place.selected, marks()], ["Undone: confirming finding 1.", 1, "-----"]);
  keys("U", "U");
  assert.deepEqual([marks(), landmark("caecal")], ["c----", { index: 50, time_s: 25 }]);
});

test("after a press that changed nothing, undo takes back no other mark", () => {
  opened(1);
  keys("c", "d", "k", "d", "u");
  assert.deepEqual([marks(), place.said.text], ["cd---", "Your last press changed nothing. Undo again to take back dismissing finding 2."]);
});

test("an added finding that is undone is gone", () => {
  browse(50);
  wait(500);
  addFinding(row(50), "ulcer");
  assert.deepEqual([place.selected, listed().length], ["frame-50", 6]);
  keys("u");
  assert.deepEqual([place.selected, listed().length, place.frame], [null, 5, 50]);
});

test("flags that were not seen are counted with no word from the server", () => {
  opened(4);
  keys("ArrowRight");
  assert.equal(unseen(finding(4)), 3);
});

test("work that began in the top 100 stays in it", () => {
  app.top = [[4, 2], [5]];
  openFinding(4, "top");
  wait(1000);
  keys("c", "d", "c", "t");
  assert.deepEqual([marks(), place.anchor, sequence()], ["-d-cc", 5, [4, 2, 5]]);
});

test("play goes on after a filmstrip, a pause on a flag, and an added finding", () => {
  opened(3);
  keys(" ");
  playing(50);
  assert.deepEqual([place.frame, place.selected, place.playing], [36, 3, false]);
  keys(" ");
  playing(24);
  keys(" ", "c");
  assert.deepEqual([place.frame, marks()], [60, "----c"]);
  keys(" ");
  playing(10);
  keys(" ");
  addFinding(row(70), "ulcer");
  keys(" ");
  playing(50);
  assert.equal(place.frame, 99);
});

test("newest first puts a new finding first", () => {
  setView({ order: "newest" });
  take([found([90, 90], 5)]);
  assert.deepEqual(listed(), [6, 5, 4, 3, 2, 1]);
});

test("a landmark on the wrong side of another is refused, and transit times are given as they are set", () => {
  setLandmark("duodenal", row(20));
  setLandmark("caecal", row(10));
  assert.deepEqual([landmark("caecal"), place.said.look], [null, "bad"]);
  setLandmark("caecal", row(90));
  assert.match(place.said.text, /Small-bowel transit: 0:00:35/);
});

test("from any state, sentences change nothing, and a key decides only what is selected and was shown", () => {
  let seed = 24, decided = 0, typed = 0;
  const pick = (from) => from[(seed = (seed * 48271) % 2147483647) % from.length];
  const moves = [
    () => openFinding(pick([1, 2, 3, 4, 5])), () => choose(pick([1, 2, 3, 4, 5])), () => browse(pick([0, 10, 12, 15, 35, 50])), follow, () => playing(3),
    () => openScreen(pick(["frame", "frame", "frame", "top", "details", "list"])), () => (loading = pick([false, false, false, true])),
    () => setView({ order: pick(["time", "score"]), mark: pick(["all", "unmarked"]) }), relist,
  ];
  for (let turn = 0; turn < 3000; turn++) {
    pick(moves)();
    wait(pick([0, 100, 1000]));
    if (turn % 2) {
      const text = pick(SENTENCES), pace = pick(/^[cdjkuhsflt ]+$/.test(text) ? [40, 120, 250] : [40, 120, 250, 600, 1100]);
      const now = () => [marks(), sent(), place.selected, place.frame, place.screen, sound, acts.done.length], before = now();
      for (const letter of text) key(letter === "\n" ? "Enter" : letter, pace);
      wait(5000);
      assert.deepEqual(now(), before, `"${text}" at ${pace} ms a letter`);
      typed += before[2] !== null;
      continue;
    }
    for (let count = 0; count < 6; count++) {
      const name = pick([..."cdcdjku t", "U", "ArrowLeft", "ArrowRight", "Escape"]), before = new Set([...app.outbox.waiting, ...app.outbox.held]);
      const each = finding(place.selected), onScreen = place.screen === "frame" && !loading && place.frame, since = place.shownAt;
      press({ key: name, shiftKey: name === "U" }, page);
      for (const change of app.outbox.held.filter((change) => !before.has(change))) {
        if (change.undoes) assert.deepEqual([place.screen, place.selected], ["frame", change.subject]);
        else assert.ok(change.subject === each.id && onScreen && clock - since >= LOOK_MS && (within(each, onScreen) || !everyFinding().some((other) => within(other, onScreen))));
        decided += 1;
      }
      wait(pick([40, 400, 400, 2000]));
    }
    wait(5000);
  }
  assert.ok(decided > 300 && typed > 300, `${decided} ${typed}`);
});

test("a mark stays on the page if older news arrives while the server's answer is being read", async (context) => {
  const answer = Promise.withResolvers(), turn = () => new Promise(setImmediate);
  context.mock.method(globalThis, "fetch", async () => ({ ok: true, json: () => answer.promise }));
  opened(1);
  keys("d");
  await turn();
  app.outbox.heard({ boot: "b", version: 1, clock: 0 });
  answer.resolve({ boot: "b", version: 2 });
  await turn();
  assert.deepEqual([sent(), marks()], [0, "d----"]);
  app.outbox.heard({ boot: "b", version: 1, clock: 0 });
  assert.equal(marks(), "d----");
});
