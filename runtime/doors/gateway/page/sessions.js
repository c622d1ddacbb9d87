// Sessions, with their live readings.
import { el } from "./dom.js";
import { linkTo, listView } from "./lists.js";
import { gauge, number, pill, when, who } from "./parts.js";
import { act, rowKey, state } from "./store.js";
import { say } from "./words.js";

function watchPill({ watched, running, guarded = {} }) {
  const general = watched && state.overview.settings.guard.enabled;
  const each = running.length ? running.map((turn) => guarded[turn] ?? general) : [general];
  if (each.every(Boolean)) return pill("good", say("watched"));
  return pill("warn", say(each.some(Boolean) ? "partlyWatched" : "notWatched"));
}

function toneOf(level) {
  if (level >= 1) return "bad";
  return level >= 0.6 ? "warn" : "";
}

function reading({ readings, running }, stream) {
  const { chars = 0, level = 0, rule } = (running.length && readings[stream]) || {};
  const tone = toneOf(level);
  return gauge(say(stream), running.length ? [number(chars), tone && ` · ${rule}`] : "–", level, tone);
}

export function sessionRow(row) {
  const { session, tenant } = row;
  const now = row.state ?? { watched: true, running: [], readings: {} };
  const stopAll = () => {
    for (const turn of now.running) act("cancel", { session, turn }, tenant);
  };
  const toggle = () => act("monitor", { session, watched: !now.watched }, tenant);
  const stop = { class: "danger", disabled: !now.running.length, onclick: stopAll };
  return el(
    "div",
    { key: rowKey(row), class: "row session" },
    el(
      "div",
      "",
      who(row),
      el(
        "div",
        "facts",
        watchPill(now),
        linkTo("turns", row, say("turnCount", row.turns)),
        linkTo("hits", row, say("hitCount", row.hits)),
        row.last > 0 && el("span", "faint", when(row.last)),
      ),
    ),
    el(
      "div",
      "gauges",
      ["reasoning", "answer", "tool"].map((stream) => reading(now, stream)),
    ),
    el(
      "div",
      "buttons",
      el("button", { onclick: toggle }, say(now.watched ? "pause" : "resume")),
      el("button", { ...stop, "aria-label": [say("stop"), ...now.running].join(" ") }, say("stop")),
    ),
  );
}

export const sessionsView = () => listView(say("sessions"), sessionRow, say("noSessions"));
