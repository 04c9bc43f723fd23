// The frame, its filmstrip and the controls that move through them. With no frame chosen, a live page shows the live one.
import { Thumbnail, frameAt, isMissing, noteMissing, pictureAt, preload } from "./frames.js";
import { clockTime, html } from "./html.js";
import { app, finding, reach, redraw, select, showFrame } from "./station.js";
import { examined, stale } from "./status.js";
import { gestures, zoom } from "./zoom.js";

const SPEEDS = [1, 2, 5, 10, 20, 30], AHEAD = 8;
let timer = null;

export function step(by) {
  app.playing = false;
  if (app.state.frames) showFrame((app.frame ?? app.state.frames) + by);
}

// It waits for a picture rather than pass over it. Begun in a finding, it ends on that finding's key frame.
function playOn() {
  if (!app.playing) return;
  const next = frameAt(app.frame + 1), last = app.selected === null ? app.state.frames - 1 : reach(finding(app.selected))[1];
  for (let index = app.frame + 1; index <= app.frame + AHEAD; index++) if (frameAt(index)?.picture) preload(index);
  const ready = next && (!next.picture || preload(next.index));
  if (app.frame >= last || (next && !next.picture && examined(next))) app.playing = false;
  if (!app.playing && app.selected !== null) app.frame = finding(app.selected).peak_index;
  else if (!app.playing || ready) showFrame(app.frame + app.playing);
  timer = setTimeout(playOn, ready ? 1000 / app.speed : 15);
  redraw();
}

export function play() {
  clearTimeout(timer);
  if (!app.state.frames) return;
  app.playing = !app.playing;
  const each = finding(app.selected), again = app.playing && each && (app.frame === each.peak_index || app.frame >= each.last_index);
  let start = again ? reach(each)[0] : app.frame ?? (app.state.live ? app.state.frames - 1 : 0);
  while (again && start < each.peak_index && frameAt(start)?.picture === false) start++;
  showFrame(start);
  timer = setTimeout(playOn, 1000 / app.speed);
}

export function fillScreen() {
  app.wide = !app.wide;
  (app.wide ? document.documentElement.requestFullscreen?.() : document.exitFullscreen?.())?.catch(() => {});
}

const result = (row) => (row.score === null ? row.status : `score ${row.score.toFixed(2)}${row.flagged ? ", FLAGGED" : ""}${row.unfamiliar ? ", unfamiliar" : ""}`);

function absence(row) {
  const { recording } = app.state;
  if (row && !examined(row) && !recording) return `This frame is ${row.status}, and has no picture.`;
  if (!recording) return "This frame is not stored. hanet review --recording plays every frame.";
  return recording.problem ?? (recording.share_read < 1 ? `The recording is being read: ${Math.floor(100 * recording.share_read)}%.` : "The recording has no picture of this frame.");
}

function Stored() {
  const { frame } = app, row = frameAt(frame), [picture, outline] = [pictureAt(frame), pictureAt(frame, "png")];
  if (row?.picture === false || isMissing(picture)) return html`<p class="absent">${row?.picture ? "The picture cannot be fetched." : absence(row)}</p>`;
  const seen = () => app.seen.has(frame) || (app.seen.add(frame), redraw());
  return html`
    <img key=${picture} id="picture" src=${picture} alt="Frame ${frame}" draggable=${false} fetchpriority="high" onLoad=${seen} onError=${noteMissing} />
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
  const each = finding(app.selected), at = app.frame;
  const [first, last] = each ? reach(each) : at === null ? [0, -1] : [Math.max(at - 8, 0), Math.min(at + 8, app.state.frames - 1)];
  const rows = Array.from({ length: last - first + 1 }, (_, place) => frameAt(first + place)).filter(Boolean);
  return html`<ol id="filmstrip" aria-label="Filmstrip">${rows.map((row) => html`
    <li key=${row.index}><button class=${row.flagged ? (each && row.index >= each.first_index && row.index <= each.last_index ? "flagged own" : "flagged") : ""}
        aria-current=${row.index === at} aria-label="Frame ${row.index}, ${result(row)}" ref=${row.index === at ? centre : null} onClick=${() => step(row.index - at)}>
      ${row.picture ? html`<${Thumbnail} index=${row.index} />` : html`<i />`}
      <span>${row.index}<b>${row.score === null ? "–" : row.score.toFixed(2)}</b></span>
    </button></li>`)}</ol>`;
}

function centre(button) {
  const strip = document.getElementById("filmstrip");
  if (button && strip) strip.scrollLeft = button.offsetLeft - (strip.clientWidth - button.offsetWidth) / 2;
}

export function Viewer({ link }) {
  const { state, frame, zoom: { scale, x, y } } = app, live = state.live && frame === null, row = live ? state.frame : frame === null ? null : frameAt(frame);
  const caption = row ? `${live ? "LIVE " : ""}${clockTime(row.time_s)}, ${row.name ?? `frame ${row.index}`}, ${result(row)}` : frame === null ? "" : `frame ${frame}`;
  const tool = (label, keys, text, action, pressed) => html`<button aria-label=${label} title="${label} (${keys})" aria-pressed=${pressed} onClick=${action}>${text}</button>`;
  return html`<section id="viewer" aria-label="Frame">
    <p id="caption">${caption}${scale > 1 ? `, zoom ${scale.toFixed(1)}` : ""}</p>
    <div id="stage" ...${gestures(step)}>
      <div class="frame" style=${{ transform: `translate(${100 * x}%, ${100 * y}%) scale(${scale})` }}>
        ${live ? html`<${Live} link=${link} />` : frame === null ? html`<p class="absent">Choose a finding, or a place on the timeline.</p>` : html`<${Stored} />`}
      </div>
      ${state.live && !live && html`<button id="to-live" class="frame" onClick=${() => select(null)}><${Live} link=${link} inset /><b>Back to live</b></button>`}
    </div>
    <${Filmstrip} />
    <p id="transport" class="controls">
      ${tool("Previous frame", "←", "‹", () => step(-1))}
      ${tool("Play", "Space", app.playing ? "❚❚" : "▶", play, app.playing)}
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
