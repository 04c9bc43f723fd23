// The page starts as a fault, and looks normal only while fresh answers from the server say that frames are scored.
import { Findings, byId, clockTime, setPicture, setText } from "./findings.js";

const DEAD_AFTER_MS = 3000, FAULT_AFTER_S = 5;
const FAULTS = {
  source_lost: "SOURCE LOST", silent: "NO FRAMES", frozen: "PICTURE FROZEN", blank: "PICTURE BLANK",
  damaged: "PICTURE DAMAGED", engine: "ENGINE FAULT", not_recording: "NOT RECORDING",
  unfamiliar: "UNFAMILIAR FRAMES", flag_rate: "HIGH FLAG RATE",
};
let state = null, heard = -Infinity, findings = null, audio = null, alarmed = -Infinity;

const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
const dead = () => performance.now() - heard > DEAD_AFTER_MS;
const examined = (frame) => frame.status === "scored" || frame.status === "skipped";
const unscored = () => Object.entries(state.counts).reduce((sum, [status, count]) => sum + (examined({ status }) ? 0 : count), 0);
const openFinding = () => [...findings.all.values()].findLast((finding) => finding.state === "open");
const ended = () => state?.live && state.state !== "recording";

// Every reason not to trust a quiet screen, as a headline and a sentence.
function troubles() {
  if (ended()) return [["RUN ENDED: NOT MONITORING", "No frame is being scored. Mark the findings with hanet review."]];
  if (!state) return [["NOT CONNECTED", "The server does not answer. Nothing on this page is live."]];
  if (dead()) {
    const since = new Date(Date.now() - (performance.now() - heard)).toLocaleTimeString();
    return [["CONNECTION LOST", `The server has not answered since ${since}. ${state.live ? "Nothing on this page is live." : "Marks cannot be saved."}`]];
  }
  if (!state.live) return [];
  const found = Object.keys(FAULTS).filter((kind) => kind in state.faults).map((kind) => [FAULTS[kind], state.faults[kind]]);
  const { frame, start } = state;
  if (!frame) found.push(["WAITING FOR FRAMES", "no frame has been scored yet"]);
  else if (state.quiet_s > Math.max(FAULT_AFTER_S, 2 / start.fps)) found.push(["NOT SCORING", "the last result is more than 5 s old"]);
  else if (!examined(frame)) found.push(["FRAME NOT SCORED", `${frame.status}: ${frame.reason}`]);
  else if (frame.latency_ms > 1000 * FAULT_AFTER_S) found.push(["RUNNING BEHIND", "results come more than 5 s after their frames"]);
  else if (frame.unfamiliar && !openFinding() && !state.faults.unfamiliar) found.push(["UNFAMILIAR FRAME", `${frame.unfamiliar}: a low score shows nothing`]);
  return found;
}

function banner() {
  const found = troubles();
  const open = state?.live && !dead() && !ended() && openFinding();
  const flag = open ? `▲ ${open.label.toUpperCase()} FLAG: finding ${open.id}` : "";
  if (found.length) return ["fault", `⚠ ${found[0][0]}${flag && " " + flag}`, [...new Set(found.map(([, words]) => words))].join("; ")];
  if (open) return ["flag", flag, `peak score ${open.peak_score.toFixed(2)}, since ${clockTime(open.first_time_s)}`];
  if (state.live) return ["normal", "✓ Scoring, no flag", unscored() ? `${unscored()} earlier frames were not scored` : ""];
  const unfamiliar = state.unfamiliar ? `${state.unfamiliar} frames were unfamiliar to the model. ` : "";
  const standing = { interrupted: "INTERRUPTED study", recording: "A study that is still being recorded" }[state.state];
  const gaps = state.gaps ? `Gaps in its coverage: ${state.gaps}. The report lists them.` : "";
  return ["still", standing ?? "Review", unfamiliar + (gaps || (standing ? "It does not cover the whole examination." : ""))];
}

function health() {
  const { start, faults, counts, latency_ms: latency } = state, stale = dead() || ended();
  const sourceFault = ["source_lost", "silent", "frozen", "blank", "damaged"].find((kind) => kind in faults);
  const cells = !state.live ? [["Frames scored", String(counts.scored ?? 0)], ["Not scored", String(unscored()), unscored() > 0]] : [
    [`Source: ${start?.source.join(", ") ?? ""}`, stale ? "unknown" : FAULTS[sourceFault] ?? (state.frame ? "receiving" : "waiting"), stale || sourceFault],
    ["Latency", stale || latency === null ? "unknown" : `${Math.round(latency)} ms${latency > 1000 / start.fps ? ", late" : ""}`, stale || latency > 1000 / start?.fps],
    ["Dropped", String(counts.dropped ?? 0), counts.dropped > 0],
    ["Not scored, in all", String(unscored()), unscored() > 0],
    ["Recording", stale ? "unknown" : faults.not_recording ? "NOT RECORDING" : "yes", stale || faults.not_recording],
  ];
  cells.push(["Unfamiliar", start?.profile || state.unfamiliar ? String(state.unfamiliar) : "not checked", state.unfamiliar > 0]);
  if (start) cells.push([`${start.backend} ${start.precision.toUpperCase()}, threshold ${start.threshold.toFixed(2)}`, state.warnings.join("; ") || "no warnings", state.warnings.length]);
  const strip = byId("health");
  while (strip.children.length < cells.length) strip.appendChild(document.createElement("div")).innerHTML = "<dt></dt><dd></dd>";
  cells.forEach(([name, value, bad], place) => {
    const cell = strip.children[place];
    cell.className = bad ? "bad" : "";
    setText(cell.firstChild, name);
    setText(cell.lastChild, (bad ? "⚠ " : "") + value);
  });
}

