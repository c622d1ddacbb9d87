// All that the page knows, and how it keeps up with the gateway. It polls, so a tab holds no connection.
const POLL_MS = 1000;
const PATIENCE_MS = 6000;
const SETTLE_MS = 500;
export const PAGE_SIZE = 25;
export const NO_FILTER = { q: "", session: "", tenant: "", rule: "", since: "", until: "", offset: 0 };

export const state = {
  view: "monitor",
  detail: "",
  online: null,
  overview: null,
  listing: null,
  pointerInList: false,
  filter: NO_FILTER,
  settledAt: {},
  refusal: null,
  edits: {},
  ask: { text: "", mode: "best", n: 3, checks: [] },
  conversation: { session: null, exchanges: [] },
};

let listener;
let due = false;
let asked = 0;
let shown = 0;

export function onChange(draw) {
  listener = draw;
}

export function change(patch = {}) {
  Object.assign(state, patch);
  if (due) return;
  due = true;
  setTimeout(() => {
    due = false;
    listener();
  }, 30);
}

/** For a moment after something has moved, a click on it was aimed at what was there before. */
export const settling = (what) => performance.now() < (state.settledAt[what] ?? 0);

function unsettle(what) {
  state.settledAt[what] = performance.now() + SETTLE_MS;
  setTimeout(change, SETTLE_MS);
}

/** Throws a failure, with a `code`. */
export async function call(path, body) {
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  let response;
  let answer;
  try {
    response = await fetch(`/api/${path}`, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) });
    answer = await response.json();
  } catch {
    throw { code: "disconnected" };
  }
  if (response.status === 401) location.reload(); // To the login form.
  if (!response.ok) throw answer.error;
  return answer;
}

export async function act(path, body, tenant) {
  const query = tenant ? `?${new URLSearchParams({ tenant })}` : "";
  change({
    refusal: await call(path + query, body).then(
      () => null,
      (failure) => failure,
    ),
  });
  await refresh({ asked: true });
}

export function filterBy(filter) {
  change({ filter, pointerInList: false });
  refresh({ asked: true });
}

export function openView() {
  const [name, detail = ""] = location.hash.slice(1).split("/");
  const view = ["sessions", "hits", "turns", "turn", "playground", "settings"].includes(name)
    ? name
    : "monitor";
  change({
    view,
    detail,
    listing: null,
    pointerInList: false,
    refusal: null,
    filter: { ...state.filter, offset: 0 },
  });
  return refresh({ asked: true });
}

function listingPath() {
  if (state.view === "monitor") return `search/sessions?running=true&limit=${PAGE_SIZE}`;
  if (state.view === "turn") return `turns/${encodeURIComponent(state.detail)}`;
  if (!["sessions", "hits", "turns"].includes(state.view)) return null;
  const { since, until, rule, ...rest } = state.filter;
  const seconds = (day, clock) => day && new Date(`${day}T${clock}`).getTime() / 1000;
  const days = { since: seconds(since, "00:00"), until: seconds(until, "23:59:59.999") };
  const given = Object.entries({ ...rest, ...days, rule, limit: PAGE_SIZE }).filter(([, value]) => value);
  return `search/${state.view}?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}`;
}

export const rowKey = (row) => row.id ?? JSON.stringify([row.tenant, row.session]);

/** While the pointer or the focus is in a list, its rows stay where they are, and only their contents change. */
function steadied(fresh) {
  const before = state.listing?.rows;
  if (!before || !fresh?.rows) return fresh;
  if (state.pointerInList || document.activeElement?.closest(".rows")) {
    const now = new Map(fresh.rows.map((row) => [rowKey(row), row]));
    const gone = (row) => ({ ...row, state: row.state && { ...row.state, running: [] } });
    if (before.length) return { ...fresh, rows: before.map((row) => now.get(rowKey(row)) ?? gone(row)) };
  }
  if (before.some((row, place) => fresh.rows[place] && rowKey(fresh.rows[place]) !== rowKey(row)))
    unsettle("rows");
  return fresh;
}

export async function refresh(options = {}) {
  const mine = ++asked;
  const path = listingPath();
  if (options.asked) shown = mine; // Answers from before would undo it on screen.
  try {
    const missing = (failure) => (failure.code === "not_found" ? { missing: true } : Promise.reject(failure));
    const [overview, listing] = await Promise.all([call("overview"), path && call(path).catch(missing)]);
    if (mine < shown) return;
    shown = mine;
    if (state.overview?.card && overview.card?.id !== state.overview.card.id) unsettle("card");
    const refusal = state.refusal?.code === "disconnected" && !state.online ? null : state.refusal;
    change({ online: true, overview, refusal, listing: steadied(listing) });
  } catch {
    if (mine >= shown) change({ online: false });
  }
}

export async function keepUp() {
  await refresh();
  setTimeout(keepUp, POLL_MS);
}
