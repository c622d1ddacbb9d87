// Says things in the reader's language. The strings are in labels.js and codes.js.
import { CODES } from "./codes.js";
import { LABELS } from "./labels.js";

const WORDS = { ...LABELS, ...CODES };

export const RULES = Object.keys(CODES)
  .filter((key) => key.startsWith("rule."))
  .map((key) => key.slice(5));
export const chinese = () => (localStorage.language ?? navigator.language).startsWith("zh");
export const locale = () => (chinese() ? "zh-CN" : "en");
export const has = (key) => Object.hasOwn(WORDS, key);
export const say = (key, ...values) =>
  WORDS[key][chinese() ? 1 : 0].replace(/\{(\d)\}/g, (_, i) => values[i]);

/** A name that the operator chose, or that a later release added, stays as it is. */
const named = (kind) => (name) => (has(`${kind}.${name}`) ? say(`${kind}.${name}`) : name);
export const explain = named("rule");
export const ruleName = named("ruleName");
export const routeName = named("routeName");
export const criterionName = named("criterion");