function beep(...pitches) {
  pitches.forEach((frequency, place) => {
    if (!audio) return;
    const tone = new OscillatorNode(audio, { frequency }), at = audio.currentTime + 0.2 * place;
    tone.connect(new GainNode(audio, { gain: 0.25 })).connect(audio.destination);
    tone.start(at);
    tone.stop(at + 0.15);
  });
}

function showStatus() {
  const [look, headline, detail] = banner();
  document.body.dataset.look = look;
  setText(byId("headline"), headline);
  setText(byId("detail"), detail);
  if (document.title !== headline) document.title = headline;
  if (!state) return;
  health();
  setText(byId("waiting"), findings.unmarked ? `${findings.unmarked} to review` : "");
  if (!state.live) return;
  const stale = dead() || ended() || state.quiet_s > Math.max(FAULT_AFTER_S, 2 / state.start?.fps) || ["source_lost", "frozen"].some((kind) => kind in state.faults);
  setText(byId("veil"), stale ? "NOT LIVE" : state.frame && !examined(state.frame) ? "NOT SCORED" : "");
  if ((stale || Object.keys(state.faults).length) && !ended() && performance.now() - alarmed > 10000) {
    alarmed = performance.now();
    beep(330, 262, 196);
  }
}

function showFinding(finding, pictures) {
  if (state.live) return;
  setPicture(byId("picture"), pictures.key);
  setPicture(byId("heat"), pictures.heat);
  setText(byId("caption"), `Finding ${finding.id} (${finding.label}), frame ${finding.peak_index}, score ${finding.peak_score.toFixed(2)}`);
  const around = Object.entries(pictures.around ?? {}).sort(([a], [b]) => a - b).map(([offset, src]) => {
    const figure = document.createElement("figure"), alt = `${Math.abs(offset)} ${offset < 0 ? "before" : "after"}`;
    figure.append(Object.assign(new Image(), { src, alt: `The frame ${alt}` }), alt);
    return figure;
  });
  byId("around").replaceChildren(...around);
}

function show(next) {
  if (state && (state.study !== next.study || state.live !== next.live)) return location.reload();
  const first = !state;
  [state, heard] = [next, performance.now()];
  if (first) {
    findings = new Findings(state.study, showFinding);
    document.body.classList.toggle("review", !state.live);
    byId("order").value = state.live ? "newest" : "score";
    byId("sound-switch").hidden = !state.live;
    setText(byId("title"), state.title ? `The whole study: ${state.title}` : "The whole study");
  }
  if (!first && state.findings.some((finding) => !findings.all.has(finding.id))) beep(880, 1175);
  findings.update(state.findings);
  byId("whole").innerHTML = state.whole;
  byId("recent").innerHTML = state.recent ?? "";
  byId("recent-box").hidden = !state.recent;
  if (state.frame) {
    const { time_s, index, name, score, status } = state.frame;
    setPicture(byId("picture"), state.picture);
    setPicture(byId("heat"), state.heat);
    setText(byId("caption"), `${clockTime(time_s)}, ${name ?? `frame ${index}`}, ${score === null ? status : `score ${score.toFixed(2)}`}`);
  }
  if (first && !state.live) findings.move(1);
}

byId("heat-switch").onclick = ({ target }) => setText(target, `Heat map: ${document.body.classList.toggle("plain") ? "off" : "on"}`);
byId("sound-switch").onclick = ({ target }) => {
  audio?.close();
  audio = audio ? null : new AudioContext();
  setText(target, `Sound: ${audio ? "on" : "off"}`);
  beep(660);
};
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches(".note")) return;
  const action = {
    h: () => byId("heat-switch").click(),
    s: () => byId("sound-switch").click(),
    j: () => findings?.move(1),
    k: () => findings?.move(-1),
    c: () => event.repeat || findings?.decide("confirmed"),
    d: () => event.repeat || findings?.decide("dismissed"),
  }[event.key.toLowerCase()];
  if (action) event.preventDefault();
  action?.();
});
history.replaceState(null, "", location.pathname); // The token is in a cookie now, and need not stay on the screen.
setInterval(showStatus, 250);

for (;;) {
  try {
    const query = state ? `?boot=${state.boot}&since=${state.version}` : "";
    const answer = await fetch(`state${query}`, { signal: AbortSignal.timeout(DEAD_AFTER_MS) });
    show(await answer.json());
  } catch {
    heard = Math.min(heard, performance.now() - DEAD_AFTER_MS + 1000); // Two failures in a row are a dead server.
    await pause(400);
  }
  showStatus();
  await pause(100); // However fast frames come, the page costs no more than this.
}
