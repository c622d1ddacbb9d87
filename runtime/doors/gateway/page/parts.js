// Small pieces that the views share.
import { VERIFIED } from "./declared.js";
import { el } from "./dom.js";
import { has, locale, say } from "./words.js";

const TONES = { completed: "good", cancelled: "", guarded: "warn", over_budget: "warn" };

export const pill = (tone, text) => el("span", `pill ${tone}`, text);
export const number = (value) => value.toLocaleString(locale());
export const money = (value) => value.toLocaleString(locale(), { maximumSignificantDigits: 3 });
export const duration = (seconds) =>
  seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`;
export const when = (time) =>
  new Date(1000 * time).toLocaleString(locale(), {
    dateStyle: "medium",
    timeStyle: "medium",
    hourCycle: "h23",
  });

/** Rounded down, so that a score under the bar never looks as if it had reached it. */
export function score(value) {
  const hundredths = Math.floor(100 * value + 1e-6);
  const justUnder = Math.round(100 * VERIFIED) - 1;
  return ((value < VERIFIED ? Math.min(hundredths, justUnder) : hundredths) / 100).toFixed(2);
}

export const outcomePill = (outcome) =>
  outcome ? pill(TONES[outcome] ?? "bad", say(outcome)) : pill("busy", say("running"));

export const who = ({ tenant, session }) =>
  el("span", "name", tenant && el("span", "tenant", tenant), session);

export const gauge = (label, text, level, tone = "") =>
  el(
    "div",
    `gauge ${tone}`,
    el("span", "", label),
    el("b", "", text),
    el("progress", { value: level, max: 1, "aria-hidden": "true" }),
  );

export const field = (label, control) => el("label", "field", el("span", "", label), control);

export const options = (pairs) => pairs.map(([value, label]) => el("option", { key: value, value }, label));

/**
 * In the page's language where the code is known, and then in the gateway's own words.
 * Those may name a candidate, which the gateway counts from 0 and the page from 1.
 * @param {Partial<import("/turnward.js").Failure>} failure
 */
export function failureText({ code, message, candidate }) {
  const known = has(`error.${code}`) && say(`error.${code}`);
  const detail = candidate === undefined ? message : say("ofCandidate", candidate + 1, message);
  return [known, detail].filter(Boolean).join(" ") || code;
}

export const problem = (failure) => el("p", { class: "problem", role: "alert" }, failureText(failure));
