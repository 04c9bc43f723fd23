// What is known of each frame, fetched a stretch at a time, and where its pictures are.
import { app, redraw } from "./station.js";

const STRETCH = 128;
const rows = new Map(), asked = new Map(), missing = new Set(), preloaded = new Map();

export const pictureAt = (index, kind = "jpg") => `frames/${index}.${kind}?study=${app.state.study}`;
export const isMissing = (address) => missing.has(address);

export function noteMissing({ target }) {
  const address = target.getAttribute("src");
  missing.add(address);
  setTimeout(() => missing.delete(address), 2000); // One request that failed must not hide a frame for good.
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
