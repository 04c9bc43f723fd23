// Every study, from the newest, with what is left to do for it.
import { Connection } from "./connection.js";
import { counted, html, render } from "./html.js";
import { PatientForm, patientOf } from "./patient.js";
import { SiteLinks, Warnings, announceNewFindings } from "./site.js";
import { alarm } from "./sound.js";
import { connectionTrouble } from "./status.js";

const STEP = 100;
const link = new Connection(), root = document.getElementById("station");
const asked = { search: "", waiting: location.hash === "#waiting", most: STEP };
let list = null;

function standing({ state, complete }) {
  if (state === "finished") return complete ? "Finished" : "Finished, INCOMPLETE";
  return state === "recording" ? "Recording" : "INTERRUPTED";
}

function Part({ part, name }) {
  const { study, finding_count: count, to_review: left } = part;
  return html`<p class="part">
    <a href="${study}/">${name}${part.began}</a>
    <span>${standing(part)}</span>
    <span class=${left ? "waiting" : ""}>${left ? `${left} of ${count} to review` : count ? `${counted(count, "finding")}, reviewed` : "No findings"}</span>
    <span class="controls"><a href="${study}/report.html">Report</a><a href="${study}/report.pdf">PDF</a></span>
  </p>`;
}

function Examination({ parts }) {
  const [first] = parts;
  if (first.problem) return html`<li><h2>${first.folder}</h2><p class="bad">It cannot be opened: ${first.problem}</p></li>`;
  return html`<li>
    <h2><a class=${first.confirmed ? "" : "bad"} href="${first.study}/">${patientOf(first)} <small>${first.bed ? `bed ${first.bed}` : first.folder}</small></a></h2>
    <div>
      ${parts.map((part, place) => html`<${Part} part=${part} name=${parts.length > 1 ? `Part ${place + 1}, ` : ""} />`)}
      ${!first.confirmed && html`<${PatientForm} key=${first.study} study=${first} address="${first.study}/" />`}
    </div>
  </li>`;
}

function ask(more) {
  Object.assign(asked, more);
  draw();
}

function draw() {
  const trouble = connectionTrouble(link), reading = list?.unread !== 0;
  const found = list && `${counted(list.found, "examination")}${reading ? " so far. Studies are still being read." : ""}`;
  document.body.dataset.look = trouble ? "fault" : "still";
  if (link.dead && list?.site.beds) alarm();
  render(html`
    <header id="banner"><div role="alert"><h1 id="headline">${trouble ? `⚠ ${trouble[0]}` : "Worklist"}</h1><p id="detail">${trouble ? trouble[1] : found}</p></div></header>
    ${list && html`
      <${Warnings} warnings=${list.site.warnings} />
      ${list.site.beds && html`<${SiteLinks} site=${list.site} studies="./" />`}
      <p id="search" class="controls">
        <input type="search" aria-label="Search" placeholder="Patient, bed, date or state" autocomplete="off" value=${asked.search} onInput=${({ target }) => ask({ search: target.value, most: STEP })} />
        <button aria-pressed=${asked.waiting} onClick=${() => ask({ waiting: !asked.waiting })}>Waiting only</button>
      </p>
      <ol id="studies">${list.examinations.map((parts) => html`<${Examination} key=${parts[0].folder} parts=${parts} />`)}</ol>
      ${list.found > list.examinations.length && html`<button onClick=${() => ask({ most: asked.most + STEP })}>Show more</button>`}`}
    <footer>A research and engineering tool, not a certified medical device.</footer>`, root);
}

function show(next) {
  announceNewFindings(list?.site.beds, next.site.beds);
  list = next;
}

history.replaceState(null, "", location.pathname);
document.title = "Worklist";
root.replaceChildren();
setInterval(draw, 1000);
link.follow(() => `state?${new URLSearchParams(asked)}${list ? "&again" : ""}`, show, draw);
