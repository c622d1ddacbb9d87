// The shell: it draws the whole page from the state.
import { el, show } from "./dom.js";
import { alarmCard, hitsView } from "./hits.js";
import { overviewView } from "./overview.js";
import { pill, problem } from "./parts.js";
import { playgroundView } from "./playground.js";
import { sessionsView } from "./sessions.js";
import { settingsView } from "./settings.js";
import { soundNewHits } from "./sound.js";
import { change, keepUp, onChange, openView, state } from "./store.js";
import { turnsView, turnView } from "./turns.js";
import { chinese, locale, say } from "./words.js";

const TABS = {
  monitor: overviewView,
  sessions: sessionsView,
  hits: hitsView,
  turns: turnsView,
  playground: playgroundView,
  settings: settingsView,
};
const VIEWS = { ...TABS, turn: turnView };
const dark = () =>
  localStorage.theme ? localStorage.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;

function header() {
  const prefer = (name, value) => () => {
    localStorage[name] = value;
    change();
  };
  const current = state.view === "turn" ? "turns" : state.view;
  const link = (name) => el("a", { href: `#${name}`, "aria-current": name === current && "page" }, say(name));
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
      state.overview?.login &&
        el("form", { method: "post", action: "/logout" }, el("button", "quiet", say("logOut"))),
    ),
  );
}

function draw() {
  const { overview, refusal } = state;
  const failures = [refusal, ...(overview?.problems ?? []).map((message) => ({ message }))].filter(Boolean);
  const card = overview && alarmCard();
  const hadFocus = document.activeElement?.closest(".alarm");
  document.documentElement.lang = locale();
  document.documentElement.dataset.theme = localStorage.theme ?? "";
  document.title = card ? `(${overview.unread}) turnward` : "turnward";
  const page = el(
    "body",
    "",
    header(),
    el("div", { key: "problems", class: "problems" }, failures.map(problem)),
    el(
      "main",
      { key: state.view, class: state.online === false && "stale" },
      overview && VIEWS[state.view](),
    ),
    card,
  );
  show(document.body, page.children);
  /** @type {HTMLElement} */
  const currentTab = document.querySelector("nav [aria-current]");
  if (hadFocus && !card) currentTab.focus();
  if (overview) soundNewHits(overview);
}

onChange(draw);
addEventListener("hashchange", openView);
await openView();
keepUp();
