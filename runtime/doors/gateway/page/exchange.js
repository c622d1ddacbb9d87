// One question of the playground: its result first, and then how it was reached.
import { client } from "./conversation.js";
import { VERIFIED } from "./declared.js";
import { el } from "./dom.js";
import { failureText, gauge, money, number, outcomePill, pill, problem, score } from "./parts.js";
import { explain, say } from "./words.js";

const QUIET_SECONDS = 2;

function prose(exchange, text, follow = false) {
  const html = exchange.html.get(text);
  const props = { class: `text ${html ? "markdown" : "plain"}`, key: html ? "html" : "plain", tabindex: 0 };
  return html ? el("div", { ...props, html }) : el("div", { ...props, follow }, text);
}

function waiting({ heard, stopping }) {
  if (client.status === "reconnecting") return pill("bad", say(stopping ? "stopOffline" : "reconnecting"));
  if (stopping) return pill("warn", say("stopping"));
  const quiet = Math.floor((Date.now() - heard) / 1000);
  return pill("busy", quiet >= QUIET_SECONDS ? say("waiting", quiet) : say("running"));
}

function standing({ grading, verified, score: value }) {
  if (grading === "none") return pill("warn", say("notGraded"));
  const words = [say(verified ? "verified" : "unverified"), value != null && score(value)];
  return pill(verified ? "good" : "warn", words.filter(Boolean).join(" "));
}

function cost({ calls, input_tokens: read, output_tokens: written, cost, estimated }) {
  const words = [
    say("usage", calls, number(read), number(written)),
    cost != null && say("costs", money(cost)),
  ];
  return [...words, estimated && say("estimated")].filter(Boolean).join(" · ");
}

/** @param {import("/turnward.js").Verdict} verdict */
function reason({ reason: given, unexplained, index, breakdown }) {
  if (!unexplained) return given;
  if (!breakdown) return say("preferred", index + 1);
  const measured = Object.entries(breakdown).filter(([, scores]) => scores[index] !== null);
  const grades = measured.map(([name, scores]) => `${name} ${score(scores[index])}`);
  return say("rankedFirst", index + 1, grades.join(", "));
}

function result(exchange) {
  const { ended, error } = exchange.turn;
  if (error) return problem(error);
  const own = exchange.cards.get(null);
  if (!ended) {
    return [
      el("div", { class: "facts", role: "status" }, waiting(exchange)),
      own?.reasoning &&
        !own.answer &&
        el("div", { class: "text plain thought", follow: true, tabindex: 0 }, own.reasoning),
      own?.answer && prose(exchange, own.answer, true),
    ];
  }
  const { verdict, hit } = ended;
  const failure = ended.error ?? verdict?.error;
  return [
    el(
      "div",
      { class: "facts", role: "status" },
      ended.outcome !== "completed" || !verdict ? outcomePill(ended.outcome) : null,
      verdict && standing(verdict),
      verdict?.grading === "partial" && pill("warn", say("partlyGraded")),
      ended.finish_reason === "length" && pill("warn", say("truncated")),
      verdict && el("span", "faint", say("drawn", verdict.index + 1, verdict.drawn)),
    ),
    failure && problem(failure),
    hit && el("p", "faint", explain(hit.rule)),
    ended.text && prose(exchange, ended.text),
    verdict?.votes &&
      el(
        "div",
        "votes",
        Object.entries(verdict.votes)
          .sort((a, b) => b[1] - a[1])
          .map(([answer, count]) => gauge(answer, say("votes", count), count / verdict.drawn)),
      ),
    verdict && verdict.grading !== "none" && el("p", "reason", reason(verdict)),
    (ended.warnings ?? []).map((message) => problem({ message })),
    el("p", { key: "cost", class: "faint" }, cost(ended.usage)),
  ];
}

function status({ index, end, hit, retried }, ended) {
  const verdict = ended?.verdict;
  if (hit?.cancelled) return ["bad", `${say("guarded")} · ${hit.rule}`];
  if (end?.passed === false) return ["bad", say("failedCheck")];
  if (end && end.outcome !== "completed")
    return end.error?.code === "settled" ? ["", say("notNeeded")] : ["bad", say("dropped")];
  if (verdict?.grading === "none") return ["warn", say("notGraded")];
  if (verdict?.index === index) return ["good", say("winner")];
  if (end || ended) return ["", say(end ? "written" : "cancelled")];
  return ["busy", say(retried ? "retry" : "writing")];
}

function candidate(exchange, card) {
  const { index, end } = card;
  const { ended } = exchange.turn;
  const [tone, words] = status(card, ended);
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
    prose(exchange, card.answer || card.reasoning, true),
    end?.fault && problem({ message: end.fault }),
    end?.error && end.error.code !== "settled" && problem(end.error),
    criteria.map(([name, scores]) => gauge(name, score(scores[index]), scores[index])),
  );
}

const toolCall = (call) =>
  el(
    "section",
    { key: call.id, class: "call" },
    el(
      "div",
      "facts",
      el("h3", "", `${say("tool")} ${call.name}`),
      call.type === "tool_result"
        ? pill(call.error ? "bad" : "good", say(call.error ? "failed" : "completed"))
        : pill("", say("noResult")),
    ),
    el("pre", { tabindex: 0 }, call.arguments),
    call.content && el("pre", { tabindex: 0 }, call.content),
  );

const step = (event) =>
  event.score == null
    ? el("p", "faint", `${say("step", event.step)}: ${say("notScored")} ${failureText(event.error)}`)
    : gauge(say("step", event.step), score(event.score), event.score, event.score >= VERIFIED ? "good" : "");

export function exchangeView(exchange) {
  const candidates = [...exchange.cards.values()]
    .filter((card) => card.index !== null)
    .sort((a, b) => a.index - b.index);
  return el(
    "article",
    { key: exchange.turn.name, class: "exchange" },
    el("section", "result", el("h2", "question", exchange.question), result(exchange)),
    el(
      "div",
      "candidates",
      candidates.map((card) => candidate(exchange, card)),
    ),
    [...exchange.calls.values()].map(toolCall),
    exchange.progress.length > 0 &&
      el(
        "section",
        { key: "curve", class: "curve" },
        el("h3", "", say("progress", score(VERIFIED))),
        exchange.progress.map(step),
      ),
  );
}
