// The study as this reader has left it, whether or not the server has that yet.
import { attempt, clockTime } from "./html.js";

export const LANDMARKS = ["gastric", "duodenal", "caecal"];
export const ORDERS = {
  score: (a, b) => b.peak_score - a.peak_score || a.first_index - b.first_index,
  time: (a, b) => a.first_index - b.first_index,
  newest: (a, b) => b.first_index - a.first_index,
};
export const FILTERS = {
  all: () => true,
  unmarked: (finding) => !finding.mark,
  confirmed: (finding) => finding.mark === "confirmed",
  dismissed: (finding) => finding.mark === "dismissed",
};

export const app = {
  state: null, outbox: null, findings: new Map(),
  order: "score", mark: "all", label: "", listed: [],
  top: null, // The top 100 in groups of near-duplicates, once they are laid out.
  seen: new Set(), // The flagged frames that have been on the screen.
  speed: 5, outline: true, wide: false, draft: null,
  reviewer: attempt(() => localStorage.getItem("hanet reviewer")) ?? "",
  now: () => performance.now(),
  draw: () => {},
};
export const redraw = () => app.draw();
export const addedAt = (index) => `frame-${index}`;

export function finding(id) {
  const stored = app.findings.get(id), { subjects } = app.outbox, frame = stored?.origin === "reader" ? stored.peak_index : null;
  if (!stored || !(subjects.has(id) || subjects.has(frame))) return stored;
  const [decision, note, added] = [["decision", id], ["note", id], ["added", frame]].map((about) => app.outbox.latest(...about));
  return {
    ...stored,
    ...(decision && { mark: decision.value, mark_lapsed: false }),
    ...(note && { note: note.value }),
    ...(added && { mark: added.value && "confirmed", state: added.value ? "closed" : "removed", label: added.value ?? "" }),
  };
}

export const exists = (id) => app.findings.has(id) && finding(id).state !== "removed";
export const everyFinding = () => [...app.findings.keys()].map(finding).filter((each) => each.state !== "removed");
export const listed = () => app.listed.filter(exists);
export const matches = (each) => FILTERS[app.mark](each) && (!app.label || each.label === app.label);
export const within = (each, index) => Boolean(each) && each.first_index <= index && index <= each.last_index;
export const findingAt = (index) => everyFinding().find((each) => within(each, index));
export const nameOf = (id) => (app.findings.get(id)?.origin === "reader" ? `Added at frame ${app.findings.get(id).peak_index}` : `Finding ${id}`);
export const conclusion = () => app.outbox.latest("conclusion", "study")?.value ?? app.state.conclusion;

// The first and last frame of a finding's filmstrip.
export const reach = ({ first_index, last_index }) =>
  [Math.max(first_index - app.state.context, 0), Math.min(last_index + app.state.context, app.state.frames - 1)];

// It rests on nothing that must be fetched, so an outage cannot lower it.
export function unseen(each) {
  let count = each.flags;
  for (let index = each.first_index; index <= each.last_index; index++) count -= app.seen.has(index);
  return Math.max(count, 0);
}

export function landmark(name) {
  const own = app.outbox.latest("landmark", name);
  return own ? (own.value === null ? null : { index: own.value, time_s: own.time_s }) : app.state.landmarks[name] ?? null;
}

// Another landmark that would be on the wrong side of this one.
export function clash(name, index) {
  const side = (other) => LANDMARKS.indexOf(other) - LANDMARKS.indexOf(name);
  return LANDMARKS.find((other) => other !== name && landmark(other) && side(other) * (landmark(other).index - index) <= 0);
}

export function transit() {
  if (LANDMARKS.some((name) => landmark(name) && clash(name, landmark(name).index))) return "The landmarks are OUT OF ORDER, so there is no transit time.";
  const [gastric, duodenal, caecal] = LANDMARKS.map(landmark), time = (from, to) => (from && to ? clockTime(to.time_s - from.time_s) : "not known");
  return `Gastric transit: ${time(gastric, duodenal)}. Small-bowel transit: ${time(duodenal, caecal)}.`;
}

export function relist(keep = null) {
  app.listed = everyFinding().filter((each) => matches(each) || each.id === keep).sort(ORDERS[app.order]).map((each) => each.id);
  app.top = null;
}

// A new finding joins the list's newest end, and no other changes its place.
export function take(changed) {
  const known = new Set(changed.length ? app.listed : []);
  for (const each of changed) {
    app.findings.set(each.id, each);
    if (!known.has(each.id) && matches(finding(each.id))) app.listed[app.order === "newest" ? "unshift" : "push"](each.id);
  }
}
