// The reading station: the live page and the review page are this one.
import { Connection } from "./connection.js";
import { Decision } from "./decision.js";
import { Details } from "./details.js";
import { Grid, List, forgetGrid, prepareGrid, revealSelection } from "./findings.js";
import { forgetMissing, preloadKeyFrames } from "./frames.js";
import { attempt, counted, html, randomKey, render } from "./html.js";
import { Outbox } from "./outbox.js";
import { PatientForm, named } from "./patient.js";
import { SiteLinks, Warnings, announceNewFindings } from "./site.js";
import { alarm, announce, soundLabel, switchSound } from "./sound.js";
import { SCREENS, app, decide, everyFinding, move, nameOf, readAddress, redraw, select, take, undo, writeAddress } from "./station.js";
import { banner, ended, health, stale } from "./status.js";
import { Timelines } from "./timeline.js";
import { Viewer, fillScreen, play, step } from "./viewer.js";
import { pan, zoom } from "./zoom.js";

const link = new Connection(), tab = randomKey(), root = document.getElementById("station");
const NO_NOTE = "Select a finding before you write a note. Keys do nothing until Enter or Escape.";
let byPointer = false;
const typing = () => document.activeElement.matches("input, select");

function Saving() {
  const { waiting, refused, cause } = app.outbox, [first] = refused;
  const rejected = first && `${counted(refused.length, "change")} NOT saved. ${first.kind === "landmark" ? first.subject : nameOf(first.subject)}: ${first.reason}`;
  const problem = rejected || (cause && waiting.length ? `${counted(waiting.length, "change")} NOT saved yet, since ${cause}. Still trying.` : app.notice);
  const clear = () => (first ? refused.shift() : (app.notice = ""));
  return html`<p id="saving" class=${problem ? "bad" : ""}>
    <span id="title">${named(app.state)}</span>
    <span id="problem" role="alert" title=${problem}>${problem}</span>
    ${(first || problem === app.notice) && problem ? html`<button onClick=${clear}>OK</button>` : !problem && html`<span id="saved">${waiting.length ? "Saving…" : "All marks saved"}</span>`}
  </p>`;
}

function Station({ headline, detail }) {
  const { state, screen } = app, unmarked = state ? everyFinding().filter((each) => !each.mark) : [];
  const toReview = () => (select((state.live ? unmarked.at(-1).id : app.listed.find((id) => unmarked.some((each) => each.id === id))) ?? unmarked[0].id), (app.screen = "frame"));
  return html`
    <header id="banner">
      <div role="alert"><h1 id="headline">${headline}</h1><p id="detail" title=${detail}>${detail}</p></div>
      ${unmarked.length > 0 && html`<button id="waiting" onClick=${toReview}>${unmarked.length} to review</button>`}
    </header>
    ${state && html`
      <${Warnings} warnings=${state.site.warnings} />
      <${SiteLinks} site=${state.site} studies="../" own=${state} />
      ${!state.confirmed && html`<${PatientForm} study=${state} address="" />`}
      <dl id="health" aria-label="Health" tabindex="0">${health(state, link).map(([name, value, bad]) => html`
        <div class=${bad ? "bad" : ""} title="${name}: ${value}"><dt>${name}</dt><dd>${bad ? "⚠ " : ""}${value}</dd></div>`)}
      </dl>
      <${Saving} />
      <main class="${screen} ${app.wide ? "wide" : ""}">
        <nav class="controls">
          ${Object.entries(SCREENS).map(([name, text]) => html`<button id="to-${name}" aria-pressed=${screen === name} onClick=${() => (app.screen = name)}>${text}</button>`)}
          ${(state.live || state.site.beds) && html`<button id="sound-switch" onClick=${switchSound}>${soundLabel()}</button>`}
        </nav>
        ${screen === "top" ? html`<${Grid} />` : screen === "details" ? html`<${Details} link=${link} />` : html`<${Viewer} link=${link} />`}
        <${List} />
        ${screen === "frame" && html`<${Decision} />`}
        <${Timelines} />
      </main>`}
    <footer>A research and engineering tool, not a certified medical device.</footer>`;
}

