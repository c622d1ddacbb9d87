// Recent turns, and one turn's timeline.
import { el } from "./dom.js";
import { linkTo, listView } from "./lists.js";
import { duration, money, number, outcomePill, pill, problem, score, when, who } from "./parts.js";
import { act, state } from "./store.js";
import { explain, say } from "./words.js";

const spending = (tokens, cost) =>
  [say("tokenCount", number(tokens)), cost != null && say("costs", money(cost))].filter(Boolean).join(" · ");

const facts = (turn) =>
  el(
    "div",
    "facts",
    outcomePill(turn.outcome),
    el("span", "faint", when(turn.time)),
    el("span", "", `${duration(turn.seconds)} · ${spending(turn.tokens, turn.cost)}`),
    Object.entries(turn.tags ?? {}).map(([name, value]) => pill("", `${name}: ${value}`)),
  );

const turnRow = (turn) =>
  el(
    "div",
    { key: turn.id, class: "row turn" },
    el("a", { href: `#turn/${turn.id}` }, who(turn), el("span", "name", ` / ${turn.turn}`)),
    facts(turn),
  );

export const turnsView = () => listView(say("turns"), turnRow, say("noTurns"));

function notes(span, retry) {
  const { kind, name, spend } = span;
  const facts = span.facts ?? {};
  return [
    retry && say("retry"),
    kind === "hit" && explain(name),
    facts.route,
    facts.scores?.map(score).join(", "),
    facts.cached && say("cached"),
    "passed" in facts && say(facts.passed ? "passed" : "failedCheck"),
    spend && kind !== "turn" && spending(spend.input_tokens + spend.output_tokens, spend.cost),
  ]
    .filter(Boolean)
    .join(" · ");
}

function branch(turn, span, depth, previous) {
  const end = span.end ?? turn.time + turn.seconds;
  const share = (seconds) => (100 * seconds) / (turn.seconds || 1);
  const width = Math.max(0.5, share(end - span.start));
  const bar = {
    x: `${Math.max(0, Math.min(100 - width, share(span.start - turn.time)))}%`,
    width: `${width}%`,
  };
  const name = span.kind === "candidate" ? Number(span.name) + 1 : span.name;
  const retry = span.kind === "attempt" && previous?.kind === "attempt" && previous.error;
  const children = turn.spans.filter((other) => other.parent === span.id);
  const row = el(
    "div",
    { key: span.id, class: `span ${span.kind} ${span.error ? "bad" : ""}` },
    el(
      "div",
      `depth-${Math.min(depth, 3)}`,
      el("b", "", `${say(`span.${span.kind}`)} ${name} `),
      span.error && pill("bad", span.error),
      el("div", "faint", notes(span, retry)),
    ),
    el("svg", { "aria-hidden": "true" }, el("rect", { ...bar, height: "100%", rx: 3 })),
    el("span", "faint", duration(end - span.start)),
  );
  return [row, ...children.flatMap((child, place) => branch(turn, child, depth + 1, children[place - 1]))];
}

export function turnView() {
  const turn = state.listing;
  if (!turn || turn.missing) return el("p", "empty", say(turn ? "forgotten" : "loading"));
  const stop = () => act("cancel", { session: turn.session, turn: turn.turn }, turn.tenant);
  const [root] = turn.spans ?? [];
  return el(
    "section",
    "",
    el(
      "div",
      "heading",
      el("h1", "", linkTo("turns", turn, who(turn)), el("span", "name", ` / ${turn.turn}`)),
      !turn.outcome && el("button", { class: "danger", onclick: stop }, say("stop")),
    ),
    facts(turn),
    turn.error && turn.error !== turn.outcome && problem({ code: turn.error }),
    root ? el("div", "timeline", branch(turn, root, 0)) : el("p", "empty", say("forgotten")),
    root?.unlisted > 0 && el("p", "faint", say("unlisted", root.unlisted)),
  );
}
