// The reading station: the live page and the review page are this one.
import { remember, restore, travel, writeAddress } from "./address.js";
import { Conclusion } from "./conclusion.js";
import { Connection } from "./connection.js";
import { Decision, Messages } from "./decision.js";
import { Details } from "./details.js";
import { Grid, List, groupTop, keepGrid, revealSelection } from "./findings.js";
import { Thumbnail, forgetMissing, preloadKeyFrames } from "./frames.js";
import { attempt, counted, html, randomKey, render } from "./html.js";
import { press, rest, settle } from "./keys.js";
import { Outbox } from "./outbox.js";
import { PatientForm, named } from "./patient.js";
import { SCREENS, dropRemoved, openFinding, openScreen, place, say } from "./place.js";
import { SiteLinks, Warnings, announceNewFindings } from "./site.js";
import { alarm, announce, soundLabel, switchSound } from "./sound.js";
import { app, everyFinding, finding, listed, redraw, take } from "./station.js";
import { banner, ended, health, openFlag, stale } from "./status.js";
import { Timelines } from "./timeline.js";
import { Viewer, fillScreen, watchViewer } from "./viewer.js";

const link = new Connection(), tab = randomKey(), root = document.getElementById("station");
const VIEWS = { frame: Viewer, list: Viewer, top: Grid, conclusion: Conclusion, details: Details };
let byPointer = false, clicked = null;

function Saving() {
  const { held, waiting, refused, cause } = app.outbox, failed = refused.length > 0 || (cause && waiting.length > 0);
  return html`<p id="saving">
    <span id="title">${named(app.state)}</span>
    <span id="saved" class=${failed ? "bad" : ""}>${failed ? "NOT saved" : held.length + waiting.length ? "Saving…" : "All marks saved"}</span>
  </p>`;
}

function Station({ headline, detail }) {
  const { state } = app, { screen } = place, unmarked = state ? everyFinding().filter((each) => !each.mark) : [], open = openFlag(state, link);
  const toReview = () => openFinding((state.live ? unmarked.at(-1).id : listed().find((id) => !finding(id).mark)) ?? unmarked[0].id);
  return html`
    <header id="banner">
      ${open && html`<button id="flagged" onClick=${() => openFinding(open.id)}><${Thumbnail} index=${open.peak_index} alt="The flagged frame" /></button>`}
      <div role="alert"><h1 id="headline">${headline}</h1><p id="detail" title=${detail}>${detail}</p></div>
      ${unmarked.length > 0 && html`<button id="waiting" onClick=${toReview}>${unmarked.length} to review</button>`}
    </header>
    ${state && html`
      <${Warnings} warnings=${state.site.warnings} />
      <${SiteLinks} site=${link.dead ? { ...state.site, beds: state.site.beds && [] } : state.site} studies="../" own=${state} />
      ${!state.confirmed && html`<${PatientForm} study=${state} address="" />`}
      <dl id="health" aria-label="Health">${health(state, link).map(([name, value, bad]) => html`
        <div class=${bad ? "bad" : ""} title="${name}: ${value}"><dt>${name}</dt><dd>${bad ? "⚠ " : ""}${value}</dd></div>`)}
      </dl>
      <${Saving} />
      <main class="${screen} ${app.wide ? "wide" : ""}">
        <nav class="controls">
          ${Object.entries(SCREENS).map(([name, text]) => html`<button id="to-${name}" aria-pressed=${screen === name} onClick=${() => openScreen(name)}>${text}</button>`)}
          ${(state.live || state.site.beds) && html`<button id="sound-switch" onClick=${switchSound}>${soundLabel()}</button>`}
        </nav>
        <${VIEWS[screen]} link=${link} />
        <${List} />
        ${screen === "frame" && html`<${Decision} />`}
        <${Timelines} />
        <${Messages} />
      </main>`}
    <footer>A research and engineering tool, not a certified medical device.</footer>`;
}

app.draw = () => {
  const { state } = app, [look, headline, detail] = banner(state, link);
  const title = state ? `${{ fault: "⚠ ", flag: "▲ " }[look] ?? ""}${named(state)}: ${headline.replace(/^[⚠▲] /, "")}` : headline;
  document.body.dataset.look = look;
  if (document.title !== title) document.title = title;
  if (place.screen === "list" && matchMedia("(min-width: 50rem)").matches) place.screen = "frame"; // There the list is always shown.
  if (state) (rest(), preloadKeyFrames());
  root.classList.toggle("filled", app.wide && place.screen === "frame");
  const draw = () => render(html`<${Station} headline=${headline} detail=${detail} />`, root);
  draw();
  if (!state) return;
  if (watchViewer()) draw();
  revealSelection();
  keepGrid();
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
  if (before) return dropRemoved();
  restore();
  if (app.outbox.stranded) say(`${counted(app.outbox.stranded, "change")} to another study NOT saved. Open that study here again.`, "bad");
  if (!next.live) setTimeout(groupTop, 1000);
}

const PAGE_KEYS = { n: () => root.querySelector(".note")?.focus(), s: switchSound, f: fillScreen };
const OWN_KEYS = { button: [" ", "Enter"], a: ["Enter"], select: [" ", "Enter", "ArrowUp", "ArrowDown", "Escape"] };

addEventListener("keydown", (event) => {
  const { target, key } = event;
  byPointer = false;
  if (!app.state || event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input, textarea")) return key === "Escape" && !event.isComposing && target.blur();
  if (OWN_KEYS[target.localName]?.includes(key) || !press(event, PAGE_KEYS)) return;
  event.preventDefault();
  target.blur?.(); // Or the space or the Enter that follows would press it.
  redraw();
});
addEventListener("pointerdown", () => {
  byPointer = true;
  if (app.state) settle();
}, true);
addEventListener("focusin", ({ target }) => app.state && target.matches("input, textarea") && settle());
// A double click's second half is not for whatever the first has uncovered.
addEventListener("click", (event) => {
  const control = event.target.closest("button");
  if (event.detail > 1 && control !== clicked) event.stopPropagation();
  else clicked = control;
}, true);
// Handlers only change the state. A control that was worked by mouse gives the keys back.
for (const [kind, control] of [["click", "button"], ["change", "select"]]) {
  addEventListener(kind, ({ target }) => {
    if (byPointer) target.closest(control)?.blur();
    redraw();
  });
}
addEventListener("popstate", (event) => app.state && (travel(event), redraw()));
addEventListener("pagehide", () => app.state && (settle(), remember()));
addEventListener("visibilitychange", () => app.state && document.hidden && (settle(), remember()));
addEventListener("fullscreenchange", () => (app.wide = Boolean(document.fullscreenElement)));
addEventListener("beforeunload", (event) => app.state && (settle(), app.outbox.waiting.length) && !attempt(() => localStorage.length) && event.preventDefault());

root.replaceChildren();
setInterval(redraw, 250);
link.follow(() => `state?tab=${tab}${app.state ? `&boot=${app.state.boot}&since=${app.state.version}` : ""}`, show, redraw);
