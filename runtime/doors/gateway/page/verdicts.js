// What a verdict comes to, in words: whether anything won, how far it is trusted, and why the drawing stopped.
import { el } from "./dom.js";
import { gauge, pill, score } from "./parts.js";
import { chinese, criterionName, say } from "./words.js";

/** A check and a score are different evidence, so each has its own pill. */
export function standing({ no_winner: noWinner, grading, verified, score: value, passed, index }) {
  if (noWinner === "none_passed") return pill("bad", say("nonePassed"));
  const wasChecked = passed?.[index];
  const checks = wasChecked && pill("good", say("passed"));
  if (grading === "none") return [checks, pill("warn", say("notGraded"))];
  const tone = verified ? "good" : "warn";
  const words = [say(verified ? "verified" : "unverified"), value != null && score(value)];
  return [
    noWinner && pill("warn", say("noWinner")),
    checks,
    wasChecked
      ? value != null && pill(tone, say("score", score(value)))
      : pill(tone, words.filter(Boolean).join(" ")),
    grading === "partial" && pill("warn", say("partlyGraded")),
  ];
}

/**
 * The verifier's own reason is shown as it wrote it. Any other is put into words here, from the figures.
 * @param {import("/turnward.js").Verdict} verdict
 */
function reason({ reason: given, unexplained, index, breakdown, votes, answer, abstained, score: value }) {
  if (votes) {
    const cast = Object.values(votes).reduce((a, b) => a + b, 0);
    const count = answer != null && say("votedFor", votes[answer], cast, answer);
    if (!chinese() && value == null) return given;
    return [count, abstained > 0 && say("abstained", abstained)].filter(Boolean).join(" ");
  }
  if (!unexplained) return value == null ? say("firstToPass", index + 1) : given;
  if (!breakdown) return say("preferred", index + 1);
  const measured = Object.entries(breakdown).filter(([, scores]) => scores[index] !== null);
  const grades = measured.map(([name, scores]) => `${criterionName(name)} ${score(scores[index])}`);
  return say("rankedFirst", index + 1, grades.join(", "));
}

/** @param {import("/turnward.js").Verdict} verdict */
export const whyItStopped = ({ stopped, drawn, no_winner: noWinner, index }) =>
  el(
    "p",
    "stopped",
    say(`stopped.${stopped}`, drawn),
    noWinner && ` ${say(`noWinner.${noWinner}`, index + 1)}`,
  );

/** @param {import("/turnward.js").Verdict} verdict */
export function evidence(verdict) {
  const tally = Object.entries(verdict.votes ?? {}).sort((a, b) => b[1] - a[1]);
  const bars = tally.map(([answer, count]) => gauge(answer, say("votes", count), count / verdict.drawn));
  const isLevel = (value, place) => value === verdict.score && verdict.candidates[place] !== verdict.best;
  return [
    bars.length > 0 && el("div", "votes", bars),
    verdict.grading !== "none" && el("p", "reason", reason(verdict)),
    verdict.score != null && verdict.scores?.some(isLevel) && el("p", "faint", say("sameScore")),
  ];
}
