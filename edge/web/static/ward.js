// Every bed's state at a glance. Each is judged exactly as its own page judges it.
import { Connection } from "./connection.js";
import { counted, html, post, render } from "./html.js";
import { PatientForm, patientOf } from "./patient.js";
import { Warnings, announceNewFindings, toReview } from "./site.js";
import { alarm, soundLabel, switchSound } from "./sound.js";
import { banner, connectionTrouble, stale } from "./status.js";

const link = new Connection(), root = document.getElementById("station"), busy = new Set();
let beds = [], warnings = [], ending = null, problem = null;

function look({ running, problem, examination, latest, unconfirmed }) {
  if (connectionTrouble(link)) return ["fault", "⚠ UNKNOWN", "The server does not answer."];
  if (problem) return ["fault", "⚠ NOT MONITORING", problem];
  const idle = !latest ? "No examination." : latest.state === "finished" ? "The examination has ended." : "The examination was interrupted.";
  const own = running && examination ? banner(examination, link) : ["still", "Not monitoring", idle], doing = running ? "Scoring" : "Not monitoring";
  if (["fault", "flag"].includes(own[0])) return own;
  if (unconfirmed.length || latest?.confirmed === false) return ["fault", "⚠ PATIENT NOT CONFIRMED", `${doing}. Say whose ${unconfirmed.length ? "the other study, in the box below," : "this study"} is.`];
  return latest?.to_review ? ["waiting", `▲ ${doing}, ${latest.to_review} to review`, own[2]] : own;
}

async function ask(name, action, body) {
  if (busy.has(name)) return;
  busy.add(name);
  const cause = await post(`beds/${name}/${action}`, body, 60000).then((answer) => (answer.ok ? "" : answer.text()), () => "the server does not answer");
  problem = cause ? `${name} could not ${action}: ${cause}` : null;
  busy.delete(name);
  draw();
}

function Pictures({ bed: { running, examination, latest } }) {
  const thumbnail = (name) => `studies/${latest.study}/thumbnails/${name}`, newest = latest.newest_unreviewed;
  const live = running && examination?.frame && !stale(examination, link), frame = examination?.frame;
  return html`<div class="pictures">
    <a class=${live ? "" : "stale"} href="studies/${latest.study}/">
      ${frame ? html`<img src=${thumbnail(`latest.jpg?frame=${frame.index}`)} alt="Latest frame" />` : html`<i />`}${live ? "Live" : "NOT LIVE"}
    </a>
    ${newest && html`<a href="studies/${toReview(latest)}"><img key=${newest.id} src=${thumbnail(`${newest.peak_index}.jpg`)} alt="Newest unreviewed finding" />Finding ${newest.id}: ${newest.label}</a>`}
  </div>`;
}

