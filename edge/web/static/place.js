// Where the reader is: the screen, the frame, the selection and playback. It knows nothing of the browser.
//
//   following   no frame: a live page shows the live one, and nothing is selected
//   in a finding   the reader chose it; steps and playback stay in its filmstrip, and the selection never moves
//   browsing    any frame; at rest, the finding that the frame itself belongs to is selected
import { clamp } from "./html.js";
import { app, exists, finding, findingAt, listed, nameOf, reach, relist, within } from "./station.js";

export const SCREENS = { frame: "Frame", list: "List", top: "Top 100", conclusion: "Conclusion", details: "Details" };

export const place = {
  screen: "frame", frame: null, selected: null, chosen: false, playing: false, played: false, menu: false,
  anchor: null, among: "list", // The finding that was chosen last, and the order in which the next is found.
  drawn: null, // The frame whose picture is on the screen.
  shownAt: null, shownUntil: null, // When one of the selected finding's own frames first was, and its last flag then.
  zoom: { scale: 1, x: 0, y: 0 },
  said: null,
};

export const say = (text, look = "") => void (place.said = { text, look });
export const sequence = () => (place.among === "top" ? (app.top ?? []).flat().filter(exists) : listed());
export const bounds = () => (place.chosen ? reach(finding(place.selected)) : [0, app.state.frames - 1]);

function select(id) {
  Object.assign(place, { selected: id, shownAt: null, shownUntil: finding(id)?.last_index });
  app.draft = null;
}

function go(frame, chosen) {
  Object.assign(place, { frame, chosen, playing: false, played: false, menu: false, said: null, zoom: { scale: 1, x: 0, y: 0 } });
}

export function follow() {
  go(null, false);
  select(null);
}

export function choose(id, frame = finding(id).peak_index) {
  go(frame, true);
  select((place.anchor = id));
}

export function browse(frame, id = findingAt(frame)?.id ?? null) {
  go(frame, false);
  select(id);
}

export function showFrame(index) {
  place.frame = clamp(index, ...bounds());
  if (place.chosen || (!place.playing && exists(place.selected) && within(finding(place.selected), place.frame))) return;
  select(place.playing ? null : findingAt(place.frame)?.id ?? null);
}

export function openScreen(screen) {
  if (screen === "top" && place.among !== "top") app.top = null;
  if (screen !== "frame") Object.assign(place, { playing: false, menu: false, drawn: null, shownAt: null });
  place.screen = screen;
}

export function openFinding(id, among = "list") {
  Object.assign(place, { screen: "frame", among });
  choose(id);
}

export function setView(choice) {
  Object.assign(app, choice);
  relist();
  place.among = "list";
  if (app.listed.includes(place.selected)) return;
  if (app.state.live || !app.listed.length) follow();
  else choose(app.listed[0]);
}

// Whether there was a finding to go to.
export function move(by) {
  if (place.screen === "top") place.among = "top";
  const ids = sequence(), at = ids.indexOf(place.anchor), unmarked = () => Math.max(ids.findIndex((id) => !finding(id).mark), 0);
  const next = ids[at < 0 ? unmarked() : at + by] ?? (place.chosen ? undefined : ids[at]);
  if (next !== undefined) choose(next);
  else say(`No finding comes ${by > 0 ? "after" : "before"} it in the ${place.among === "top" ? "top 100" : "list"}.`);
  return next !== undefined;
}

const sayEnd = () => say(`${nameOf(place.selected)}: the filmstrip ends here. Play goes on, and ✕ or Escape leaves the finding.`);

export function step(by) {
  if (!app.state.frames || place.screen !== "frame") return;
  const wanted = (place.frame ?? app.state.frames) + by;
  Object.assign(place, { playing: false, said: null });
  showFrame(wanted);
  if (place.chosen && place.frame !== wanted) sayEnd();
}

export function leave() {
  if (place.menu) place.menu = false;
  else if (place.frame !== null) browse(place.frame, null);
}

export function pause() {
  place.playing = false;
  if (place.frame !== null) showFrame(place.frame);
}

// A finding that was just chosen plays from its filmstrip's start. From that one's end, the recording plays on.
export function play() {
  if (place.playing) return pause();
  if (!app.state.frames || place.screen !== "frame") return;
  if (place.chosen && !place.played && place.frame === finding(place.selected).peak_index) place.frame = bounds()[0];
  else if (place.frame >= bounds()[1]) place.chosen = false;
  Object.assign(place, { playing: true, played: true, menu: false, said: null });
  showFrame(place.frame ?? (app.state.live ? app.state.frames - 1 : 0));
}

export function playTo(index) {
  showFrame(index);
  if (place.frame < bounds()[1]) return;
  pause();
  if (place.chosen) sayEnd();
}

// Told after each drawing: the frame whose picture has loaded, or null.
export function drawn(index, flagged) {
  const each = finding(place.selected);
  place.drawn = index;
  if (index === null) return;
  if (flagged || (each?.flags && [each.first_index, each.peak_index, each.last_index].includes(index))) app.seen.add(index);
  if (within(each, index)) place.shownAt ??= app.now();
}

// A finding that has been removed, here or in another tab, is not selected.
export function dropRemoved() {
  if (place.selected !== null && !exists(place.selected)) Object.assign(place, { selected: null, chosen: false });
}
