// What is known of each frame, fetched a stretch at a time, and where its pictures are.
import { Component, html } from "./html.js";
import { place, sequence } from "./place.js";
import { app, finding, redraw } from "./station.js";

const STRETCH = 128, THUMBNAIL_MS = 100, RETRY_MS = 2000;
const rows = new Map(), asked = new Map(), missing = new Set(), preloaded = new Map();

export const pictureAt = (index, kind = "jpg") => `frames/${index}.${kind}?study=${app.state.study}`;
export const isMissing = (address) => missing.has(address);

// It is asked for a moment late, so that dozens of them never hold up the frame that is being read, and again if it fails.
export class Thumbnail extends Component {
  askIn(ms) {
    this.setState({ due: false });
    this.timer = setTimeout(() => this.setState({ due: true }), ms);
  }

  componentDidMount() {
    this.askIn(THUMBNAIL_MS);
  }

  componentWillUnmount() {
    clearTimeout(this.timer);
  }

  render({ index, alt = "" }, { due }) {
    return due ? html`<img src=${pictureAt(index)} alt=${alt} loading="lazy" decoding="async" fetchpriority="low" onError=${() => this.askIn(RETRY_MS)} />` : html`<i class="blank" />`;
  }
}

export function noteMissing({ target }) {
  const address = target.getAttribute("src");
  missing.add(address);
  setTimeout(() => missing.delete(address), RETRY_MS); // One request that failed must not hide a frame for good.
  redraw();
}

export function forgetMissing() {
  missing.clear();
  preloaded.clear();
}

async function load(first) {
  const { frames, context, recording, study, boot } = app.state;
  const stamp = `${boot} ${Math.min(frames, first + STRETCH + context)} ${recording?.share_read}`;
  if (asked.get(first) === stamp) return;
  asked.set(first, stamp);
  try {
    const answer = await fetch(`frames?first=${first}&last=${first + STRETCH - 1}&study=${study}`, { priority: "high" });
    for (const row of await answer.json()) {
      if (row.picture && !rows.get(row.index)?.picture) missing.delete(pictureAt(row.index));
      rows.set(row.index, row);
    }
    for (let index = first; index < Math.min(first + STRETCH, frames); index++) {
      if (!rows.has(index)) rows.set(index, { index, time_s: rows.get(index - 1)?.time_s ?? 0, status: "not recorded", score: null, picture: false });
    }
    redraw();
  } catch {
    asked.delete(first);
  }
}

// Undefined until the server has answered.
export function frameAt(index) {
  if (index >= 0 && index < app.state.frames) load(index - (index % STRETCH));
  return rows.get(index);
}

// Whether the picture can be shown at once.
export function preload(index) {
  const address = pictureAt(index);
  if (!preloaded.has(address)) preloaded.set(address, Object.assign(new Image(), { src: address }));
  if (preloaded.size > 64) preloaded.delete(preloaded.keys().next().value);
  return preloaded.get(address).complete;
}

// The selected finding's key frame loads while the page is drawn, and the next one's while it is read.
export function preloadKeyFrames() {
  const own = finding(place.selected), ids = sequence(), next = own && finding(ids[ids.indexOf(own.id) + 1]);
  if (own && preload(own.peak_index) && next) preload(next.peak_index);
}
