// The shell: it draws the whole page from the state.
import { forgetConversation, restoreConversation } from "./conversation.js";
import { el, show } from "./dom.js";
import { problem } from "./failures.js";
import { alarmCard, hitsView } from "./hits.js";
import { overviewView } from "./overview.js";
import { pill } from "./parts.js";
import { playgroundView } from "./playground.js";
import { keepingThePlace } from "./reading.js";
import { runsView, runView } from "./runs.js";
import { sessionsView } from "./sessions.js";
import { settingsView } from "./settings.js";
import { soundNewHits } from "./sound.js";
import { change, keepUp, onChange, openView, state } from "./store.js";
import { turnsView, turnView } from "./turns.js";
import { chinese, locale, say } from "./words.js";

const TABS = {
  monitor: overviewView,
  runs: runsView,
  sessions: sessionsView,
  hits: hitsView,
  turns: turnsView,
  playground: playgroundView,
  settings: settingsView,
};
const VIEWS = { ...TABS, turn: turnView, run: runView };
const TAB_OF = { turn: "turns", run: "runs" };
const dark = () =>
  localStorage.theme ? localStorage.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;

function header() {
  const prefer = (name, value) => () => {
    localStorage[name] = value;
    change();
  };
  const current = TAB_OF[state.view] ?? state.view;
  const link = (name) => el("a", { href: `#${name}`, "aria-current": name === current && "page" }, say(name));
  const logOut = { method: "post", action: "/logout", onsubmit: forgetConversation };
  return el(
    "header",
    "",
    el("span", "brand", el("img", { src: "/page/icon.svg", alt: "", width: 26, height: 26 }), "turnward"),
    el("nav", "", Object.keys(TABS).map(link)),
    el(
      "div",
      "facts",
      el(
        "span",
        { role: "status" },
        state.online !== null && pill(state.online ? "good" : "bad", say(state.online ? "live" : "offline")),
      ),
      el("button", { class: "quiet", onclick: prefer("language", chinese() ? "en" : "zh") }, say("language")),
      el(
        "button",
        { class: "quiet", onclick: prefer("theme", dark() ? "light" : "dark") },
        say(dark() ? "light" : "dark"),
      ),
      state.overview?.login && el("form", logOut, el("button", "quiet", say("logOut"))),
    ),
  );
}

const banners = ({ problems, settings }) => [
  !settings.guard.enabled &&
    el(
      "p",
      { class: "banner", role: "status" },
      say("guardIsOff"),
      " ",
      el("a", { href: "#settings" }, say("turnItOn")),
    ),
  problems.map((message) => problem({ code: "degraded", message })),
];

/** It floats, so that it moves no row from under the pointer. */
function message() {
  const { refusal, notice } = state;
  const close = () => change({ refusal: null, notice: null });
  return (
    (refusal || notice) &&
    el(
      "div",
      "message",
      refusal ? problem(refusal) : el("p", "", say(notice[0], ...notice.slice(1))),
      el("button", { class: "quiet", onclick: close }, say("close")),
    )
  );
}

function draw() {
  const { overview } = state;
  const card = overview && alarmCard();
  const hadFocus = document.activeElement?.closest(".alarm");
  document.documentElement.lang = locale();
  document.documentElement.dataset.theme = localStorage.theme ?? "";
  document.title = card ? `(${overview.unread}) turnward` : "turnward";
  const page = [
    card, // First, so that Tab reaches it first.
    header(),
    el("div", "problems", overview && banners(overview)),
    el("div", { class: "messages", role: "status" }, message()),
    el(
      "main",
      { key: state.view, class: state.online === false && "stale" },
      overview && VIEWS[state.view](),
    ),
  ];
  keepingThePlace(() => show(document.body, page));
  /** @type {HTMLElement} */
  const currentTab = document.querySelector("nav [aria-current]");
  if (hadFocus && !card) currentTab.focus({ preventScroll: true });
  if (overview) soundNewHits(overview);
}

onChange(draw);
addEventListener("hashchange", openView);
restoreConversation();
await openView();
keepUp();
