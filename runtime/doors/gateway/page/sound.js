// A tone for each new hit.
let audio;
let lastHeard;

for (const gesture of ["pointerdown", "keydown"]) addEventListener(gesture, () => audio?.resume());

export function soundNewHits({ last_hit: latest, settings }) {
  if (settings.guard.sound && latest > lastHeard) chime();
  lastHeard = Math.max(latest, lastHeard ?? 0);
}

function chime() {
  audio ??= new AudioContext();
  [880, 660].forEach((frequency, index) => {
    const at = audio.currentTime + 0.16 * index;
    const tone = new OscillatorNode(audio, { frequency });
    const volume = new GainNode(audio, { gain: 0 });
    volume.gain.setValueAtTime(0.15, at).exponentialRampToValueAtTime(0.001, at + 0.3);
    tone.connect(volume).connect(audio.destination);
    tone.start(at);
    tone.stop(at + 0.3);
  });
}
