// Recent turns, and one turn's timeline.
import { el } from "./dom.js";
import { causeOf } from "./failures.js";
import { absence, dayFilters, linkTo, listView, nameFilters, searchFilter, sortMenu } from "./lists.js";
import { dotted, duration, money, number, outcomePill, pill, score, when, who } from "./parts.js";
import { act, state, tell } from "./store.js";
import { criterionName, explain, has, routeName, ruleName, say } from "./words.js";

const NO_FAULTS = ["cancelled", "settled", "replaced"];

const spending = (tokens, cost) =>
  dotted(
    say("tokenCount", number(tokens)),
    cost != null && say("costs", money(cost, state.overview.settings.currency)),
  );

const facts = (turn) =>
  el(
    "div",
    "facts",
    outcomePill(turn.outcome),
    turn.recovered && pill("good", say("recovered")),
    el("span", "faint", when(turn.time)),
    el("span", "", dotted(duration(turn.seconds), spending(turn.tokens, turn.cost))),
    turn.run && el("a", { href: `#run/${turn.run}` }, say("itsRun")),
    Object.entries(turn.tags ?? {}).map(([name, value]) => pill("", `${name}: ${value}`)),
  );

const turnRow = (turn) =>
  el(
    "div",
    { key: turn.id, class: "row turn" },
    el("a", { href: `#turn/${turn.id}` }, who(turn), el("span", "name", ` / ${turn.turn}`)),
    facts(turn),
  );

export const turnsView = () =>
  listView({
    title: say("turns"),
    filters: [searchFilter(), nameFilters(), dayFilters(), sortMenu("longest", "tokens", "cost")],
    row: turnRow,
    nothing: say("noTurns"),
  });

function nameOf({ kind, name, facts }) {
  if (kind === "turn") return has(`kind.${name}`) ? say(`kind.${name}`) : "";
  if (kind === "candidate") return Number(name) + 1;
  if (kind === "hit") return ruleName(name);
  if (kind === "skipped") return routeName(facts.route);
  return kind === "judgement" ? name.split(", ").map(criterionName).join(", ") : name;
}

const isTheVerifiers = (span) => span.kind === "judgement" || span.facts?.purpose === "verifier";

/** A turn's error is the verifier's if a judgement failed with it, and no request to the model did. */
function causeOfTheEnd({ error, spans = [] }) {
  const failed = spans.filter((span) => span.error === error && ["attempt", "judgement"].includes(span.kind));
  return causeOf(error, failed.length > 0 && failed.every(isTheVerifiers));
}

function fateOfAHit({ cut, retry }) {
  if (!cut) return say("notCut");
  return retry && say("retried");
}

/** Why a request follows another that failed. */
function sequel(span, previous) {
  if (span.kind !== "attempt" || previous?.kind !== "attempt" || !previous.error) return null;
  return say(previous.facts.route === span.facts.route ? "retry" : "fallingBack");
}

function notes(span, previous) {
  const { kind, name, spend, error } = span;
  const facts = span.facts ?? {};
  return dotted(
    sequel(span, previous),
    kind === "hit" && dotted(fateOfAHit(facts), explain(name)),
    kind === "attempt" && say("byRoute", routeName(facts.route)),
    kind === "skipped" && say("skippedBecause", causeOf(facts.why, isTheVerifiers(span))),
    kind !== "turn" && error && causeOf(error, isTheVerifiers(span)),
    facts.status && say("status", facts.status),
    facts.scores?.map(score).join(", "),
    facts.cached && say("cached"),
    "passed" in facts && say(facts.passed ? "passed" : "failedCheck"),
    spend && kind !== "turn" && spending(spend.input_tokens + spend.output_tokens, spend.cost),
  );
}

function endingOf({ error }) {
  if (!error) return null;
  if (NO_FAULTS.includes(error)) return { tone: "", word: "cancelled" };
  const isAnOutcome = ["guarded", "over_budget", "no_progress"].includes(error);
  return isAnOutcome ? { tone: "warn", word: error } : { tone: "bad", word: "failed" };
}

function branch(turn, span, depth, previous) {
  const end = span.end ?? turn.time + turn.seconds;
  const share = (seconds) => (100 * seconds) / (turn.seconds || 1);
  const width = Math.max(0.5, share(end - span.start));
  const bar = {
    x: `${Math.max(0, Math.min(100 - width, share(span.start - turn.time)))}%`,
    width: `${width}%`,
  };
  const ending = endingOf(span);
  const children = turn.spans.filter((other) => other.parent === span.id);
  const row = el(
    "div",
    { key: span.id, class: `span of-${span.kind} ${ending?.tone ?? ""}` },
    el(
      "div",
      `depth-${Math.min(depth, 3)}`,
      el("b", "", `${say(`span.${span.kind}`)} ${nameOf(span)} `),
      ending && span.kind !== "turn" && pill(ending.tone, say(ending.word)),
      el("div", "faint", notes(span, previous)),
    ),
    el("svg", { "aria-hidden": "true" }, el("rect", { ...bar, height: "100%", rx: 3 })),
    el("span", "faint", duration(end - span.start)),
  );
  return [row, ...children.flatMap((child, place) => branch(turn, child, depth + 1, children[place - 1]))];
}

export function turnView() {
  const turn = state.listing;
  if (absence()) return absence(say("forgotten"));
  const stop = async () =>
    (await act("cancel", { session: turn.session, turn: turn.turn }, turn.tenant)) && tell("turnStopped");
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
    turn.error && turn.error !== turn.outcome && el("p", "problem", causeOfTheEnd(turn)),
    root ? el("div", "timeline", branch(turn, root, 0)) : el("p", "empty", say("forgotten")),
    root?.unlisted > 0 && el("p", "faint", say("unlisted", root.unlisted)),
  );
}
