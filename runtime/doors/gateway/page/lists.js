// Filters, paging, and the frame of a list.
import { addressOf, NO_FILTER, PAGE_SIZE, pageOf } from "./address.js";
import { el } from "./dom.js";
import { problem } from "./failures.js";
import { field, number, options, pill } from "./parts.js";
import { filterBy, settling, state, turnTo } from "./store.js";
import { RULES, ruleName, say } from "./words.js";

/** What stands in place of a listing that is not there, or null. */
export function absence(ifNotFound) {
  const { listing } = state;
  if (!listing) return el("p", "empty", say("loading"));
  if (listing.failure?.code === "not_found") return el("p", "empty", ifNotFound);
  return listing.failure ? problem(listing.failure) : null;
}

/** A row that is no longer on record keeps its place and its size while the order is held. */
const gone = (row) => ({ ...row, props: { ...row.props, inert: true, "data-gone": say("gone") } });

export function rows(view, nothing) {
  if (absence(nothing)) return absence(nothing);
  if (!state.listing.rows.length) return el("p", "empty", nothing);
  const each = state.listing.rows.map((row) => (row.isGone ? gone(view(row)) : view(row)));
  return el("div", `rows ${settling("rows") ? "settling" : ""}`, each);
}

/** A link to another list, narrowed to this very session. */
export const linkTo = (view, { tenant, session }, text, filter = {}) =>
  el("a", { href: addressOf(view, { session, tenant, exact: "1", ...filter }) }, text);

function input(name, type) {
  const isAName = ["session", "tenant"].includes(name);
  const oninput = ({ target }) => filterBy({ [name]: target.value, ...(isAName && { exact: "" }) });
  const placeholder = name === "tenant" && state.filter.exact && say("noTenant");
  return field(say(name), el("input", { type, placeholder, value: state.filter[name], oninput }));
}

function menu(name, pairs) {
  const onchange = ({ target }) => filterBy({ [name]: target.value });
  return field(say(name), el("select", { value: state.filter[name], onchange }, options(pairs)));
}

export const searchFilter = () => input("q", "search");
export const nameFilters = () => [input("session", "text"), input("tenant", "text")];
export const dayFilters = () => [input("since", "date"), input("until", "date")];

export function ruleFilter() {
  const counts = state.listing?.rules;
  const label = (rule) => (counts ? `${ruleName(rule)} (${counts[rule] ?? 0})` : ruleName(rule));
  return menu("rule", [["", say("any")], ...RULES.map((rule) => [rule, label(rule)])]);
}

export const sortMenu = (...orders) =>
  menu("sort", [["", say("sort.newest")], ...["oldest", ...orders].map((one) => [one, say(`sort.${one}`)])]);

export function pager() {
  const page = pageOf(state.filter);
  const total = state.listing?.total ?? 0;
  const first = Math.min((page - 1) * PAGE_SIZE + 1, total);
  const last = Math.min(page * PAGE_SIZE, total);
  const isNewestFirst = !state.filter.sort && state.view !== "monitor";
  const go = (to, word, disabled) => el("button", { disabled, onclick: () => turnTo(to) }, say(word));
  return el(
    "div",
    "pager",
    el(
      "span",
      "faint",
      state.listing?.rows && say("range", number(first), number(last), number(total)),
      state.listing?.isHeld && ` · ${say("held")}`,
    ),
    go(page - 1, isNewestFirst ? "newer" : "previous", page === 1),
    go(page + 1, isNewestFirst ? "older" : "next", last >= total),
  );
}

/** A date that is half typed is no filter, so drawing alone would leave it. */
function reset({ target }) {
  for (const date of target.closest(".filters").querySelectorAll("[type=date]")) date.value = "";
  filterBy(NO_FILTER);
}

export const listView = ({ title, actions = null, filters, row, nothing }) =>
  el(
    "section",
    "",
    el("div", "heading", el("h1", "", title), actions),
    el(
      "div",
      { class: "filters", role: "search" },
      filters,
      state.filter.run && pill("", say("ofRun", state.filter.run)),
      el("button", { onclick: reset }, say("reset")),
    ),
    pager(),
    rows(row, nothing),
  );
