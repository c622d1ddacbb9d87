// Sessions, with their live readings.
import { el } from "./dom.js";
import { dayFilters, linkTo, listView, nameFilters, ruleFilter, searchFilter, sortMenu } from "./lists.js";
import { dotted, duration, gauge, number, pill, timeOfDay, when, who } from "./parts.js";
import { act, state, tell } from "./store.js";
import { ruleName, say } from "./words.js";

function toneOf(level) {
  if (level >= 1) return "bad";
  return level >= 0.6 ? "warn" : "";
}

function reading({ readings, running }, stream) {
  const { chars = 0, level = 0, rule } = (running.length && readings[stream]) || {};
  const tone = toneOf(level);
  return gauge(
    say(stream),
    running.length ? [number(chars), tone && ` · ${ruleName(rule)}`] : "–",
    level,
    tone,
  );
}

/** Runs that begin with the same words share a session. */
async function setStopped({ session, tenant, state: { runs = [] } }, stopped) {
  if (stopped && runs.length > 1 && !confirm(say("stopRunsSure", runs.length))) return;
  const answer = await act("stop", { session, stopped }, tenant);
  if (answer && stopped) tell("sessionStopped", session, timeOfDay(answer.stopped_until));
  else if (answer) tell("sessionAllowed", session);
}

function activity(row) {
  if (row.running_seconds !== null) return pill("busy", say("runningFor", duration(row.running_seconds)));
  if (!row.stopped_until) return el("span", "faint", dotted(say("idle"), row.last > 0 && when(row.last)));
  return [
    pill("bad", say("stoppedUntil", timeOfDay(row.stopped_until))),
    el("button", { class: "link", onclick: () => setStopped(row, false) }, say("allow")),
  ];
}

export function sessionRow(row) {
  const { session, tenant, watching, state: now } = row;
  const { since, until, rule } = state.filter;
  const toggle = () => act("monitor", { session, watched: !now.watched }, tenant);
  const isStopped = Boolean(row.stopped_until) && row.running_seconds === null;
  const stop = { class: "danger", disabled: isStopped, onclick: () => setStopped(row, true) };
  return el(
    "div",
    { key: row.id, class: "row session" },
    el(
      "div",
      "",
      el(
        "div",
        "facts",
        who(row),
        pill(watching === "watched" ? "good" : "warn", say(`watching.${watching}`)),
      ),
      el(
        "div",
        "facts counts",
        linkTo("turns", row, say("turnCount", number(row.turns)), { since, until }),
        linkTo("hits", row, say("hitCount", number(row.hits)), { since, until, rule }),
        activity(row),
        now.runs?.map((id) => el("a", { href: `#run/${id}` }, say("itsRun"))),
      ),
    ),
    el(
      "div",
      "gauges",
      ["reasoning", "answer", "tool"].map((stream) => reading(now, stream)),
    ),
    el(
      "div",
      "buttons",
      el("button", { onclick: toggle }, say(now.watched ? "pause" : "resume")),
      el("button", stop, say("stop")),
    ),
  );
}

export const sessionsView = () =>
  listView({
    title: say("sessions"),
    filters: [
      searchFilter(),
      nameFilters(),
      dayFilters(),
      ruleFilter(),
      sortMenu("last", "hits", "turns", "longest"),
    ],
    row: sessionRow,
    nothing: say("noSessions"),
  });
