// The keys, when no field has the focus. It knows nothing of the browser.
//
// A letter may be a command, or the start of a word that was meant for a field. So what it changes shows at once, and is
// held back until the keys rest. If they spell a word instead, all that they did is put back, and nothing is stored.
import { LOOK_MS, acts, decide, described, redo, undo } from "./acts.js";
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
let word = "", heard = -Infinity, typing = null, before = null;
let keyed = { act: null, at: -Infinity }; // The last change that a key made, and that was stored.

// What the keys did was meant.
export function settle() {
  if (app.outbox.held.length && acts.done.at(-1)?.kind) keyed = { act: acts.done.at(-1), at: heard };
  app.outbox.release();
  if (typing && place.said?.look === "typed") place.said.text = typing;
  [word, typing] = ["", null];
}

export const rest = () => word && app.now() - heard > (typing ? SENTENCE_MS : REST_MS) && settle();

function putBack(page) {
  const lost = app.outbox.held.map(described).join(", and "), stands = heard - keyed.at < SENTENCE_MS && described(keyed.act);
  app.outbox.withdraw();
  Object.assign(place, before.place, { drawn: null, shownAt: null });
  Object.assign(acts, before.acts);
  app.outline = before.outline;
  for (const letter of word) if ("sf".includes(letter)) page[letter]();
  typing = `You typed letters outside a field. ${lost ? `Taken back: ${lost}. ` : ""}${stands ? `Stored just before them: ${stands}. Undo takes that back.` : "They changed nothing."}`;
}

// Nobody gives two commands at the pace of typing, unless the second only moves on. Many words begin with "un".
function spells(key, quick) {
  const last = word.at(-1), decides = "cdu".includes(last) ? !"jk".includes(key) : key === "u";
  return Boolean(last) && key !== last && ((quick && decides) || (last === "u" && key === "n"));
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
  if (!(typing || bounce || (repeat && !(key in REPEATING)))) {
    const isText = !action || spells(key, gap < LETTER_MS);
    if (!isText && /^[cdjk]{2}[cdjk]$|^[cdjk]+n$/.test(word + key)) settle(); // No word begins so.
    if (!word) before = structuredClone({ place, acts, outline: app.outline });
    if (isText) putBack(page);
    else app.outbox.hold(action);
    word += key;
  }
  if (typing) say(`${typing} Keys work again after Escape, or ${SENTENCE_MS / 1000} s without one.`, "typed");
  return true;
}
