// The playground's turns: starting them, and folding their events into the state.
import { Turnward } from "/turnward.js";
import { VERIFIED } from "./declared.js";
import { call, change, state } from "./store.js";

export const client = new Turnward();
client.addEventListener("status", () => change());

function modeOptions({ mode, n, checks }) {
  const drawing = { n, checks, models: [], accept: null, refine: false };
  return {
    plain: { verify: false },
    best: { verify: { ...drawing, strategy: null } },
    accept: { verify: { ...drawing, strategy: null, accept: VERIFIED } },
    vote: { verify: { ...drawing, strategy: "vote" } },
    agent: { verify: false, preset: "deep_verifier", track: true },
  }[mode];
}

export const running = () => state.conversation.exchanges.find((exchange) => !exchange.turn.over);

export async function ask() {
  const { conversation } = state;
  const question = state.ask.text.trim();
  if (!question || running()) return;
  conversation.session ??= `playground-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
  const turn = client.start({ session: conversation.session, message: question, ...modeOptions(state.ask) });
  const exchange = {
    question,
    turn,
    cards: new Map(),
    calls: new Map(),
    progress: [],
    html: new Map(),
    heard: Date.now(),
  };
  conversation.exchanges.push(exchange);
  change({ ask: { ...state.ask, text: "" } });
  const clock = setInterval(change, 1000);
  try {
    for await (const event of turn) {
      fold(exchange, event);
      change();
    }
    await render(exchange, turn.ended.text);
  } catch {
    change({ ask: { ...state.ask, text: state.ask.text || question } }); // `turn.error` says why.
  }
  clearInterval(clock);
}

export function stop() {
  const exchange = running();
  exchange.stopping = true;
  exchange.turn.cancel();
  change();
}

function fold(exchange, event) {
  const cardOf = (index = null) => {
    if (!exchange.cards.has(index))
      exchange.cards.set(index, { index, answer: "", reasoning: "", tool: "", step: 0 });
    return exchange.cards.get(index);
  };
  exchange.heard = Date.now();
  if (event.type === "delta") {
    const card = cardOf(event.candidate);
    if ((event.step ?? 0) !== card.step)
      Object.assign(card, { step: event.step ?? 0, answer: "", reasoning: "" });
    card[event.stream] += event.text;
  } else if (event.type === "discard") {
    const card = cardOf(event.candidate);
    Object.assign(card, {
      [event.stream]: [...card[event.stream]].slice(0, event.keep).join(""),
      retried: true,
      hit: null,
    });
  } else if (event.type === "hit" && !event.tool) {
    cardOf(event.candidate).hit = event;
  } else if (event.type === "candidate") {
    const card = Object.assign(cardOf(event.candidate), { end: event });
    if (event.outcome === "completed") render(exchange, card.answer);
  } else if (event.type === "scores") {
    exchange.scores = event.scores;
  } else if (event.type === "progress") {
    exchange.progress.push(event);
  } else if (event.type === "tool_call" || event.type === "tool_result") {
    exchange.calls.set(event.id, { ...exchange.calls.get(event.id), ...event });
  }
}

/** If it cannot be rendered, it stays as plain text. */
async function render(exchange, text) {
  if (!text || exchange.html.has(text)) return;
  const rendered = await call("markdown", { text }).catch(() => null);
  if (rendered) exchange.html.set(text, rendered.html);
  change();
}
