// In words: what was not examined, the selected finding's history, who is reading, and the keys.
import { attempt, clockTime, counted, html } from "./html.js";
import { PatientForm } from "./patient.js";
import { place } from "./place.js";
import { app, finding, nameOf, redraw } from "./station.js";
import { banner, health } from "./status.js";

const KEYS = [
  ["J, K", "the next or the previous finding"], ["C, D", "confirm or dismiss it, and go on"], ["U, Shift and U", "undo, redo"], ["N", "write a note; Enter or Escape leaves it"],
  ["← →", "step through the frames"], ["Space", "play"], ["Escape", "leave the finding"], ["+, -, 0", "zoom in, out, and back"], ["Shift and arrows", "pan"],
  ["H, F, S", "heat map, fill the screen, sound"], ["T, L", "the top 100, the live frame"],
];
const LEGEND = { quiet: "score", flag: "flag", skipped: "skipped", unfamiliar: "unfamiliar", unscored: "NOT SCORED" };
let past = { about: null, changes: [] };

async function loadHistory(about) {
  const own = (past = { about, changes: past.about?.id === about.id ? past.changes : [] });
  own.changes = await fetch(`findings/${about.id}/history`).then((answer) => answer.json()).catch(() => []);
  redraw();
}

function gapInWords({ kind, reason, from_s, to_s, frames, length_known }) {
  const what = frames ? `${counted(frames, "frame")} ${kind}` : kind.replace("_", " ");
  return `From ${clockTime(from_s)}${!length_known ? ", of unknown length" : to_s === null ? " until now" : ` to ${clockTime(to_s)}`}, ${what}: ${reason}.`;
}

function changeInWords({ kind, value, reviewer, utc, undoes }) {
  const what = kind === "note" ? `wrote "${value}"` : kind === "added" ? (value ? "added it" : "removed it") : value ? `${value} it` : "cleared its mark";
  return `${new Date(utc).toLocaleString()}: ${reviewer || "an unnamed reader"} ${what}${undoes ? ", by undoing" : ""}.`;
}

export function Details({ link }) {
  const { state } = app, stored = app.findings.get(place.selected), [, headline, detail] = banner(state, link);
  if (stored && past.about !== stored) loadHistory(stored);
  const rename = ({ target }) => attempt(() => localStorage.setItem("hanet reviewer", (app.reviewer = target.value)));
  const lines = (texts) => html`<ul>${texts.filter(Boolean).map((text) => html`<li>${text}</li>`)}</ul>`;
  return html`<section id="details">
    <p class="controls"><label>Reader's name, stored with each mark <input aria-label="Reader's name" maxlength="100" value=${app.reviewer} onInput=${rename} /></label></p>
    <h2>Coverage</h2>
    ${lines([
      detail && `${headline}: ${detail}`,
      `${Object.entries(state.counts).map(([status, count]) => `${count} ${status}`).join(", ") || "No frames yet"}. A frame that was not scored is not a normal frame.`,
      state.outside_mask !== null && `${Math.round(100 * state.outside_mask)}% of the lit field lies outside the mask, and is never examined.`,
      state.warnings.length && `Warnings: ${state.warnings.join("; ")}.`,
      ...state.budgets.map((budget) => `Pictures: ${budget}.`),
      state.recording?.problem,
      state.gaps_unlisted && `The report lists ${counted(state.gaps_unlisted, "earlier gap")}.`,
      ...state.gap_list.map(gapInWords),
    ])}
    <p class="legend">On the timeline: ${Object.entries(LEGEND).map(([kind, text]) => html`<span><i class=${kind} />${text}</span> `)}</p>
    <h2>Health</h2>
    ${lines([...health(state, link).map(([name, value]) => `${name}: ${value}`), ...state.fault_list.map(gapInWords)])}
    ${stored && (stored.note || past.changes.length > 0) && html`<h2>${nameOf(stored.id)}</h2>${lines([finding(stored.id).note && `Note: ${finding(stored.id).note}`, ...past.changes.map(changeInWords)])}`}
    ${state.confirmed && html`<h2>Correct the patient</h2><${PatientForm} study=${state} address="" />`}
    <h2>Keys</h2>
    <table>${KEYS.map(([keys, does]) => html`<tr><th>${keys}</th><td>${does}</td></tr>`)}</table>
  </section>`;
}
