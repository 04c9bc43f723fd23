// What a reader can change, when that is allowed, and how it is taken back. It knows nothing of the browser.
import { clockTime } from "./html.js";
import { browse, choose, dropRemoved, move, openScreen, place, say } from "./place.js";
import { addedAt, app, clash, conclusion, exists, finding, findingAt, landmark, nameOf, take, transit, within } from "./station.js";

export const LOOK_MS = 250; // Nobody sees a picture and answers it sooner.
export const acts = { done: [], undone: [] };

function valueOf(kind, subject) {
  if (kind === "landmark") return landmark(subject)?.index ?? null;
  if (kind === "added") return exists(addedAt(subject)) ? finding(addedAt(subject)).label : null;
  return kind === "conclusion" ? conclusion() : finding(subject)[kind === "note" ? "note" : "mark"];
}

export function described({ kind, subject, value }) {
  if (kind === "landmark") return `${value === null ? "clearing" : "setting"} the first ${subject} frame`;
  if (kind === "added") return `${value ? "adding" : "removing"} the finding at frame ${subject}`;
  if (kind === "conclusion") return "writing the conclusion";
  if (kind === "note") return `writing the note (${nameOf(subject).toLowerCase()})`;
  return `${{ confirmed: "confirming", dismissed: "dismissing" }[value] ?? "clearing the mark of"} finding ${subject}`;
}

// Undo then answers for this press, and does not take back an earlier one in its place.
function changedNothing(text) {
  if (text) say(text, "bad");
  if (acts.done.at(-1)?.kind) acts.done.push({});
}

export function change(kind, subject, value, more = {}) {
  const before = valueOf(kind, subject), last = acts.done.at(-1), was = kind === "landmark" ? { time_s: landmark(subject)?.time_s } : more;
  // Even what seems to change nothing is sent, since another tab may have made a change that has not shown here yet.
  const { key } = app.outbox.add({ kind, subject, value, reviewer: app.reviewer, ...more }), act = { key, kind, subject, value, before, more, was };
  if (before === value) return changedNothing();
  const goesOn = ["note", "conclusion"].includes(kind) && last?.kind === kind && last.subject === subject && last.value === before;
  Object.assign(acts, { done: goesOn ? acts.done.with(-1, { ...last, key, value }) : [...acts.done.slice(-99), act], undone: [] });
  place.said = null;
  dropRemoved();
}

// Why the selected finding cannot be decided now. Where another frame would help, it is shown.
function obstacle(each, decision, byKey) {
  const other = !within(each, place.frame) && findingAt(place.frame);
  if (place.drawn !== place.frame) return "its picture is not on the screen";
  if (other || place.shownAt === null) return choose(each.id), `the frame was ${other ? `another finding's` : "not one of its flags"}. This is its key frame`;
  if (byKey && app.now() - place.shownAt < LOOK_MS) return "it had only just appeared";
  const grown = each.last_index > place.shownUntil && !(app.seen.has(each.last_index) && app.seen.has(each.peak_index));
  if (grown && decision === "dismissed") return choose(each.id, each.last_index), "it has grown since you opened it. This is its latest flag";
}

// By key, it goes on to the next finding, unless the reader is browsing the recording.
export function decide(decision, byKey = false) {
  const each = finding(place.selected), outcome = decision ?? "cleared";
  if (!each || place.screen !== "frame") return changedNothing(`Nothing was ${outcome}: no finding is selected and on the screen.`);
  const reason = obstacle(each, decision, byKey);
  if (reason) return changedNothing(`${nameOf(each.id)} is NOT ${outcome}: ${reason}.`);
  const removed = each.origin === "reader" && decision !== "confirmed", goOn = byKey && place.chosen && !removed;
  if (each.origin === "model") change("decision", each.id, decision, { frame_index: each.peak_index, last_index: each.last_index });
  else change("added", each.peak_index, removed ? null : each.label);
  const text = `${nameOf(each.id)} ${each.mark === decision ? "was already" : "is"} ${removed ? "removed" : outcome}.`;
  if (byKey) place.shownAt = app.now();
  if (goOn && !move(1)) say(`${text} ${place.said.text}`);
  else if (byKey || removed) say(text);
}

export function addFinding({ index, time_s, score }, label) {
  if (place.drawn !== index) return changedNothing("No finding was added: the frame's picture is not on the screen.");
  const id = addedAt(index), at = { first_index: index, last_index: index, peak_index: index, first_time_s: time_s, last_time_s: time_s };
  if (!app.findings.has(id)) app.findings.set(id, { id, ...at, origin: "reader", state: "removed", flags: 0, peak_score: score ?? 0, label, mark: null, note: "" });
  change("added", index, label);
  take([app.findings.get(id)]);
  browse(index, id);
}

// With no frame, it is cleared.
export function setLandmark(name, frame) {
  const other = frame && clash(name, frame.index);
  place.menu = false;
  if (other) return changedNothing(`NOT set: the first ${name} frame cannot be here, since the first ${other} frame is at ${clockTime(landmark(other).time_s)}. Move or clear that one.`);
  change("landmark", name, frame?.index ?? null, { time_s: frame?.time_s });
  say(`The first ${name} frame is ${frame ? `at ${clockTime(frame.time_s)}` : "cleared"}. ${transit()}`);
}

function visit({ kind, subject, value, before }) {
  openScreen(kind === "conclusion" ? kind : "frame");
  if (kind === "landmark") browse(landmark(subject)?.index ?? value ?? before);
  else if (kind === "added") browse(subject, exists(addedAt(subject)) ? addedAt(subject) : null);
  else if (exists(subject)) choose(subject);
}

function retrace(act, from, to, more, word) {
  const { key, kind, subject } = act, unchanged = valueOf(kind, subject) === from;
  if (unchanged) act = { ...act, key: app.outbox.add({ kind, subject, value: to, reviewer: app.reviewer, undoes: key, ...more }).key };
  dropRemoved();
  visit(act);
  say(unchanged ? `${word}: ${described(act)}.` : `NOT ${word.toLowerCase()}: ${described(act)}. It has been changed again.`, unchanged ? "undone" : "bad");
  return unchanged ? [act] : [];
}

export function undo() {
  const act = acts.done.pop(), earlier = acts.done.at(-1);
  if (act?.kind) acts.undone.push(...retrace(act, act.value, act.before, act.was, "Undone"));
  else say(earlier ? `Your last press changed nothing. Undo again to take back ${described(earlier)}.` : "There is nothing to undo.", "undone");
}

export function redo() {
  const act = acts.undone.pop();
  if (act) acts.done.push(...retrace(act, act.before, act.value, act.more, "Redone"));
  else say("There is nothing to redo.");
}
