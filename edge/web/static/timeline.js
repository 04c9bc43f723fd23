// The server draws the scores, from numbers alone. This adds where the reader is, and takes them elsewhere.
import { frameAt } from "./frames.js";
import { html } from "./html.js";
import { browse, openFinding, openScreen, place, say } from "./place.js";
import { LANDMARKS, ORDERS, app, everyFinding, landmark, redraw } from "./station.js";

const NEAR_PX = 4;

function goToFrame(index) {
  browse(index);
  openScreen("frame");
}

async function goToTime(time_s) {
  const index = await fetch(`frame-at?time_s=${time_s}`).then((answer) => answer.json()).catch(() => null);
  if (index === null) say("The server does not answer.", "bad");
  else if (app.draft === null) goToFrame(index);
  redraw();
}

// A finding's number, a time, or "frame 120".
export function goTo(text) {
  const typed = text.trim().toLowerCase(), [, frame] = typed.match(/^f(?:rame)? *(\d+)$/) ?? [], [, number] = typed.match(/^(?:finding *|#)?(\d+)$/) ?? [];
  const time_s = /^\d+(:\d\d?){1,2}(\.\d+)?$/.test(typed) ? typed.split(":").reduce((sum, part) => 60 * sum + Number(part), 0) : NaN;
  if (time_s <= app.state.end_s) goToTime(time_s);
  else if (app.findings.has(Number(number))) openFinding(Number(number));
  else if (Number(frame) < app.state.frames) goToFrame(Number(frame));
  else return say(`The study has no finding, time or frame "${text.trim()}".`, "bad"), false;
  return true;
}

function Track({ id, drawing, from, to }) {
  const jump = ({ currentTarget, clientX }) => {
    const box = currentTarget.getBoundingClientRect(), perPixel = (to - from) / box.width, time_s = from + (clientX - box.x) * perPixel;
    // Without the recording, only the frames near a finding have pictures.
    const slack = app.state.recording ? 0.5 : NEAR_PX * perPixel;
    const near = (each) => each.first_time_s - slack <= time_s && time_s <= each.last_time_s + slack;
    const [best] = everyFinding().filter(near).sort(ORDERS.score);
    if (best) openFinding(best.id);
    else goToTime(time_s);
  };
  const line = (key, at, text) => at && at.time_s >= from && html`<i key=${key} class=${key === "here" ? "here" : "landmark"} style=${{ left: `${(100 * (at.time_s - from)) / (to - from)}%` }}>${text}</i>`;
  return html`<div id=${id} class="track" onClick=${jump}>
    <div dangerouslySetInnerHTML=${{ __html: drawing }} />
    ${LANDMARKS.map((name) => line(name, landmark(name), name))}
    ${line("here", place.frame !== null && frameAt(place.frame))}
  </div>`;
}

export function Timelines() {
  const { whole, recent, end_s } = app.state;
  return html`<section id="timelines" aria-label="Timeline">
    <${Track} id="whole" drawing=${whole} from=${0} to=${end_s || 1} />
    ${recent && html`<${Track} id="recent" drawing=${recent} from=${end_s - 300} to=${end_s} />`}
  </section>`;
}
