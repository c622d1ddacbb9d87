// The view and its filters are in the page's address, so a link, a reload and Back all show the same records.
export const PAGE_SIZE = 25;
export const NO_FILTER = {
  q: "",
  session: "",
  tenant: "",
  exact: "", // Set by a link: this very session, of this very tenant or of none.
  rule: "",
  run: "",
  since: "",
  until: "",
  sort: "",
  page: "",
  period: "",
};
const LISTS = ["runs", "sessions", "hits", "turns"];
const VIEWS = [...LISTS, "run", "turn", "playground", "settings"];

const queryOf = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));

export function addressOf(view, filter = {}) {
  const query = String(queryOf(filter));
  return query ? `#${view}?${query}` : `#${view}`;
}

export function readAddress() {
  const [path, ...query] = location.hash.slice(1).split("?");
  const [name, detail = ""] = path.split("/");
  const given = [...new URLSearchParams(query.join("?"))].filter(([key]) => Object.hasOwn(NO_FILTER, key));
  return {
    view: VIEWS.includes(name) ? name : "monitor",
    detail,
    filter: { ...NO_FILTER, ...Object.fromEntries(given) },
  };
}

export const pageOf = (filter) => Math.max(1, Number.parseInt(filter.page, 10) || 1);

/** Days are the reader's own, from midnight to midnight. */
function secondsAt(day, daysLater) {
  const midnight = new Date(`${day}T00:00`);
  return String(midnight.setDate(midnight.getDate() + daysLater) / 1000 || "");
}

/** Where the gateway has what a view lists, or null. */
export function listingPath({ view, detail, filter, conversation }) {
  const paging = { limit: PAGE_SIZE, offset: (pageOf(filter) - 1) * PAGE_SIZE };
  if (view === "monitor") return `search/sessions?${queryOf({ active: true, sort: "longest", ...paging })}`;
  if (view === "turn" || view === "run") return `${view}s/${encodeURIComponent(detail)}?`;
  if (view === "playground" && conversation.isAsking) {
    return `search/turns?${queryOf({ session: conversation.session, running: true })}`;
  }
  if (!LISTS.includes(view)) return null;
  const { q, session, tenant, exact, rule, run, since, until, sort } = filter;
  const days = { since: secondsAt(since, 0), until: secondsAt(until, 1) };
  const names = exact ? { session } : { session: session.trim(), tenant: tenant.trim(), ignore_case: true };
  const query = queryOf({ q, ...names, rule, run, ...days, sort, ...paging });
  if (exact) query.set("tenant", tenant);
  return `search/${view}?${query}`;
}
