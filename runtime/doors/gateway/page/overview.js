// The first view: the totals of a period, what is running, and each route's health.
import { el } from "./dom.js";
import { failureWords } from "./failures.js";
import { pager, rows } from "./lists.js";
import { money, number, pill, when } from "./parts.js";
import { sessionRow } from "./sessions.js";
import { filterBy, state } from "./store.js";
import { routeName, say } from "./words.js";

const PERIODS = ["hour", "day", "week"];
const ROUTE_TONES = {
  not_asked: "",
  no_reply_yet: "busy",
  answering: "good",
  refusing: "warn",
  failing: "bad",
};

function figure(measure, format = number) {
  const { bars, totals, period } = state.overview;
  const most = Math.max(...bars.map((bar) => bar[measure]));
  const draw = (bar, place) => {
    const height = bar[measure] ? 2 + (38 * bar[measure]) / most : 0.6;
    return el(
      "rect",
      { x: 3 * place, y: 40 - height, width: 2.2, height },
      el("title", "", `${when(bar.start)}: ${format(bar[measure])}`),
    );
  };
  const chart = {
    viewBox: `0 0 ${3 * bars.length} 40`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": say(`bars.${period}`),
  };
  return el(
    "section",
    `figure ${measure}`,
    el("span", "faint", say(`total.${measure}`)),
    el("b", "", format(totals[measure])),
    el("svg", chart, bars.map(draw)),
  );
}

const route = ({ name, state: health, failure, time }) =>
  el(
    "div",
    { key: name, class: "facts route" },
    el("span", "name", routeName(name)),
    pill(ROUTE_TONES[health], say(`route.${health}`)),
    time > 0 && el("span", "faint", say("lastAsked", when(time))),
    failure && el("span", "faint", failureWords({ ...failure, of_the_verifier: name === "verifier" })),
  );

function periodButton(period) {
  const isChosen = period === state.overview.period;
  const onclick = () => filterBy({ period: period === "hour" ? "" : period, page: state.filter.page });
  return el("button", { "aria-pressed": String(isChosen), onclick }, say(`period.${period}`));
}

export function overviewView() {
  const { routes, period, settings } = state.overview;
  const failing = routes.filter((one) => one.state === "failing").length;
  const count = el("b", { id: "count-running" }, state.listing?.running);
  return [
    el(
      "div",
      "heading",
      el("h1", "", say(`last.${period}`)),
      failing > 0 && pill("bad", say("failingRoutes", failing)),
      el("div", "buttons", PERIODS.map(periodButton)),
    ),
    el(
      "div",
      "figures",
      figure("turns"),
      figure("cut"),
      figure("failed"),
      figure("tokens"),
      figure("cost", (cost) => money(cost, settings.currency)),
    ),
    el(
      "section",
      "",
      el(
        "div",
        "heading",
        el("h2", "", say("runningSessions"), " ", count, " ", el("span", "faint aside", say("andLately"))),
        el("a", { href: "#sessions" }, say("allSessions")),
      ),
      state.listing?.rows?.length > 0 && pager(),
      rows(sessionRow, say("nothingRunning")),
    ),
    el(
      "section",
      "",
      el("h2", "", say("routes")),
      routes.length ? routes.map(route) : el("p", "empty", say("error.no_model")),
    ),
  ];
}
