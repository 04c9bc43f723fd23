// What the reader is looking at, and what the reader can do. Nothing that the server sends moves the selection or the list.
import { attempt, clamp } from "./html.js";

export const ADDED = 100_000_000;
export const ORDERS = {
  score: (a, b) => b.peak_score - a.peak_score || a.id - b.id,
  time: (a, b) => a.first_index - b.first_index,
  newest: (a, b) => b.first_index - a.first_index,
};
export const FILTERS = {
  all: () => true,
  unmarked: (finding) => !finding.mark,
  confirmed: (finding) => finding.mark === "confirmed",
  dismissed: (finding) => finding.mark === "dismissed",
};
export const SCREENS = { frame: "Frame", list: "List", top: "Top 100", details: "Details" };

export const app = {
  state: null, outbox: null, findings: new Map(), listed: [], seen: new Set(), undone: [], notice: "",
  order: "score", mark: "all", label: "", screen: "frame",
  selected: null, anchor: null, shownUntil: null, frame: null, draft: null,
  playing: false, speed: 5, outline: true, wide: false, zoom: { scale: 1, x: 0, y: 0 },
  reviewer: attempt(() => localStorage.getItem("hanet reviewer")) ?? "",
  draw: () => {},
};
export const redraw = () => app.draw();

// A finding as this reader has left it, whether or not the server has that yet.
export function finding(id) {
  const stored = app.findings.get(id), { subjects } = app.outbox;
  if (!stored || !(subjects.has(id) || subjects.has(id - ADDED))) return stored;
  const [decision, note, added] = [["decision", id], ["note", id], ["added", id - ADDED]].map((about) => app.outbox.latest(...about));
  if (!(decision || note || added)) return stored;
  return {
    ...stored,
    ...(decision && { mark: decision.value, mark_lapsed: false }),
    ...(note && { note: note.value }),
    ...(added && { mark: added.value && "confirmed", state: added.value ? "closed" : "removed", label: added.value ?? "" }),
  };
}

export const everyFinding = () => [...app.findings.keys()].map(finding).filter((each) => each.state !== "removed");
export const matches = (each) => FILTERS[app.mark](each) && (!app.label || each.label === app.label);
export const nameOf = (id) => (id >= ADDED ? `Added at frame ${id - ADDED}` : `Finding ${id}`);

// The first and last frame that belong with a finding.
export const reach = ({ first_index, last_index }) =>
  [Math.max(first_index - app.state.context, 0), Math.min(last_index + app.state.context, app.state.frames - 1)];

export function landmark(name) {
  const own = app.outbox.latest("landmark", name);
  return own ? (own.value === null ? null : { index: own.value, time_s: own.time_s }) : app.state.landmarks[name] ?? null;
}

export function relist(keep = null) {
  app.listed = everyFinding().filter((each) => matches(each) || each.id === keep).sort(ORDERS[app.order]).map((each) => each.id);
}

export function take(changed) {
  const listed = new Set(changed.length ? app.listed : []);
  for (const each of changed) {
    app.findings.set(each.id, each);
    if (!listed.has(each.id) && each.state !== "removed" && matches(finding(each.id))) app.listed.push(each.id);
  }
}

export function select(id, frame = finding(id)?.peak_index ?? null) {
  Object.assign(app, { selected: id, anchor: id ?? app.anchor, shownUntil: finding(id)?.last_index, frame, playing: false, draft: null, zoom: { scale: 1, x: 0, y: 0 } });
}

export function setView(choice) {
  Object.assign(app, choice);
  relist();
  if (!app.listed.includes(app.selected)) select(app.state.live ? null : app.listed[0] ?? null);
}

export function move(step) {
  const place = app.listed.indexOf(app.anchor), unmarked = () => Math.max(app.listed.findIndex((id) => !finding(id).mark), 0);
  const next = app.listed[place < 0 ? unmarked() : place + step] ?? (app.selected === null ? app.anchor : null);
  if (next !== null && next !== undefined) select(next);
}

