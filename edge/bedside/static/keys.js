// The keys, when no field has the focus. It knows nothing of the browser.
//
// A letter may be a command, or the start of a word that was meant for a field. So what it changes shows at once, and is
// held back until the keys rest. If they spell a word instead, all that they did is put back, and nothing is stored.
import { LOOK_MS, acts, decide, redo, undo } from "./acts.js";
import { follow, leave, move, openScreen, place, play, say, step } from "./place.js";
import { app } from "./station.js";
import { pan, zoom } from "./zoom.js";

export const REST_MS = 1200;
const SENTENCE_MS = 3000, LETTER_MS = 300;
const REPEATING = {
  j: () => move(1), k: () => move(-1), arrowright: () => step(1), arrowleft: () => step(-1),
  "+": () => zoom(1.5), "=": () => zoom(1.5), "-": () => zoom(1 / 1.5), 0: () => zoom(0),
};
const SINGLE = {
  c: () => decide("confirmed", true), d: () => decide("dismissed", true), u: undo, " ": play, escape: leave,
  h: () => (app.outline = !app.outline), l: () => app.state.live && (follow(), openScreen("frame")),
  t: () => openScreen(place.screen === "top" ? "frame" : "top"),
};
const SHIFTED = { u: redo, arrowright: () => pan(-0.1, 0), arrowleft: () => pan(0.1, 0), arrowdown: () => pan(0, -0.1), arrowup: () => pan(0, 0.1) };
let word = "", heard = -Infinity, typing = false, before = null;

// What the keys did was meant.
export function settle() {
  app.outbox.release();
  if (typing && place.said?.look === "typed") place.said.text = "What you typed went nowhere, and changed nothing. To write, click a field first.";
  [word, typing] = ["", false];
}

export const rest = () => word && app.now() - heard > (typing ? SENTENCE_MS : REST_MS) && settle();

function putBack(page) {
  app.outbox.withdraw();
  Object.assign(place, before.place, { drawn: null, shownAt: null });
  Object.assign(acts, before.acts);
  app.outline = before.outline;
  for (const letter of word) if ("sf".includes(letter)) page[letter]();
  say("These letters are not in a field, and do nothing. Keys work again after Escape, or a pause.", "typed");
  typing = true;
}

// The commands' one vowel is U. A reader who undoes looks first, and a note does not follow a decision at once.
function spells(key, quick) {
  const last = word.at(-1), nearU = last === "u" || (key === "u" && !"cd".includes(last));
  return (last && quick && nearU && key !== last) || (key === "n" && /[cdu]/.test(word));
}

// `page` has the commands that need the browser: N, S and F. Returns whether the key was taken.
export function press({ key: name, shiftKey, repeat }, page) {
  const key = name.toLowerCase(), action = (shiftKey && SHIFTED[key]) || REPEATING[key] || SINGLE[key] || page[key];
  rest();
  if ([...key].length > 1 && !["dead", "process", "backspace"].includes(key)) {
    const interrupts = typing && key === "escape";
    if (action || key === "tab") settle();
    if (!interrupts && !(repeat && key in SINGLE)) action?.();
    return Boolean(action);
  }
  const gap = app.now() - heard, bounce = key === word.at(-1) && gap < LOOK_MS && "cdu".includes(key);
  heard = app.now();
  if (typing || bounce || (repeat && !(key in REPEATING))) return true;
  if (/^[cdjk]{3}$/.test(word + key)) settle(); // No word begins so, and a fast reader's marks must not wait for ever.
  if (!word) before = structuredClone({ place, acts, outline: app.outline });
  if (!action || spells(key, gap < LETTER_MS)) putBack(page);
  else app.outbox.hold(action);
  word += key;
  return true;
}
