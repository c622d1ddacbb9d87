// The guard's hits, and the card for the one that most needs reading.
import { el } from "./dom.js";
import { original } from "./failures.js";
import { dayFilters, linkTo, listView, nameFilters, ruleFilter, searchFilter, sortMenu } from "./lists.js";
import { dotted, pill, when, who } from "./parts.js";
import { act, attempt, settling, state, turnTo } from "./store.js";
import { chinese, explain, ruleName, say } from "./words.js";

const IDS_A_REQUEST = 10000;

function fate({ cancelled, retried, recovered, candidate, tool }) {
  if (!cancelled) return pill("warn", say("notCut"));
  if (recovered) return pill("good", say("recovered"));
  if (retried) return pill("warn", say(recovered === false ? "notRecovered" : "retried"));
  if (tool) return pill("warn", say("cutInATool"));
  return pill("bad", Number.isInteger(candidate) ? say("candidateCut", candidate + 1) : say("cut"));
}

const unit = (hit) => (hit.unit.trim() ? hit.unit : JSON.stringify(hit.unit));
const facts = (hit) =>
  el("span", "faint", dotted(say(hit.stream), ruleName(hit.rule), say("times", hit.repeats)));

/** A hit that an earlier release stored does not know its turn's id. */
const linkToItsTurn = (hit) =>
  hit.turn_id
    ? el("a", { href: `#turn/${hit.turn_id}` }, who(hit))
    : linkTo("turns", hit, who(hit), { q: hit.turn });

export function hitRow(hit) {
  const summary = hit.stream === "tool" && hit.summary;
  return el(
    "div",
    { key: hit.id, class: "row hit" },
    el("div", "heading", linkToItsTurn(hit), el("span", "faint", when(hit.time))),
    el(
      "div",
      "facts",
      fate(hit),
      facts(hit),
      el("span", "", explain(hit.rule), chinese() && original(summary)),
    ),
    el("pre", { tabindex: 0 }, (!chinese() && summary) || unit(hit)),
  );
}

/** The hits are read before the question is put, so one that comes while it is open is left alone. */
async function afterAsking(question, path, isMeant) {
  const answer = await attempt("hits");
  const ids = answer?.hits.filter(isMeant).map((hit) => hit.id) ?? [];
  if (!ids.length || !confirm(say(question, ids.length))) return false;
  for (let first = 0; first < ids.length; first += IDS_A_REQUEST) {
    if (!(await act(path, { ids: ids.slice(first, first + IDS_A_REQUEST) }))) return false;
  }
  return true;
}

export function hitsView() {
  const clear = async () => (await afterAsking("clearSure", "hits/clear", () => true)) && turnTo(1);
  return listView({
    title: say("hits"),
    actions: el("button", { class: "danger", onclick: clear }, say("clear")),
    filters: [searchFilter(), nameFilters(), dayFilters(), ruleFilter(), sortMenu()],
    row: hitRow,
    nothing: say("noHits"),
  });
}

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) document.getElementById("got-it")?.focus();
});

/** One at a time. For a moment after another has taken its place, a click is taken to be for the old one. */
export function alarmCard() {
  const { card, unread, last_hit: lastSeen, settings } = state.overview;
  if (!card || !settings.guard.alarm) return null;
  const dismiss = (event) =>
    event.detail < 2 && !settling("card") && act("hits/acknowledge", { ids: [card.id] });
  const isCounted = (hit) => hit.alarm && !hit.acknowledged && hit.time <= lastSeen;
  const dismissAll = () => afterAsking("dismissSure", "hits/acknowledge", isCounted);
  const gotIt = { id: "got-it", class: "primary", "aria-keyshortcuts": "Escape", onclick: dismiss };
  return el(
    "aside",
    { key: "alarm", class: `alarm ${settling("card") ? "settling" : ""}`, role: "alert" },
    el(
      "div",
      { class: "about", tabindex: 0 },
      el("div", "facts", fate(card), who(card), facts(card)),
      el("code", "", unit(card)),
    ),
    el("span", "faint keys", say("escapeComesHere")),
    el(
      "div",
      "buttons",
      el("button", gotIt, say("gotIt")),
      el("button", { onclick: dismissAll, disabled: unread < 2 }, say("dismissAll", unread)),
    ),
  );
}
