// The runs of `turnward run`: those that are going on, those on record, and one in full.
import { addressOf } from "./address.js";
import { el } from "./dom.js";
import { causeOf, original, warning } from "./failures.js";
import { hitRow } from "./hits.js";
import { absence, dayFilters, listView, searchFilter, sortMenu } from "./lists.js";
import { dotted, duration, gauge, money, number, pill, score, when } from "./parts.js";
import { act, state, tell } from "./store.js";
import { chinese, say } from "./words.js";

const TONES = { finished: "good", cancelled: "", over_budget: "warn", unguarded: "warn" };

/** `finished` says only that the command ended by itself, so it is green only if the status is 0. */
function outcomePill(outcome, status) {
  if (!outcome) return pill("busy", say("running"));
  if (outcome === "finished" && status) return pill("warn", say("finishedWith", status));
  return pill(TONES[outcome] ?? "bad", say(`run.${outcome}`));
}

function against(name, used, limit, format) {
  const text = limit ? say("ofLimit", format(used), format(limit)) : format(used);
  const level = limit ? Math.min(1, used / limit) : 0;
  return gauge(
    say(`limit.${name}`),
    text,
    level,
    `${level >= 0.9 ? "warn" : ""} ${limit ? "" : "unlimited"}`,
  );
}

function costGauge({ usage, limits, currency, models }) {
  const amount = (cost) => money(cost, currency);
  const isUnpriced = (model) => model.cost == null && model.input_tokens + model.output_tokens > 0;
  const leavesSomeOut = Object.values(models).some(isUnpriced);
  if (usage.cost != null || !leavesSomeOut)
    return against(leavesSomeOut ? "someCost" : "cost", usage.cost ?? 0, limits.cost, amount);
  const text = limits.cost ? say("noPriceForLimit", amount(limits.cost)) : say("noPrice");
  return gauge(say("limit.cost"), text, 0, "unlimited");
}

const spending = ({ record, seconds }) =>
  el(
    "div",
    "limits",
    costGauge(record),
    against("tokens", record.usage.input_tokens + record.usage.output_tokens, record.limits.tokens, number),
    against("requests", record.requests, record.limits.requests, number),
    against("seconds", seconds, record.limits.seconds, duration),
    against("stops", record.stops, record.limits.stops, number),
  );

function checkPill({ passed, exit_status: status }) {
  if (passed) return pill("good", say("checkPassed"));
  return status === null ? pill("warn", say("checkUnfinished")) : pill("bad", say("checkFailed", status));
}

const check = (one) => [
  el("div", "facts run-check", checkPill(one), el("code", "", one.command)),
  one.output && el("pre", { tabindex: 0 }, one.output),
];

/** Its last line is git's total, in English. */
const diffstatOf = ({ diffstat }) => (chinese() ? diffstat.slice(0, diffstat.lastIndexOf("\n")) : diffstat);

function attemptRow(record, index, isInFull) {
  const attempt = record.attempts[index];
  const { outcome, usage } = attempt;
  return el(
    "div",
    { key: index, class: "attempt" },
    el(
      "div",
      "facts",
      el("b", "", say("attempt", index)),
      outcome
        ? outcomePill(outcome, attempt.passed ? 0 : attempt.command_status)
        : pill("busy", say(`attempt.${attempt.state}`)),
      attempt.passed && pill("good", say("passed")),
      record.winner === index && pill("good", say(record.applied ? "winnerApplied" : "winner")),
      attempt.score !== null && el("b", "", say("score", score(attempt.score))),
      usage.cost != null && el("span", "faint", money(usage.cost, record.currency)),
      isInFull && el("span", "faint", original(attempt.reason)),
    ),
    attempt.diffstat
      ? el("pre", { class: "diffstat", tabindex: 0 }, diffstatOf(attempt))
      : attempt.patch && el("p", "faint", say("noChange")),
    isInFull && [...attempt.setup.filter((step) => !step.passed), ...attempt.checks].map(check),
    isInFull && attempt.patch && attempt.diffstat && el("p", "faint", say("patch", attempt.patch)),
  );
}

async function stop({ id, name }) {
  tell("stoppingRun", name);
  const answer = await act(`runs/${id}/stop`, {});
  if (!answer) return;
  if (!answer.was_running) tell("runHadEnded", name);
  else tell(answer.outcome ? "runStopped" : "runStillGoing", name);
}

function account(row, title, isInFull) {
  const { record } = row;
  const stopButton = { class: "danger", disabled: Boolean(record.outcome), onclick: () => stop(record) };
  return [
    el(
      "div",
      "heading",
      el(
        "div",
        "facts",
        title,
        outcomePill(record.outcome, record.exit_status),
        !record.guarded && pill("warn", say("watching.guard_off")),
        record.warnings.length > 0 && pill("warn", say("warningCount", record.warnings.length)),
        el("span", "faint", when(record.started)),
      ),
      el("button", stopButton, say("stop")),
    ),
    spending(row),
    isInFull && !record.outcome && el("p", "faint", say("countedWhenEnded")),
    record.checks.map(check),
    record.attempts.map((_, index) => attemptRow(record, index, isInFull)),
  ];
}

function runRow(row) {
  const title = el("a", { class: "name", href: `#run/${row.id}` }, row.record.name);
  return el("div", { key: row.id, class: "row run" }, account(row, title, false));
}

export function runsView() {
  const unreadable = state.listing?.unreadable;
  return listView({
    title: say("runs"),
    actions: unreadable > 0 && el("p", "problem", say("unreadableRuns", unreadable)),
    filters: [searchFilter(), dayFilters(), sortMenu("longest", "cost")],
    row: runRow,
    nothing: say("noRuns"),
  });
}

export function runView() {
  if (absence()) return absence(say("forgottenRun"));
  const { record, id } = state.listing;
  const status = record.exit_status !== null && say("exitStatus", record.exit_status);
  const failures = Object.entries(record.errors);
  return [
    el(
      "section",
      "run",
      account(state.listing, el("h1", "", record.name), true),
      record.outcome && el("p", "", say(`why.${record.outcome}`), " ", original(record.reason)),
      record.verdict && el("p", "reason", say("whyItWon", record.winner), " ", original(record.verdict)),
      record.told_to_finish && el("p", "faint", say("toldToFinish")),
      failures.map(([code, count]) => el("p", "problem", say("failedRequests", count), " ", causeOf(code))),
      record.warnings.map(warning),
      el("p", "faint", dotted(id, say("ranIn", record.program, record.folder), status)),
      el("p", "", el("a", { href: addressOf("turns", { run: id }) }, say("itsTurns"))),
    ),
    record.hits.length > 0 &&
      el("section", "", el("h2", "", say("hits")), record.hits.toReversed().map(hitRow)),
  ];
}
