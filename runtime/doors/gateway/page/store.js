// All that the page knows, and how it keeps up with the gateway. It polls, so a tab holds no connection.
import { addressOf, listingPath, PAGE_SIZE, pageOf, readAddress } from "./address.js";

const POLL_MS = 1000;
const PATIENCE_MS = 6000;
const SETTLE_MS = 500;
const NOTICE_MS = 10000;

export const state = {
  ...readAddress(),
  online: null,
  overview: null,
  listing: null,
  settledAt: {},
  refusal: null,
  notice: null,
  originals: new Set(), // The gateway's English messages that the reader of another language has opened.
  edits: {},
  ask: { text: "", mode: "best", n: 3, checks: [] },
  conversation: { session: null, exchanges: [], isAsking: false, isTooLongToKeep: false },
};

let listener;
let due = false;
let asked = 0;
let shown = 0;
let pointerType = "";

addEventListener("pointerover", (event) => {
  pointerType = event.pointerType;
});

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

/** Resolves to the gateway's answer, or to null if there is a refusal to show. */
export async function attempt(path, body) {
  try {
    const answer = await call(path, body);
    change({ refusal: null });
    return answer;
  } catch (refusal) {
    change({ refusal, notice: null });
    return null;
  }
}

export async function act(path, body, tenant) {
  const answer = await attempt(tenant ? `${path}?${new URLSearchParams({ tenant })}` : path, body);
  await refresh({ asked: true });
  return answer;
}

/** Says for a while what came of a click. `words` are the arguments of `say`. */
export function tell(...words) {
  change({ notice: words });
  setTimeout(() => state.notice === words && change({ notice: null }), NOTICE_MS);
}

/** Any other filter goes back to the first page. */
export function filterBy(patch) {
  const filter = { ...state.filter, page: "", ...patch };
  history.replaceState(null, "", addressOf(state.view, filter));
  change({ filter });
  refresh({ asked: true });
}

export function openView() {
  change({ ...readAddress(), listing: null, refusal: null });
  return refresh({ asked: true });
}

/** A click leaves the focus behind it, so only a keyboard's focus counts. A touch leaves its hover behind. */
function isInAList() {
  const isPointedAt = pointerType !== "touch" && document.querySelector(".rows:hover");
  return isPointedAt || document.querySelector(".rows :focus-visible");
}

/** While the reader is in a list its rows keep their order, and each is still as the gateway has it now. */
function steadied(fresh) {
  const before = state.listing?.rows;
  if (!before?.length || !fresh?.rows || fresh.path !== state.listing.path) return fresh;
  const ids = (rows) => rows.map((row) => row.id).join();
  if (ids(before) === ids(fresh.rows)) return fresh;
  if (isInAList()) {
    const now = new Map([...fresh.rows, ...fresh.held].map((row) => [row.id, row]));
    return { ...fresh, isHeld: true, rows: before.map((row) => now.get(row.id) ?? { ...row, isGone: true }) };
  }
  if (before.some((row, place) => fresh.rows[place] && fresh.rows[place].id !== row.id)) unsettle("rows");
  return fresh;
}

async function readListing(path) {
  const held = state.listing?.rows?.map((row) => row.id).join() ?? "";
  try {
    return { ...(await call(`${path}&${new URLSearchParams({ held })}`)), path };
  } catch (failure) {
    if (failure.code === "disconnected") throw failure;
    return { failure };
  }
}

function overviewPath() {
  const { period } = state.filter;
  return ["day", "week"].includes(period) ? `overview?period=${period}` : "overview";
}

export async function refresh(options = {}) {
  const mine = ++asked;
  const path = listingPath(state);
  if (options.asked) shown = mine; // Answers from before would undo it on screen.
  try {
    const [overview, fresh] = await Promise.all([call(overviewPath()), path && readListing(path)]);
    if (mine < shown) return;
    shown = mine;
    if (state.overview?.card && overview.card?.id !== state.overview.card.id) unsettle("card");
    const refusal = state.refusal?.code === "disconnected" && !state.online ? null : state.refusal;
    const listing = steadied(fresh);
    const isPastTheEnd = listing?.rows?.length === 0 && pageOf(state.filter) > 1;
    change({ online: true, overview, refusal, listing: isPastTheEnd ? null : listing });
    if (isPastTheEnd) turnTo(Math.ceil(listing.total / PAGE_SIZE));
  } catch {
    if (mine >= shown) change({ online: false });
  }
}

export const turnTo = (page) => filterBy({ page: page > 1 ? String(page) : "" });

export async function keepUp() {
  await refresh();
  setTimeout(keepUp, POLL_MS);
}
