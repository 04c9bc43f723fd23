// Two rising notes mean a finding. Three falling ones, every 10 s, mean that nothing can be trusted.
let audio = null, alarmed = -Infinity;

function beep(...pitches) {
  pitches.forEach((frequency, place) => {
    if (!audio) return;
    const tone = new OscillatorNode(audio, { frequency }), at = audio.currentTime + 0.2 * place;
    tone.connect(new GainNode(audio, { gain: 0.25 })).connect(audio.destination);
    tone.start(at);
    tone.stop(at + 0.15);
  });
}

export const soundIsOn = () => Boolean(audio);
export const announce = () => beep(880, 1175);

export function switchSound() {
  audio?.close();
  audio = audio ? null : new AudioContext();
  beep(660);
}

export function alarm(atOnce = false) {
  if (!atOnce && performance.now() - alarmed < 10000) return;
  alarmed = performance.now();
  beep(330, 262, 196);
}