function Bed({ bed }) {
  const { name, running, examination: state, latest, unconfirmed, earlier_to_review: earlier } = bed, [kind, headline, detail] = look(bed);
  const lost = state ? ["dropped", "failed", "unreadable"].reduce((sum, status) => sum + (state.counts[status] ?? 0), 0) : 0;
  const start = (event) => (event.preventDefault(), ask(name, "start", { title: event.target.elements.title.value }));
  const question = (study) => html`<${PatientForm} key=${study.study} study=${study} address="studies/${study.study}/" />`;
  return html`<li id="bed-${name}" data-look=${kind}>
    <h2><a href=${latest && `studies/${latest.study}/`}>${name} <small>${latest && patientOf(latest)}</small></a></h2>
    <div class="state"><b>${headline}</b><p>${detail}</p></div>
    ${running && state
      ? html`<p class="controls"><button disabled=${busy.has(name)} onClick=${() => (ending = { name, study: state.study, title: state.title })}>End…</button></p>`
      : html`<form class="controls" onSubmit=${start}><input name="title" aria-label="Title for ${name}" placeholder="Title" maxlength="200" autocomplete="off" /><button disabled=${busy.has(name)}>Start</button></form>`}
    ${latest && html`<${Pictures} key=${latest.study} bed=${bed} />`}
    <p>${latest?.to_review > 0 && html`<span class="waiting">${latest.to_review} to review. </span>`}${state && `${state.counts.scored ?? 0} scored, ${lost} lost`}</p>
    ${latest?.confirmed === false && question(latest)}
    ${unconfirmed.map((study) => html`<div key=${study.study} class="other">
      <a href="studies/${toReview(study)}">Study of ${study.began}: patient not confirmed${study.to_review ? `, ${study.to_review} to review` : ""}</a>
      <p>Its frames came before Start, or after a break. They may be the earlier patient's, or the next one's.</p>
      ${study.newest_unreviewed && html`<img src="studies/${study.study}/thumbnails/${study.newest_unreviewed.peak_index}.jpg" alt="A finding of that study" width="96" />`}
      ${question(study)}
    </div>`)}
    ${earlier > 0 && html`<a href="studies/#waiting"><span class="waiting">${earlier} to review in this bed's other studies</span></a>`}
  </li>`;
}

const modal = (dialog) => dialog && !dialog.open && queueMicrotask(() => dialog.showModal());

function Dialog() {
  const close = () => ((ending = problem = null), draw()), { name, study, title } = ending ?? {};
  return html`<dialog ref=${modal} onClose=${close}>
    <p role="alert">${ending ? `End the examination in ${name}${title ? ` (${title})` : ""}? Its frames will no longer be scored.` : problem}</p>
    <button autofocus onClick=${close}>${ending ? "Keep it running" : "OK"}</button> ${ending && html`<button onClick=${() => (ask(name, "end", { study }), close())}>End it</button>`}
  </dialog>`;
}

function headline() {
  const trouble = connectionTrouble(link), named = (kind) => beds.filter((bed) => look(bed)[0] === kind).map((bed) => bed.name);
  if (trouble) return ["fault", `⚠ ${trouble[0]}`, trouble[1]];
  const [faulty, flagged, waiting, quiet] = ["fault", "flag", "waiting", "normal"].map(named), own = new Set(beds.flatMap((bed) => (bed.running && bed.examination?.warnings) || []));
  const said = [["⚠ CHECK", faulty], ["▲ FLAG in", flagged], ["▲ TO REVIEW in", waiting]].flatMap(([words, names]) => (names.length ? `${words} ${names.join(", ")}` : [])).join(" ");
  const calm = quiet.length ? `✓ Scoring ${counted(quiet.length, "bed")}, no flag` : "No bed is being monitored";
  return [faulty.length ? "fault" : flagged.length ? "flag" : waiting.length ? "waiting" : quiet.length ? "normal" : "still", said || calm, own.size ? `Warnings: ${[...own].join("; ")}` : ""];
}

function draw() {
  const [kind, words, detail] = headline();
  document.body.dataset.look = kind;
  if (document.title !== `Ward: ${words}`) document.title = `Ward: ${words}`;
  const untrusted = ({ problem, running, examination: state }) => problem || (running && state && (stale(state, link) || Object.keys(state.faults).length));
  if (link.dead || beds.some(untrusted)) alarm();
  render(html`
    <header id="banner">
      <div role="alert"><h1 id="headline">${words}</h1><p id="detail">${detail}</p></div>
      <p class="controls"><a href="studies/">Worklist</a><button onClick=${switchSound}>${soundLabel()}</button></p>
    </header>
    <${Warnings} warnings=${warnings} />
    <ol id="beds">${beds.map((bed) => html`<${Bed} key=${bed.name} bed=${bed} />`)}</ol>
    ${(ending || problem) && html`<${Dialog} />`}
    <footer>A research and engineering tool, not a certified medical device.</footer>`, root);
}

function show(next) {
  const studies = (list) => list.flatMap((bed) => [bed.examination ?? [], bed.unconfirmed].flat());
  if (beds.length) announceNewFindings(studies(beds), studies(next.beds));
  if (next.beds.some((bed, place) => beds[place]?.running && !bed.running)) alarm(true);
  ({ beds, warnings } = next);
}

addEventListener("click", () => draw());
history.replaceState(null, "", location.pathname);
root.replaceChildren();
setInterval(draw, 250);
link.follow(() => (beds.length ? "state?again" : "state"), show, draw);
