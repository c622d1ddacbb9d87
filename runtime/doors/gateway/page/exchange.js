// One question of the playground: its result first, and then its candidates.
import { client, isLeftOut, isOver } from "./conversation.js";
import { VERIFIED } from "./declared.js";
import { el } from "./dom.js";
import { causeOf, failureWords, original, problem, warning } from "./failures.js";
import { dotted, gauge, money, number, outcomePill, pill, score } from "./parts.js";
import { state } from "./store.js";
import { resultOf, transcript } from "./transcript.js";
import { evidence, standing, whyItStopped } from "./verdicts.js";
import { criterionName, explain, ruleName, say } from "./words.js";

const QUIET_SECONDS = 2;
const LOST = ["disconnected", "cannot_resume", "unknown_turn", "node_lost"];

const isCutOff = () => client.status === "reconnecting" || state.online === false;

/** What the gateway says that the turn is waiting for. */
const doingOf = ({ name }) => state.listing?.rows?.find((row) => row.turn === name)?.doing ?? [];

function waiting(exchange) {
  if (isCutOff()) return pill("bad", say(exchange.stopping ? "stopOffline" : "reconnecting"));
  if (exchange.stopping) return pill("warn", say("stopping"));
  const doing = doingOf(exchange);
  const of = (what) => doing.filter((one) => one.what === what);
  const names = (what) => [...new Set(of(what).map((one) => one.name))].join(", ");
  const failure = of("verifier").find((one) => one.failed_with)?.failed_with;
  const quiet = Math.floor((Date.now() - exchange.heard) / 1000);
  const pills = [
    names("tool") && pill("busy", say("doing.tool", names("tool"))),
    names("model") && pill("busy", quiet >= QUIET_SECONDS ? say("waiting", quiet) : say("writing")),
    names("check") && pill("busy", say("doing.check", names("check"))),
    names("verifier") && pill("busy", say("doing.verifier")),
    failure && pill("warn", say("tryingAgain", causeOf(failure, true))),
  ];
  return pills.some(Boolean) ? pills : pill("busy", say("running"));
}

function cost({ calls, input_tokens: read, output_tokens: written, cost, estimated }) {
  return dotted(
    say("usage", calls, number(read), number(written)),
    cost != null && say("costs", money(cost, state.overview.settings.currency)),
    estimated && say("estimated"),
  );
}

/** An agent that set out to verify its answer, and got no grade, has not simply completed. */
function wasLeftUngraded({ steps }) {
  const last = steps.flatMap((step) => step.calls).findLast((call) => call.name !== "verifier_criteria");
  return last && (last.error || resultOf(last)?.grading === "none");
}

function ending(exchange) {
  const { ended, own } = exchange;
  const { verdict, outcome } = ended;
  const isCompleted = outcome === "completed";
  const isEmpty = isCompleted && !ended.text.trim();
  const isUngraded = isCompleted && wasLeftUngraded(own);
  return [
    (!isCompleted || !(verdict || isEmpty || isUngraded)) && outcomePill(outcome),
    isEmpty && pill("warn", say("empty")),
    isUngraded && pill("warn", say("notGraded")),
    isCompleted && own.retried && pill("good", say("recovered")),
    verdict && standing(verdict),
    ended.finish_reason === "length" && pill("warn", say("truncated")),
    verdict && el("span", "faint", say("drawn", verdict.index + 1, verdict.drawn)),
  ];
}

function status(exchange) {
  if (exchange.ended) return ending(exchange);
  return exchange.error ? pill("bad", say("interrupted")) : waiting(exchange);
}

/** If the turn had begun, the client's own account of a lost connection helps nobody. */
function interruption({ error, own, candidates }) {
  const hadBegun = own.steps.length > 0 || candidates.length > 0;
  return problem(hadBegun && LOST.includes(error.code) ? { code: "connection_lost" } : error);
}

function result(exchange) {
  const { ended, error, own } = exchange;
  const verdict = ended?.verdict;
  const failure = ended?.error ?? verdict?.error;
  const hit = ended?.hit ?? own.hit;
  return [
    el("div", { class: "facts", role: "status" }, status(exchange)),
    error && interruption(exchange),
    verdict && whyItStopped(verdict),
    failure && problem(failure),
    hit && el("p", "faint", hit.cancelled ? "" : `${say("notCut")} · `, explain(hit.rule)),
    transcript(exchange, own, ended?.text),
    verdict && evidence(verdict),
    (ended?.warnings ?? []).map(warning),
    isLeftOut(exchange) && el("p", "faint", say("leftOut")),
    ended && el("p", "faint", cost(ended.usage)),
  ];
}

function cardStatus({ index, end, hit, retried }, exchange) {
  const verdict = exchange.ended?.verdict;
  if (hit?.cancelled) return ["bad", dotted(say("guarded"), ruleName(hit.rule))];
  if (end?.passed === false) return ["bad", say("failedCheck")];
  if (end && end.outcome !== "completed")
    return end.error?.code === "settled" ? ["", say("notNeeded")] : ["bad", say("dropped")];
  if (verdict?.index === index && !verdict.no_winner) return ["good", say("winner")];
  if (end) return verdict?.no_winner === "not_graded" ? ["warn", say("notGraded")] : ["", say("written")];
  if (isOver(exchange)) return ["", say(exchange.ended ? "stoppedEarly" : "interrupted")];
  if (isCutOff()) return ["warn", say("unknown")];
  if (doingOf(exchange).some((one) => one.candidate === index)) return ["busy", say("beingChecked")];
  return ["busy", say(retried ? "retry" : "writing")];
}

function candidate(exchange, card) {
  const { index, end } = card;
  const { ended } = exchange;
  const [tone, words] = cardStatus(card, exchange);
  const value = (ended ? ended.verdict?.scores : exchange.scores)?.[index];
  const criteria = Object.entries(ended?.verdict?.breakdown ?? {}).filter(
    ([, scores]) => scores[index] != null,
  );
  return el(
    "section",
    { key: index, class: `candidate ${tone}` },
    el(
      "div",
      "facts",
      el("h3", "", say("candidate", index + 1)),
      pill(tone, words),
      end?.truncated && pill("warn", say("truncated")),
      end?.passed && pill("good", say("passed")),
      value != null &&
        el("b", ended ? "score" : "score faint", ended ? score(value) : say("soFar", score(value))),
    ),
    transcript(exchange, card),
    end?.fault && el("p", "problem", original(end.fault)),
    end?.error && end.error.code !== "settled" && problem(end.error),
    criteria.map(([name, scores]) => gauge(criterionName(name), score(scores[index]), scores[index])),
  );
}

const step = (event) =>
  event.score == null
    ? el("p", "faint", `${say("step", event.step)}: ${say("notScored")} `, failureWords(event.error))
    : gauge(say("step", event.step), score(event.score), event.score, event.score >= VERIFIED ? "good" : "");

export const exchangeView = (exchange) =>
  el(
    "article",
    { key: exchange.name, class: "exchange" },
    el("section", "result", el("h2", "question", exchange.question), result(exchange)),
    el(
      "div",
      "candidates",
      exchange.candidates.map((card) => candidate(exchange, card)),
    ),
    exchange.progress.length > 0 &&
      el("section", "curve", el("h3", "", say("progress", score(VERIFIED))), exchange.progress.map(step)),
  );
