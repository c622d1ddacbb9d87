// What one writer in the playground produced, step by step: its reasoning, its words and its tool calls.
import { htmlOf, isOver, render } from "./conversation.js";
import { el } from "./dom.js";
import { original, problem } from "./failures.js";
import { pill } from "./parts.js";
import { newPlace } from "./places.js";
import { change, tell } from "./store.js";
import { standing } from "./verdicts.js";
import { chinese, say } from "./words.js";

/** A page that is served over plain HTTP has no clipboard, except on loopback. */
async function copy(text, showRaw) {
  try {
    await navigator.clipboard.writeText(text);
    tell("copied");
  } catch {
    showRaw();
    tell("cannotCopy");
  }
}

/** One element holds the text from its first word to its last view, so that it keeps the focus. */
function passage(exchange, { key, label, text, isGrowing, isTheAnswer = false }) {
  const choose = async (view) => {
    exchange.views[key] = view;
    change();
    if (view !== "formatted") return;
    await render(exchange, text);
    if (!htmlOf(exchange, text)) tell("cannotFormat");
  };
  const view = exchange.views[key] ?? (isTheAnswer ? "formatted" : "raw");
  const html = view === "formatted" && !isGrowing ? htmlOf(exchange, text) : undefined;
  const toggle = { class: "link", disabled: isGrowing, onclick: () => choose(html ? "raw" : "formatted") };
  exchange.places[key] ??= newPlace(isGrowing);
  const box = {
    class: `text ${html ? "markdown" : "plain"}`,
    tabindex: 0,
    html,
    place: exchange.places[key],
  };
  return el(
    "div",
    { key, class: `passage ${label}` },
    el(
      "div",
      "tools",
      el("span", "faint", say(label)),
      el("button", toggle, say(html ? "showRaw" : "showFormatted")),
      el("button", { class: "link", onclick: () => copy(text, () => choose("raw")) }, say("copy")),
    ),
    el("div", box, text),
  );
}

/** The playground's tools are all built in, and each gives its result as JSON. */
export const resultOf = (call) =>
  call.type === "tool_result" && !call.error ? JSON.parse(call.content) : null;

function callStanding(call, exchange) {
  if (call.type !== "tool_result") return pill("", say(isOver(exchange) ? "noResult" : "noResultYet"));
  if (call.error) return pill("bad", say("failed"));
  const result = resultOf(call);
  if ("verified" in result) return standing(result);
  return result.grading === "partial" ? pill("warn", say("partlyGraded")) : pill("good", say("completed"));
}

function toolCall(call, exchange) {
  const failure = resultOf(call)?.error;
  const isFolded = chinese() && call.content;
  return el(
    "div",
    { key: `call ${call.id}`, class: "call" },
    el("div", "facts", el("h3", "", `${say("tool")} ${call.name}`), callStanding(call, exchange)),
    failure && problem(failure),
    call.arguments && el("pre", { tabindex: 0 }, call.arguments),
    isFolded ? el("p", "", original(call.content)) : call.content && el("pre", { tabindex: 0 }, call.content),
  );
}

/** `answer` is the turn's own, once it has ended. It takes the place of the last words that streamed. */
export function transcript(exchange, card, answer = "") {
  const isWriting = !isOver(exchange) && !card.end;
  const last = card.steps.at(-1);
  const needsAStep = answer && (!last || (last.calls.length > 0 && last.answer !== answer));
  const steps = needsAStep ? [...card.steps, { number: -1, reasoning: "", answer, calls: [] }] : card.steps;
  return steps.map((step) => {
    const key = `${card.index} ${step.number}`;
    const isGrowing = isWriting && step === last && !step.calls.length;
    const isTheAnswer = card.index === null && step === steps.at(-1) && !step.calls.length;
    const text = (isTheAnswer && answer) || step.answer;
    const label = step.calls.length ? "beforeTheCall" : "answer";
    return [
      step.reasoning &&
        passage(exchange, { key: `${key} thought`, label: "reasoning", text: step.reasoning, isGrowing }),
      text.trim() && passage(exchange, { key, label, text, isGrowing, isTheAnswer }),
      step.calls.map((call) => toolCall(call, exchange)),
    ];
  });
}
