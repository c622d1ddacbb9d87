// Sessions, hits, alarm cards and controls, drawn from /api/state.
import { $, el, gauge, pill, show } from "./dom.js";
import { say } from "./words.js";

const SHOWN_HITS = 50, SHOWN_CARDS = 3;
let heard, audio;

export function drawMonitor(state, post) {
  const { sessions, settings } = state, hits = state.hits.toReversed();
  $("#count-running").textContent = sessions.reduce((sum, s) => sum + s.running.length, 0);
  $("#count-watched").textContent = settings.guard.enabled ? sessions.filter((s) => s.watched).length : 0;
  $("#count-cut").textContent = hits.filter((hit) => hit.cancelled).length;
  $("#clear").hidden = !hits.length;
  show($("#sessions"), sessions.map((session) => sessionRow(session, settings.guard.enabled, post)));
  show($("#hits"), hits.slice(0, SHOWN_HITS).map(hitRow));
  drawAlarms(settings.guard.alarm ? hits.filter((hit) => hit.alarm && !hit.acknowledged) : [], settings.guard.sound, post);
  heard = new Set(hits.map((hit) => hit.id));
  for (const input of $("#controls").elements) {
    const value = input.name.split(".").reduce((section, key) => section[key], settings);
    if (input.type === "checkbox") input.checked = value;
    else if (input !== document.activeElement && !input.validity.customError) input.value = Array.isArray(value) ? value.join("\n") : value;
  }
}

export function wireControls(post) {
  $("#clear").onclick = () => post("hits/clear", {});
  $("#controls").onsubmit = (event) => event.preventDefault();
  $("#controls").onchange = ({ target: input }) => {
    const read = {
      checkbox: () => input.checked,
      number: () => input.valueAsNumber,
      textarea: () => input.value.split("\n").map((line) => line.trim()).filter(Boolean),
    };
    if (input.type === "textarea") {
      const sizes = read.textarea().map((phrase) => [...phrase].length);
      input.setCustomValidity(sizes.length > 100 || sizes.some((size) => size < 2 || size > 1024) ? say("phraseLimits") : "");
    }
    if (input.reportValidity()) post("config", { [input.name]: read[input.type]?.() ?? input.value });
  };
  for (const gesture of ["pointerdown", "keydown"]) addEventListener(gesture, () => audio?.resume());
}

function sessionRow({ session, watched, readings, running }, enabled, post) {
  const reading = (stream) => {
    const { chars = 0, level = 0, rule } = readings[stream] ?? {};
    const tone = level >= 1 ? "bad" : level >= 0.6 ? "warn" : "";
    return gauge(say(stream), tone ? rule : say("chars", chars.toLocaleString()), level, tone);
  };
  const stop = (turn) =>
    el("button", { key: turn, className: "danger", onclick: () => post("cancel", { session, turn }) }, `${say("stop")} ${turn}`);
  return el("div", { key: session, className: "row session" },
    el("div", "", el("div", { className: "name", title: session }, session),
      watched && enabled ? pill("good", say("watched")) : pill("", say("paused"))),
    reading("reasoning"), reading("answer"),
    el("button", { onclick: () => post("monitor", { session, watched: !watched }) }, say(watched ? "pause" : "resume")),
    el("div", "turns", ...running.map(stop)));
}

const fate = ({ cancelled, candidate }) =>
  cancelled ? pill("bad", Number.isInteger(candidate) ? say("candidateCut", candidate + 1) : say("cut")) : pill("warn", say("notCut"));
const unit = (hit) => (hit.unit.trim() ? hit.unit : JSON.stringify(hit.unit));

function hitRow(hit) {
  return el("div", { key: hit.id, className: "row hit" },
    el("span", "faint", new Date(1000 * hit.time).toLocaleTimeString(document.documentElement.lang, { hour12: false })),
    el("div", "", el("div", "name", hit.session), el("div", "faint", `${say(hit.stream)} · ${hit.rule} ×${hit.repeats}`)),
    el("div", { className: "unit", title: hit.unit }, unit(hit)), fate(hit));
}

function drawAlarms(open, sound, post) {
  const dismiss = (hits) => () => post("hits/acknowledge", { ids: hits.map((hit) => hit.id) });
  const cards = open.slice(0, SHOWN_CARDS).map((hit) =>
    el("div", { key: hit.id, className: "alarm", role: "alert" },
      el("div", "heading", el("h3", "", say("loopFound")), fate(hit)),
      el("div", "faint", `${hit.session} · ${say(hit.stream)} · ${hit.rule}`),
      el("pre", "", unit(hit)),
      el("div", "heading", el("span", "faint", say("times", hit.repeats)),
        el("button", { className: "primary", onclick: dismiss([hit]) }, say("gotIt")))));
  if (open.length > 1) cards.push(el("button", { key: "all", onclick: dismiss(open) }, say("dismissAll", open.length)));
  const hadFocus = $("#alarms").contains(document.activeElement);
  show($("#alarms"), cards);
  if (hadFocus && document.activeElement === document.body) ($("#alarms button") ?? $("nav [aria-current]")).focus();
  document.title = open.length ? `(${open.length}) turnward` : "turnward";
  if (sound && heard && open.some((hit) => !heard.has(hit.id))) chime();
}

function chime() {
  audio ??= new AudioContext();
  [880, 660].forEach((frequency, index) => {
    const at = audio.currentTime + 0.16 * index;
    const tone = new OscillatorNode(audio, { frequency }), volume = new GainNode(audio, { gain: 0 });
    volume.gain.setValueAtTime(0.15, at).exponentialRampToValueAtTime(0.001, at + 0.3);
    tone.connect(volume).connect(audio.destination);
    tone.start(at);
    tone.stop(at + 0.3);
  });
}
