// The first view: what is running, the last hour, and each route's health.
import { el } from "./dom.js";
import { rows } from "./lists.js";
import { failureText, money, number, pill, when } from "./parts.js";
import { sessionRow } from "./sessions.js";
import { state } from "./store.js";
import { say } from "./words.js";

function figure(measure, format = number) {
  const { minutes } = state.overview;
  const values = minutes.map((minute) => minute[measure]);
  const most = Math.max(...values);
  const bar = (value, place) => {
    const height = value ? 2 + (38 * value) / most : 0.6;
    return el(
      "rect",
      { x: 3 * place, y: 40 - height, width: 2.2, height },
      el("title", "", `${when(minutes[place].start)}: ${format(value)}`),
    );
  };
  const chart = {
    viewBox: "0 0 180 40",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": say("byMinute"),
  };
  return el(
    "section",
    `figure ${measure}`,
    el("span", "faint", say(`total.${measure}`)),
    el("b", "", format(values.reduce((a, b) => a + b))),
    el("svg", chart, values.map(bar)),
  );
}

function route({ name, used, failure }) {
  const health = failure
    ? pill("bad", say("failing"))
    : pill(used ? "good" : "", say(used ? "healthy" : "unused"));
  return el(
    "div",
    { key: name, class: "facts route" },
    el("span", "name", name),
    health,
    failure && el("span", "faint", failureText(failure)),
  );
}

export function overviewView() {
  const { running, routes } = state.overview;
  return [
    el("h1", "", say("lastHour")),
    el(
      "div",
      "figures",
      figure("turns"),
      figure("cut"),
      figure("failed"),
      figure("tokens"),
      figure("cost", money),
    ),
    el(
      "section",
      "",
      el("h2", "", say("routes")),
      routes.length ? routes.map(route) : el("p", "empty", say("error.no_model")),
    ),
    el(
      "section",
      "",
      el(
        "div",
        "heading",
        el("h2", "", say("runningTurns"), " ", el("b", { id: "count-running" }, running)),
        el("a", { href: "#sessions" }, say("allSessions")),
      ),
      rows(sessionRow, say("nothingRunning")),
    ),
  ];
}
