// Two rising notes mean a finding. Three falling ones, every 10 s, mean that nothing can be trusted.
import { attempt } from "./html.js";

// The choice is remembered from page to page, but a browser may keep a new page silent until it is touched.
let remembered = attempt(() => localStorage.getItem("hanet sound")) === "on";
let audio = remembered ? new AudioContext() : null, alarmed = -Infinity;
const blocked = () => remembered && audio.state !== "running";
for (const kind of ["click", "keydown"]) addEventListener(kind, () => blocked() && audio.resume());

function beep(...pitches) {
  pitches.forEach((frequency, place) => {
    if (!audio || blocked()) return;
    const tone = new OscillatorNode(audio, { frequency }), at = audio.currentTime + 0.2 * place;
    tone.connect(new GainNode(audio, { gain: 0.25 })).connect(audio.destination);
    tone.start(at);
    tone.stop(at + 0.15);
  });
}

export const soundLabel = () => (blocked() ? "⚠ Tap for sound" : `Sound ${audio ? "on" : "off"}`);
export const announce = () => beep(880, 1175);

export function switchSound() {
  if (blocked()) return;
  audio?.close();
  [audio, remembered] = [audio ? null : new AudioContext(), false];
  attempt(() => localStorage.setItem("hanet sound", audio ? "on" : "off"));
  beep(660);
}

export function alarm(atOnce = false) {
  if (!atOnce && performance.now() - alarmed < 10000) return;
  alarmed = performance.now();
  beep(330, 262, 196);
}
