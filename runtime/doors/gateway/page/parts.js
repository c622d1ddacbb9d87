// Small pieces that the views share.
import { VERIFIED } from "./declared.js";
import { el } from "./dom.js";
import { chinese, locale, say } from "./words.js";

const TONES = { completed: "good", cancelled: "", guarded: "warn", over_budget: "warn" };

export const pill = (tone, text) => el("span", `pill ${tone}`, text);
export const number = (value) => value.toLocaleString(locale());
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

/** To the cent, and an amount under 1 to three digits if that is finer. */
export function money(value, currency) {
  const finer = value > 0 && value < 1 ? Math.min(12, 2 - Math.floor(Math.log10(value))) : 2;
  const amount = value.toLocaleString(locale(), { minimumFractionDigits: 2, maximumFractionDigits: finer });
  const hasAName = chinese() && /^[A-Z]{3}$/.test(currency);
  return `${amount} ${hasAName ? new Intl.DisplayNames(locale(), { type: "currency" }).of(currency) : currency}`;
}

export function duration(seconds) {
  if (seconds < 1) return say("milliseconds", Math.round(1000 * seconds));
  if (seconds < 60) return say("seconds", seconds.toFixed(1));
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return say("minutes", minutes, Math.floor(seconds % 60));
  return say("hours", Math.floor(minutes / 60), minutes % 60);
}

export const when = (time) =>
  new Date(1000 * time).toLocaleString(locale(), {
    dateStyle: "medium",
    timeStyle: "medium",
    hourCycle: "h23",
  });

export const timeOfDay = (time) =>
  new Date(1000 * time).toLocaleTimeString(locale(), { timeStyle: "short", hourCycle: "h23" });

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
