// The playground's turns: starting them, folding their events into the state, and keeping them for a reload.
import { Turnward } from "/turnward.js";
import { VERIFIED } from "./declared.js";
import { call, change, state } from "./store.js";

const KEPT_AS = "conversation";

// Before the client's own listener, which stops the turn and would blame the connection.
addEventListener("pagehide", () => {
  const last = state.conversation.exchanges.at(-1);
  if (last && !isOver(last)) last.error = { code: "page_left" };
  keep();
});
export const client = new Turnward();
client.addEventListener("status", () => change());

/** By exchange, the HTML of its texts. It is not kept, since the gateway can render them again. */
const rendered = new WeakMap();
let turn = null;

/** A check that was ticked may have gone from the settings since. */
const tickedChecks = () =>
  state.ask.checks.filter((name) => Object.hasOwn(state.overview.settings.checks ?? {}, name));

function modeOptions({ mode, n }) {
  const drawing = { n, checks: tickedChecks(), models: [], accept: null, refine: false };
  return {
    plain: { verify: false },
    best: { verify: { ...drawing, strategy: null } },
    accept: { verify: { ...drawing, strategy: null, accept: VERIFIED } },
    vote: { verify: { ...drawing, strategy: "vote" } },
    agent: { verify: false, preset: "deep_verifier", track: true },
  }[mode];
}

/** The page sends the conversation that it shows, so nothing depends on what a gateway remembers. */
function messagesOf({ question, ended }) {
  const messages = ended?.messages ?? [];
  const hasAnAnswer = messages.length > 0 && ended.text.trim() !== "";
  const hasToolCalls = messages.some((message) => message.role === "tool");
  return hasAnAnswer || hasToolCalls ? [{ role: "user", content: question }, ...messages] : [];
}

export const isLeftOut = (exchange) => isOver(exchange) && !messagesOf(exchange).length;
export const isOver = (exchange) => Boolean(exchange.ended || exchange.error);

export async function ask() {
  const { conversation } = state;
  const question = state.ask.text.trim();
  if (!question || conversation.isAsking) return;
  conversation.session ??= `playground-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
  const messages = [...conversation.exchanges.flatMap(messagesOf), { role: "user", content: question }];
  turn = client.start({ session: conversation.session, messages, ...modeOptions(state.ask) });
  const exchange = {
    name: turn.name,
    question,
    own: newCard(null),
    candidates: [],
    progress: [],
    views: {},
    places: {},
    heard: Date.now(),
    ended: null,
    error: null,
  };
  conversation.exchanges.push(exchange);
  conversation.isAsking = true;
  change({ ask: { ...state.ask, text: "" } });
  try {
    for await (const event of turn) {
      fold(exchange, event);
      change();
    }
    render(exchange, exchange.ended.text);
  } catch ({ code, message }) {
    exchange.error ??= { code, message };
    state.ask.text ||= question;
  }
  conversation.isAsking = false;
  keep();
  change();
}

export function stop() {
  state.conversation.exchanges.at(-1).stopping = true;
  turn.cancel();
  change();
}

const newCard = (index) => ({ index, steps: [], hit: null, retried: false, end: null });

/** Earlier candidates get their cards too, so that none is later put in front of one that is being read. */
function cardOf(exchange, index = null) {
  if (index === null) return exchange.own;
  while (exchange.candidates.length <= index) exchange.candidates.push(newCard(exchange.candidates.length));
  return exchange.candidates[index];
}

function stepOf(card, number = 0) {
  if (card.steps.at(-1)?.number !== number) card.steps.push({ number, reasoning: "", answer: "", calls: [] });
  return card.steps.at(-1);
}

function fold(exchange, event) {
  const card = cardOf(exchange, event.candidate);
  const isText = event.stream !== "tool";
  exchange.heard = Date.now();
  if (event.type === "delta" && isText) {
    stepOf(card, event.step)[event.stream] += event.text;
  } else if (event.type === "discard") {
    const step = stepOf(card, event.step);
    if (isText) step[event.stream] = [...step[event.stream]].slice(0, event.keep).join("");
    card.retried ||= Boolean(card.hit);
    card.hit = null;
  } else if (event.type === "hit" && !event.tool) {
    card.hit = event;
  } else if (event.type === "candidate") {
    card.end = event;
  } else if (event.type === "scores") {
    exchange.scores = event.scores;
  } else if (event.type === "progress") {
    // A score that arrives just as the turn ends is followed by word that nobody waited for it.
    if (!exchange.progress.some((known) => known.step === event.step)) exchange.progress.push(event);
  } else if (event.type === "tool_call" || event.type === "tool_result") {
    const { calls } = stepOf(card, event.step);
    const known = calls.find((one) => one.id === event.id);
    if (known) Object.assign(known, event);
    else calls.push(event);
  } else if (event.type === "ended") {
    exchange.ended = event;
  }
}

export const htmlOf = (exchange, text) => rendered.get(exchange)?.get(text);

/** If it cannot be rendered, it stays as it was written. */
export async function render(exchange, text) {
  if (!text || htmlOf(exchange, text)) return;
  const answer = await call("markdown", { text }).catch(() => null);
  if (!rendered.has(exchange)) rendered.set(exchange, new Map());
  rendered.get(exchange).set(text, answer?.html);
  change();
}

/** In this tab only, and within the room that the browser gives it. */
function keep() {
  const { conversation, ask } = state;
  try {
    sessionStorage.setItem(KEPT_AS, JSON.stringify({ conversation, ask }));
    conversation.isTooLongToKeep = false;
  } catch {
    sessionStorage.removeItem(KEPT_AS);
    conversation.isTooLongToKeep = true;
  }
}

export function restoreConversation() {
  const kept = JSON.parse(sessionStorage.getItem(KEPT_AS));
  if (!kept) return;
  for (const exchange of kept.conversation.exchanges) exchange.places ??= {}; // An older page kept none.
  change({ ask: kept.ask, conversation: { ...kept.conversation, isAsking: false } });
  for (const exchange of kept.conversation.exchanges) render(exchange, exchange.ended?.text);
}

export function newConversation() {
  change({ conversation: { session: null, exchanges: [], isAsking: false, isTooLongToKeep: false } });
  keep();
}

export function forgetConversation() {
  state.ask.text = "";
  newConversation();
}