// The buttons must never stand for a finding that is not the one on the screen, so the selection follows the frame.
export function showFrame(index) {
  app.frame = clamp(index, 0, app.state.frames - 1);
  const [first, last] = app.selected === null ? [] : reach(finding(app.selected));
  const own = finding(app.selected), within = (each) => each.first_index <= app.frame && app.frame <= each.last_index;
  const other = app.playing || (own && within(own)) ? null : everyFinding().find(within);
  if (other) Object.assign(app, { selected: other.id, shownUntil: other.last_index });
  else if (!(app.frame >= first && app.frame <= last)) app.selected = null;
}

function valueOf(kind, subject) {
  if (kind === "landmark") return landmark(subject)?.index ?? null;
  const each = finding(kind === "added" ? subject + ADDED : subject);
  return kind === "added" ? (each?.mark ? each.label : null) : kind === "note" ? each.note : each.mark;
}

function remember() {
  attempt(() => sessionStorage.setItem(`hanet undo ${app.state.study}`, JSON.stringify(app.undone.slice(-100))));
}

export function change(kind, subject, value, more = {}) {
  const before = valueOf(kind, subject), last = app.undone.at(-1), time_s = kind === "landmark" ? landmark(subject)?.time_s : undefined;
  // Even what seems to change nothing is sent, since another tab may have made a change that has not shown here yet.
  const { key } = app.outbox.add({ kind, subject, value, reviewer: app.reviewer, ...more });
  if (before === value) return;
  if (kind === "note" && last?.kind === "note" && last.subject === subject && last.value === before) Object.assign(last, { key, value });
  else app.undone.push({ key, kind, subject, value, before, more: { ...more, time_s } });
  remember();
}

export function decide(decision) {
  const each = finding(app.selected);
  if (!each || app.screen !== "frame") return false;
  const grown = each.last_index > app.shownUntil && !(app.seen.has(each.last_index) && app.seen.has(each.peak_index));
  if (decision === "dismissed" && grown) {
    app.notice = `${nameOf(each.id)} has grown since you opened it, and is NOT dismissed. This is its latest flag.`;
    select(each.id, each.last_index);
    return false;
  }
  if (!each.added) change("decision", each.id, decision, { frame_index: each.peak_index, last_index: each.last_index });
  else if (decision !== "confirmed") change("added", each.peak_index, null);
  return true;
}

export function addFinding(frame, label) {
  const { index, time_s, score } = frame, id = ADDED + index;
  const place = { first_index: index, last_index: index, peak_index: index, first_time_s: time_s, last_time_s: time_s };
  if (!app.findings.has(id)) app.findings.set(id, { id, ...place, added: true, state: "removed", flags: 0, peak_score: score ?? 0, label, mark: null, note: "" });
  change("added", index, label);
  if (!app.listed.includes(id)) app.listed.push(id);
  Object.assign(app, { selected: id, shownUntil: index });
}

export function undo() {
  const last = app.undone.pop();
  if (!last) return;
  remember();
  const { key, kind, subject, value, before, more } = last;
  if (valueOf(kind, subject) !== value) app.notice = "That was not undone, since it has been changed again.";
  else app.outbox.add({ kind, subject, value: before, reviewer: app.reviewer, undoes: key, ...more });
  if (kind !== "landmark") select(kind === "added" ? subject + ADDED : subject);
}

export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1)), number = (name) => (/^\d+$/.test(given.get(name)) ? Number(given.get(name)) : null);
  const choice = (name, known, usual) => (Object.hasOwn(known, given.get(name)) ? given.get(name) : usual);
  app.order = choice("order", ORDERS, app.state.live ? "time" : "score");
  Object.assign(app, { mark: choice("mark", FILTERS, "all"), screen: choice("screen", SCREENS, "frame"), label: given.get("class") ?? "" });
  const wanted = app.findings.has(number("finding")) ? number("finding") : null;
  relist(wanted);
  select(wanted ?? (app.state.live || given.has("frame") ? null : app.listed[0] ?? null));
  if (number("frame") !== null && app.state.frames) showFrame(number("frame"));
}

// The token is in a cookie by now, and need not stay on the screen.
export function writeAddress() {
  const { order, mark, screen, label, selected, frame } = app;
  const parts = Object.entries({ order, mark, class: label || null, screen, finding: selected, frame }).filter(([, value]) => value !== null);
  const hash = `#${new URLSearchParams(parts)}`;
  if (!app.playing && (location.hash !== hash || location.search)) attempt(() => history.replaceState(null, "", location.pathname + hash));
}