app.draw = () => {
  const { state } = app, [look, headline, detail] = banner(state, link);
  const title = state ? `${{ fault: "⚠ ", flag: "▲ " }[look] ?? ""}${named(state)}: ${headline.replace(/^[⚠▲] /, "")}` : headline;
  document.body.dataset.look = look;
  if (document.title !== title) document.title = title;
  if (app.screen !== "top") forgetGrid();
  if (app.screen === "list" && matchMedia("(min-width: 50rem)").matches) app.screen = "frame"; // There the list is always shown.
  if (state) preloadKeyFrames();
  root.classList.toggle("filled", app.wide && app.screen === "frame");
  render(html`<${Station} headline=${headline} detail=${detail} />`, root);
  if (!state) return;
  revealSelection();
  writeAddress();
  if (state.live && !ended(state) && (stale(state, link) || Object.keys(state.faults).length)) alarm();
};

function show(next, afterOutage) {
  const before = app.state;
  app.state = Object.assign(next, { watched: before?.live || before?.watched });
  announceNewFindings(before?.site.beds, next.site.beds, next.study);
  app.outbox ??= new Outbox(next.study, redraw);
  app.outbox.heard(next, afterOutage);
  if (afterOutage) forgetMissing();
  if (before && next.live && next.findings.some((each) => !app.findings.has(each.id))) announce();
  if (before && ended(next) && !ended(before)) alarm(true);
  take(next.findings);
  if (before) return;
  app.undone = attempt(() => JSON.parse(sessionStorage.getItem(`hanet undo ${next.study}`))) ?? [];
  if (app.outbox.stranded) app.notice = `${counted(app.outbox.stranded, "change")} to another study NOT saved. Open that study here again.`;
  readAddress();
  if (!next.live) setTimeout(prepareGrid, 1000);
}

function startNote() {
  root.querySelector(".note")?.focus();
  if (!typing()) app.notice = NO_NOTE;
}

const markAndGoOn = (decision) => () => decide(decision) && move(1);
const HELD = {
  j: () => move(1), k: () => move(-1), arrowright: () => step(1), arrowleft: () => step(-1),
  "+": () => zoom(1.5), "=": () => zoom(1.5), "-": () => zoom(1 / 1.5), 0: () => zoom(0),
};
const PRESSED = {
  c: markAndGoOn("confirmed"), d: markAndGoOn("dismissed"), u: undo, n: startNote, " ": play,
  h: () => (app.outline = !app.outline), s: switchSound, f: fillScreen, l: () => app.state.live && select(null),
  t: () => (app.screen = app.screen === "top" ? "frame" : "top"),
};
const PANS = { arrowright: [-0.1, 0], arrowleft: [0.1, 0], arrowdown: [0, -0.1], arrowup: [0, 0.1] };

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  byPointer = false;
  if (!app.state || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  if (app.notice === NO_NOTE) return ["enter", "escape"].includes(key) && (app.notice = "");
  if (key === " " && event.target.matches("button")) return;
  const action = event.shiftKey && key in PANS ? () => pan(...PANS[key]) : HELD[key] ?? PRESSED[key];
  if (!action) return;
  event.preventDefault();
  if (document.activeElement.matches("#decision button")) document.activeElement.blur(); // Or Enter would mark the next finding.
  if (!(event.repeat && key in PRESSED)) action();
  redraw();
});
addEventListener("pointerdown", () => (byPointer = true));
// Handlers only change `app`. A control that was worked by mouse gives the keys back.
for (const [kind, control] of [["click", "button"], ["change", "select"]]) {
  addEventListener(kind, ({ target }) => {
    if (byPointer) target.closest(control)?.blur();
    redraw();
  });
}
addEventListener("hashchange", () => app.state && (readAddress(), redraw()));
addEventListener("fullscreenchange", () => (app.wide = Boolean(document.fullscreenElement)));
addEventListener("beforeunload", (event) => app.outbox?.waiting.length && !attempt(() => localStorage.length) && event.preventDefault());

root.replaceChildren();
setInterval(redraw, 250);
link.follow(() => `state?tab=${tab}${app.state ? `&boot=${app.state.boot}&since=${app.state.version}` : ""}`, show, redraw);
