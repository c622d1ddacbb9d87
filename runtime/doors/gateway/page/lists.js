// Filters, paging, and the frame of a list.
import { el } from "./dom.js";
import { field, number, options } from "./parts.js";
import { change, filterBy, NO_FILTER, PAGE_SIZE, settling, state } from "./store.js";
import { RULES, say } from "./words.js";

export function rows(view, nothing) {
  if (!state.listing) return el("p", "empty", say("loading"));
  if (!state.listing.rows.length) return el("p", "empty", nothing);
  const props = {
    class: `rows ${settling("rows") ? "settling" : ""}`,
    onpointermove: (event) => {
      state.pointerInList = event.pointerType !== "touch";
    },
    onpointerleave: () => change({ pointerInList: false }),
  };
  return el("div", props, state.listing.rows.map(view));
}

/** A link to another list, narrowed to one session. */
export function linkTo(view, { tenant, session }, text) {
  const narrow = () => change({ filter: { ...NO_FILTER, session, tenant: tenant ?? "" } });
  return el("a", { href: `#${view}`, onclick: narrow }, text);
}

function filters() {
  const set = (name) => (event) => filterBy({ ...state.filter, [name]: event.target.value, offset: 0 });
  const input = (name, type) =>
    field(say(name), el("input", { type, value: state.filter[name], oninput: set(name) }));
  const counts = state.listing?.rules;
  const label = (rule) => (counts ? `${rule} (${counts[rule] ?? 0})` : rule);
  const rules = options([["", say("any")], ...RULES.map((rule) => [rule, label(rule)])]);
  return el(
    "div",
    { class: "filters", role: "search" },
    input("q", "search"),
    input("session", "text"),
    input("tenant", "text"),
    input("since", "date"),
    input("until", "date"),
    state.view !== "turns" &&
      field(say("rule"), el("select", { value: state.filter.rule, onchange: set("rule") }, rules)),
    el("button", { key: "reset", onclick: () => filterBy(NO_FILTER) }, say("reset")),
  );
}

function pager() {
  const { offset } = state.filter;
  const total = state.listing?.total ?? 0;
  const go = (to, word, disabled) =>
    el("button", { disabled, onclick: () => filterBy({ ...state.filter, offset: to }) }, say(word));
  return el(
    "div",
    "pager",
    el(
      "span",
      "faint",
      say("range", Math.min(offset + 1, total), Math.min(offset + PAGE_SIZE, total), number(total)),
    ),
    go(Math.max(0, offset - PAGE_SIZE), "newer", !offset),
    go(offset + PAGE_SIZE, "older", offset + PAGE_SIZE >= total),
  );
}

export const listView = (title, view, nothing, ...actions) =>
  el(
    "section",
    "",
    el("div", "heading", el("h1", "", title), ...actions),
    filters(),
    pager(),
    rows(view, nothing),
  );
