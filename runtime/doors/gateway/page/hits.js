// The guard's hits, and the card for the oldest that nobody has read.
import { el } from "./dom.js";
import { linkTo, listView } from "./lists.js";
import { pill, when, who } from "./parts.js";
import { act, settling, state } from "./store.js";
import { explain, say } from "./words.js";

function fate({ cancelled, candidate }) {
  if (!cancelled) return pill("warn", say("notCut"));
  return pill("bad", Number.isInteger(candidate) ? say("candidateCut", candidate + 1) : say("cut"));
}

const unit = (hit) => (hit.unit.trim() ? hit.unit : JSON.stringify(hit.unit));
const facts = (hit) => el("span", "faint", `${say(hit.stream)} · ${hit.rule} · ${say("times", hit.repeats)}`);

const hitRow = (hit) =>
  el(
    "div",
    { key: hit.id, class: "row hit" },
    el("div", "heading", linkTo("turns", hit, who(hit)), el("span", "faint", when(hit.time))),
    el("div", "facts", fate(hit), facts(hit), el("span", "", explain(hit.rule))),
    el("pre", { tabindex: 0 }, hit.summary && hit.stream === "tool" ? hit.summary : unit(hit)),
  );

export function hitsView() {
  const clear = () => confirm(say("clearSure")) && act("hits/clear", {});
  return listView(
    say("hits"),
    hitRow,
    say("noHits"),
    el("button", { class: "danger", onclick: clear }, say("clear")),
  );
}

/** One at a time, and newer ones wait behind it, so that a click can only be for the card that was read. */
export function alarmCard() {
  const { card, unread, settings } = state.overview;
  if (!card || !settings.guard.alarm) return null;
  const dismiss = (event) =>
    event.detail < 2 && !settling("card") && act("hits/acknowledge", { ids: [card.id] });
  const dismissAll = () => confirm(say("dismissSure", unread)) && act("hits/acknowledge", {});
  return el(
    "aside",
    { key: "alarm", class: `alarm ${settling("card") ? "settling" : ""}`, role: "alert" },
    el(
      "div",
      { class: "about", tabindex: 0 },
      el("div", "facts", fate(card), who(card), facts(card)),
      el("code", "", unit(card)),
    ),
    el(
      "div",
      "buttons",
      el("button", { class: "primary", onclick: dismiss }, say("gotIt")),
      el("button", { onclick: dismissAll, disabled: unread < 2 }, say("dismissAll", unread)),
    ),
  );
}
