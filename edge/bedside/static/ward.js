// Every bed's state at a glance. Each is judged exactly as its own page judges it.
import { Connection } from "./connection.js";
import { counted, html, post, render } from "./html.js";
import { alarm, announce, soundIsOn, switchSound } from "./sound.js";
import { banner, connectionTrouble, stale } from "./status.js";

const link = new Connection(), root = document.getElementById("station"), busy = new Set();
let beds = [], ending = null, problem = null;

function look({ running, problem, examination }) {
  if (connectionTrouble(link)) return ["fault", "⚠ UNKNOWN", "The server does not answer."];
  if (problem) return ["fault", "⚠ NOT MONITORING", problem];
  return running ? banner(examination, link) : ["still", "Not monitoring", examination ? "The examination has ended." : "No examination."];
}

async function ask(name, action, body) {
  if (busy.has(name)) return;
  busy.add(name);
  const cause = await post(`beds/${name}/${action}`, body, 60000).then((answer) => (answer.ok ? "" : answer.text()), () => "the server does not answer");
  problem = cause ? `${name} could not ${action}: ${cause}` : null;
  busy.delete(name);
  draw();
}

function Bed({ bed }) {
  const { name, running, examination: state } = bed, [kind, headline, detail] = look(bed), left = state ? state.finding_count - state.decided : 0;
  const lost = state ? ["dropped", "failed", "unreadable"].reduce((sum, status) => sum + (state.counts[status] ?? 0), 0) : 0;
  const start = (event) => (event.preventDefault(), ask(name, "start", { title: event.target.elements.title.value }));
  return html`<li id="bed-${name}" data-look=${kind}>
    <h2><a href=${state && `beds/${name}/`}>${name} <small>${state?.title}</small></a></h2>
    <div class="state"><b>${headline}</b><p title=${detail}>${detail}</p></div>
    <p>${left > 0 && html`<span class="waiting">${left} to review. </span>`}${state && `${state.counts.scored ?? 0} scored, ${lost} lost`}</p>
    ${running
      ? html`<p class="controls"><button disabled=${busy.has(name)} onClick=${() => (ending = { name, study: state.study, title: state.title })}>End…</button></p>`
      : html`<form class="controls" onSubmit=${start}><input name="title" aria-label="Title for ${name}" placeholder="Title" maxlength="200" autocomplete="off" /><button disabled=${busy.has(name)}>Start</button>
        ${bed.interrupted && html`<button type="button" onClick=${() => ask(name, "start", { resume: true })}>Go on</button>`}</form>`}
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
  const [faulty, flagged, quiet] = ["fault", "flag", "normal"].map(named), warnings = new Set(beds.flatMap((bed) => (bed.running ? bed.examination.warnings : [])));
  const said = [faulty.length && `⚠ CHECK ${faulty.join(", ")}`, flagged.length && `▲ FLAG in ${flagged.join(", ")}`].filter(Boolean).join(" ");
  const calm = quiet.length ? `✓ Scoring ${counted(quiet.length, "bed")}, no flag` : "No bed is being monitored";
  return [faulty.length ? "fault" : flagged.length ? "flag" : quiet.length ? "normal" : "still", said || calm, warnings.size ? `Warnings: ${[...warnings].join("; ")}` : ""];
}

function draw() {
  const [kind, words, detail] = headline();
  document.body.dataset.look = kind;
  if (document.title !== words) document.title = words;
  const untrusted = ({ problem, running, examination: state }) => problem || (running && (stale(state, link) || Object.keys(state.faults).length));
  if (link.dead || beds.some(untrusted)) alarm();
  render(html`
    <header id="banner">
      <div role="alert"><h1 id="headline">${words}</h1><p id="detail" title=${detail}>${detail}</p></div>
      <button onClick=${switchSound}>Sound: ${soundIsOn() ? "on" : "off"}</button>
    </header>
    <ol id="beds">${beds.map((bed) => html`<${Bed} key=${bed.name} bed=${bed} />`)}</ol>
    ${(ending || problem) && html`<${Dialog} />`}
    <footer>A research and engineering tool, not a certified medical device.</footer>`, root);
}

function show(next) {
  next.beds.forEach((bed, place) => {
    if (bed.examination?.finding_count > beds[place]?.examination?.finding_count) announce();
    if (beds[place]?.running && !bed.running) alarm(true);
  });
  beds = next.beds;
}

addEventListener("click", () => draw());
history.replaceState(null, "", location.pathname);
root.replaceChildren();
setInterval(draw, 250);
link.follow(() => (beds.length ? "state?again" : "state"), show, draw);
