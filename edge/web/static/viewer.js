// The frame, its filmstrip and the controls that move through them. With no frame chosen, a live page shows the live one.
import { Thumbnail, frameAt, isMissing, noteMissing, pictureAt, preload } from "./frames.js";
import { clockTime, html } from "./html.js";
import { bounds, drawn, follow, pause, place, play, playTo, say, step } from "./place.js";
import { app, finding, reach, redraw, within } from "./station.js";
import { examined, stale } from "./status.js";
import { gestures, zoom } from "./zoom.js";

const SPEEDS = [1, 2, 5, 10, 20, 30], AHEAD = 8;
let timer = null;

// It waits for a picture rather than pass over it. Without the recording, it goes from one stored frame to the next.
function playOn() {
  timer = null;
  if (!place.playing) return;
  const [, last] = bounds(), unstored = (row) => row && !row.picture && examined(row);
  let next = frameAt(Math.min(place.frame + 1, last));
  while (!app.state.recording && unstored(next) && next.index < last) next = frameAt(next.index + 1);
  for (let ahead = 0; next && ahead < AHEAD; ahead++) if (frameAt(next.index + ahead)?.picture) preload(next.index + ahead);
  if (app.state.recording && unstored(next)) (pause(), say(absence(next), "bad"));
  else if (next && (!next.picture || preload(next.index))) playTo(next.index);
  else timer = setTimeout(playOn, 15);
  redraw();
}

// Called after each drawing. Returns whether it showed what the drawing did not know.
export function watchViewer() {
  if (place.playing) timer ??= setTimeout(playOn, 1000 / app.speed);
  const picture = document.getElementById("picture"), known = () => `${place.drawn} ${app.seen.size}`, before = known();
  const index = picture?.complete && picture.naturalWidth && !document.hidden ? place.frame : null;
  drawn(index, index !== null && frameAt(index)?.flagged);
  return known() !== before;
}

export function fillScreen() {
  app.wide = !app.wide;
  (app.wide ? document.documentElement.requestFullscreen?.() : document.exitFullscreen?.())?.catch(() => {});
}

const scores = (row) => Object.entries(Object.keys(row.scores ?? {}).length > 1 ? row.scores : { score: row.score }).map(([name, value]) => `${name} ${value.toFixed(2)}`).join(", ");
const result = (row) => `${row.score === null ? row.status : scores(row)}${row.flagged ? ", FLAGGED" : ""}${row.unfamiliar && row.score !== null ? ", unfamiliar" : ""}`;

function absence(row) {
  const { recording } = app.state;
  if (row && !examined(row) && !recording) return `This frame is ${row.status}, and has no picture.`;
  if (!recording) return "This frame is not stored. hanet review --recording plays every frame.";
  return recording.problem ?? (recording.share_read < 1 ? `The recording is being read: ${Math.floor(100 * recording.share_read)}%.` : "The recording has no picture of this frame.");
}

function Stored() {
  const { frame } = place, row = frameAt(frame), picture = pictureAt(frame), own = finding(place.selected);
  const outline = pictureAt(frame, "png") + (app.state.start?.models?.length && within(own, frame) ? `&label=${encodeURIComponent(own.label)}` : "");
  if (row?.picture === false || isMissing(picture)) return html`<p class="absent">${row?.picture ? "The picture cannot be fetched." : absence(row)}</p>`;
  return html`
    <img key=${picture} id="picture" src=${picture} alt="Frame ${frame}" draggable=${false} fetchpriority="high" onLoad=${redraw} onError=${noteMissing} />
    ${app.outline && row?.flagged && !isMissing(outline) && html`<img key=${outline} id="heat" src=${outline} alt="" draggable=${false} onError=${noteMissing} />`}`;
}

function Live({ link, inset }) {
  const { state } = app, veil = stale(state, link) ? "NOT LIVE" : state.frame && !examined(state.frame) ? "NOT SCORED" : "";
  return html`
    ${state.picture && html`<img id=${inset ? null : "picture"} src=${state.picture} alt="The live frame" draggable=${false} />`}
    ${!inset && app.outline && state.heat && html`<img id="heat" src=${state.heat} alt="" draggable=${false} />`}
    <span id="veil">${veil}</span>`;
}

function Filmstrip() {
  const each = finding(place.selected), at = place.frame;
  const [first, last] = place.chosen ? reach(each) : at === null ? [0, -1] : [Math.max(at - 8, 0), Math.min(at + 8, app.state.frames - 1)];
  const rows = Array.from({ length: last - first + 1 }, (_, offset) => frameAt(first + offset)).filter(Boolean);
  return html`<ol id="filmstrip" aria-label="Filmstrip">${rows.map((row) => html`
    <li key=${row.index}><button class=${row.flagged ? (within(each, row.index) ? "flagged own" : "flagged") : ""}
        aria-current=${row.index === at} aria-label="Frame ${row.index}, ${result(row)}" ref=${row.index === at ? centre : null} onClick=${() => step(row.index - at)}>
      ${row.picture ? html`<${Thumbnail} index=${row.index} />` : html`<i />`}
      <span>${row.index}<b>${row.score === null ? "–" : (row.scores[each?.label] ?? row.score).toFixed(2)}</b></span>
    </button></li>`)}</ol>`;
}

function centre(button) {
  const strip = document.getElementById("filmstrip");
  if (button && strip) strip.scrollLeft = button.offsetLeft - (strip.clientWidth - button.offsetWidth) / 2;
}

export function Viewer({ link }) {
  const { state } = app, { frame, zoom: { scale, x, y } } = place, live = state.live && frame === null, row = live ? state.frame : frame === null ? null : frameAt(frame);
  const caption = row ? `${live ? "LIVE " : ""}${clockTime(row.time_s)}, ${row.name ?? `frame ${row.index}`}, ${result(row)}` : frame === null ? "" : `frame ${frame}`;
  const tool = (label, keys, text, action, pressed) => html`<button aria-label=${label} title="${label} (${keys})" aria-pressed=${pressed} onClick=${action}>${text}</button>`;
  return html`<section id="viewer" aria-label="Frame">
    <p id="caption">${caption}${scale > 1 ? `, zoom ${scale.toFixed(1)}` : ""}</p>
    <div id="stage" ...${gestures}>
      <div class="frame" style=${{ transform: `translate(${100 * x}%, ${100 * y}%) scale(${scale})` }}>
        ${live ? html`<${Live} link=${link} />` : frame === null ? html`<p class="absent">Choose a finding, or a place on the timeline.</p>` : html`<${Stored} />`}
      </div>
      ${state.live && !live && html`<button id="to-live" class="frame" onClick=${follow}><${Live} link=${link} inset /><b>Back to live</b></button>`}
    </div>
    <${Filmstrip} />
    <p id="transport" class="controls">
      ${tool("Previous frame", "←", "‹", () => step(-1))}
      ${tool("Play", "Space", place.playing ? "❚❚" : "▶", play, place.playing)}
      ${tool("Next frame", "→", "›", () => step(1))}
      <select aria-label="Frames a second" value=${app.speed} onChange=${({ target }) => (app.speed = Number(target.value))}>
        ${SPEEDS.map((speed) => html`<option value=${speed}>${speed}/s</option>`)}
      </select>
      ${tool("Zoom out", "-", "−", () => zoom(1 / 1.5))}
      ${tool("Zoom in", "+", "+", () => zoom(1.5))}
      ${tool("Heat map", "H", "◌", () => (app.outline = !app.outline), app.outline)}
      ${tool("Fill the screen", "F", "⤢", fillScreen, app.wide)}
    </p>
  </section>`;
}
