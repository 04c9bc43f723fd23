// A page starts as a fault, and looks normal only while fresh answers from the server say that frames are scored.
import { clockTime, counted } from "./html.js";

const FAULT_AFTER_S = 5;
const FAULTS = {
  source_lost: "SOURCE LOST", silent: "NO FRAMES", frozen: "PICTURE FROZEN", blank: "PICTURE BLANK",
  damaged: "PICTURE DAMAGED", engine: "ENGINE FAULT", not_recording: "NOT RECORDING",
  unfamiliar: "UNFAMILIAR FRAMES", screen: "SCREEN FAULT", flag_rate: "HIGH FLAG RATE", no_pictures: "PICTURES NOT STORED",
};
const REFUSALS = {
  401: ["TOKEN NEEDED", "The server no longer accepts this browser's token. Reload the page to give it."],
  403: ["ACCESS REFUSED", "The server does not answer under this host name."],
  404: ["NOT MONITORING: STUDY NOT SERVED", "The server no longer has this study. This tab stays with it, and keeps what is not saved."],
};

export const examined = (frame) => frame.status === "scored" || frame.status === "skipped";
// A tab that has watched a run must not look calm once the server shows it the stored study instead.
export const ended = (state) => Boolean(state?.live ? state.state !== "recording" : state?.watched);
const overdue = (state) => state.quiet_s > Math.max(FAULT_AFTER_S, 2 / state.start?.fps);
const lost = ({ counts }) => Object.entries(counts).reduce((sum, [status, count]) => sum + (examined({ status }) ? 0 : count), 0);

export const stale = (state, link) =>
  link.dead || ended(state) || overdue(state) || "source_lost" in state.faults || "frozen" in state.faults;

export function connectionTrouble(link) {
  if (link.refusal) return REFUSALS[link.refusal];
  if (!link.heard) return ["NOT CONNECTED", "The server does not answer. Nothing on this page is live."];
  const since = link.heard.toLocaleTimeString();
  return link.dead ? ["CONNECTION LOST", `The server has not answered since ${since}. Nothing on this page is live.`] : null;
}

// Every reason not to trust a quiet screen, as a headline and a sentence.
function troubles(state, link) {
  if (link.refusal === 404) return [connectionTrouble(link)];
  if (ended(state)) return [["RUN ENDED: NOT MONITORING", `No frame is being scored in this study. ${link.dead ? "The server does not answer. Marks wait in this browser until a ward or hanet review serves the study here." : "Its findings can still be marked."}`]];
  if (connectionTrouble(link)) return [connectionTrouble(link)];
  if (!state.live) return [];
  const found = Object.keys(FAULTS).filter((kind) => kind in state.faults).map((kind) => [FAULTS[kind], state.faults[kind]]);
  const { frame } = state;
  if (!frame) found.push(["WAITING FOR FRAMES", "no frame has been scored yet"]);
  else if (overdue(state)) found.push(["NOT SCORING", "the last result is more than 5 s old"]);
  else if (!examined(frame)) found.push(["FRAME NOT SCORED", `${frame.status}: ${frame.reason}`]);
  else if (frame.latency_ms > 1000 * FAULT_AFTER_S) found.push(["RUNNING BEHIND", "results come more than 5 s after their frames"]);
  else if (frame.unfamiliar && !state.open && !state.faults.unfamiliar) found.push(["UNFAMILIAR FRAME", `${frame.unfamiliar}: a low score shows nothing`]);
  return found;
}

export const openFlag = (state, link) => state?.live && !link.dead && !ended(state) && state.open;

// The look, the headline and the detail.
export function banner(state, link) {
  const found = troubles(state, link);
  const open = openFlag(state, link);
  const flag = open ? [open, ...(state.also_open ?? [])].map((each) => `▲ ${each.label.toUpperCase()} FLAG: finding ${each.id}`).join(" ") : "";
  if (found.length) return ["fault", `⚠ ${found[0][0]}${flag && " " + flag}`, [...new Set(found.map(([, words]) => words))].join("; ")];
  if (open) return ["flag", flag, `peak score ${open.peak_score.toFixed(2)}, since ${clockTime(open.first_time_s)}${state.frame.flagged ? "" : ". The live frame is not flagged"}`];
  const gaps = state.gaps ? `${counted(state.gaps, "gap")} in what was examined: see Details. ` : "";
  if (!state.confirmed) return ["fault", "⚠ PATIENT NOT CONFIRMED", `${gaps}${state.live ? "Frames are being scored. " : ""}Say whose this study is.`];
  if (state.live) return ["normal", "✓ Scoring, no flag", gaps];
  const unfamiliar = state.unfamiliar ? `${counted(state.unfamiliar, "frame")} unfamiliar to the model. ` : "";
  const standing = { interrupted: "INTERRUPTED study", recording: "A study that is still being recorded" }[state.state];
  return ["still", standing ?? "Review", gaps + unfamiliar + (standing ? "It does not cover the whole examination." : "")];
}

function thresholds(start) {
  const each = Object.entries(start.thresholds ?? {}).map(([name, value]) => `${name} ${value.toPrecision(2)}`);
  return each.length > 1 ? `thresholds ${each.join(", ")}` : `threshold ${start.threshold.toPrecision(2)}`;
}

// Each cell's name, its value, and whether that is bad.
export function health(state, link) {
  const { start, faults, counts, latency_ms: latency } = state, unknown = link.dead || ended(state);
  const sourceFault = ["source_lost", "silent", "frozen", "blank", "damaged"].find((kind) => kind in faults);
  const late = latency > 1000 / start?.fps, skipped = counts.skipped ?? 0;
  return [
    start && [`${start.backend} ${start.precision.toUpperCase()}, ${thresholds(start)}`, state.warnings.join("; ") || "no warnings", state.warnings.length],
    ...(state.live ? [
      [`Source: ${start?.source.join(", ") ?? ""}`, unknown ? "unknown" : FAULTS[sourceFault] ?? (state.frame ? "receiving" : "waiting"), unknown || sourceFault],
      ["Latency", unknown || latency === null ? "unknown" : `${Math.round(latency)} ms${late ? ", late" : ""}`, unknown || late],
      ["Recording", unknown ? "unknown" : faults.not_recording ? "NOT RECORDING" : "yes", unknown || faults.not_recording],
    ] : []),
    ["Scored", counts.scored ?? 0],
    ["Not scored", `${lost(state) + skipped}${skipped ? ` (${skipped} skipped)` : ""}`, lost(state)],
    ["Unfamiliar", start?.profile || state.unfamiliar ? state.unfamiliar : "not checked", state.unfamiliar],
    state.outside_mask !== null && ["Outside the mask", `${Math.round(100 * state.outside_mask)}%`, state.outside_mask > 0.1],
    state.budgets.length > 0 && ["Pictures", "budget reached", true],
  ].filter(Boolean);
}
