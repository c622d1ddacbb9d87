// The controls. Each shows what is in force, or an edit that has not been accepted and why.
import { DECLARED } from "./declared.js";
import { el } from "./dom.js";
import { failureWords } from "./failures.js";
import { number, options } from "./parts.js";
import { call, change, refresh, state } from "./store.js";
import { say } from "./words.js";

const toggle = (key) => ({ key, kind: "toggle" });
const choice = (key, more) => ({ key, kind: "choice", ...DECLARED[key], ...more });
const list = (key) => ({ key, kind: "lines", ...DECLARED[key] });

/** A number input has no open bound, so one that must be above a value begins a hundredth higher. */
function amount(key, more) {
  const { min, above, max, whole, optional } = DECLARED[key];
  return { key, kind: "amount", min: min ?? above + 0.01, max, step: whole ? 1 : "any", optional, ...more };
}

const ON_HIT = choice("guard.on_hit", {
  // Each arrow key saves, so `report` is last: passing through it would let loops run for a moment.
  choices: [...DECLARED["guard.on_hit"].choices.filter((one) => one !== "report"), "report"],
  inForce: ({ guard }) => (guard.cancel ? guard.on_hit : "report"),
  with: { "guard.cancel": true },
});
const GROUPS = {
  guard: [
    toggle("guard.enabled"),
    choice("guard.scope_default"),
    choice("guard.profile"),
    amount("guard.extra_budget", { note: (overview) => say("budgetInForce", number(overview.guard_budget)) }),
    amount("guard.budget"),
    amount("guard.repeats"),
    amount("guard.density_share"),
    amount("guard.numbered_share"),
    amount("guard.reasoning_chars"),
  ],
  phrases: [toggle("guard.phrases_enabled"), amount("guard.phrase_repeats"), list("guard.phrases")],
  onHit: [ON_HIT, toggle("guard.alarm"), toggle("guard.sound")],
  verification: [toggle("auto_verify")],
};

const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);

/** The value to send, or the words for why there is none. */
function read(control, input) {
  if (control.kind === "toggle") return { value: input.checked };
  if (control.kind === "choice") return { value: input.value };
  if (control.kind === "amount") {
    if (!input.validity.valid)
      return { fault: () => say(control.step === 1 ? "wholeBetween" : "between", control.min, control.max) };
    return { value: input.value === "" ? null : input.valueAsNumber };
  }
  const sizes = lines(input.value).map((line) => [...line].length);
  const { most, shortest, longest } = control;
  const refused = sizes.length > most || sizes.some((size) => size < shortest || size > longest);
  return refused ? { fault: () => say("phraseLimits") } : { value: lines(input.value) };
}

/** The reason why an earlier edit was not saved stays, until a value is. */
function hold(control, input) {
  const shown = control.kind === "toggle" ? input.checked : input.value;
  state.edits[control.key] = { shown, fault: state.edits[control.key]?.fault };
  change();
}

/** A browser sends no `change` for a value that is typed again, so leaving the field and Enter save too. */
async function save(control, input) {
  const edit = state.edits[control.key];
  if (edit?.shown === undefined || edit.isBeingSaved) return;
  const { value, fault } = read(control, input);
  edit.fault = fault ?? edit.fault;
  try {
    if (fault) return;
    edit.isBeingSaved = true;
    await call("config", { [control.key]: value, ...control.with });
    await refresh({ asked: true });
    if (state.edits[control.key] === edit) delete state.edits[control.key];
  } catch (failure) {
    const latest = state.edits[control.key] ?? edit;
    if (control.kind === "toggle" || control.kind === "choice") delete latest.shown;
    latest.fault = () => [say("notSaved"), " ", failureWords(failure)];
  } finally {
    edit.isBeingSaved = false;
    change();
  }
}

function input(control, edit) {
  const { key, kind, min, max, step, optional } = control;
  const { settings } = state.overview;
  const inForce =
    control.inForce?.(settings) ?? key.split(".").reduce((section, name) => section[name], settings);
  const value = edit?.shown ?? (kind === "lines" ? inForce.join("\n") : (inForce ?? ""));
  const props = {
    id: key,
    name: key,
    "aria-invalid": edit?.fault && "true",
    "aria-describedby": `${key}-note`,
    oninput: (event) => hold(control, event.target),
    onchange: (event) => save(control, event.target),
    onblur: (event) => save(control, event.target),
    onkeydown: (event) => kind === "amount" && event.key === "Enter" && save(control, event.target),
  };
  if (kind === "toggle") return el("input", { ...props, type: "checkbox", role: "switch", checked: value });
  if (kind === "lines") return el("textarea", { ...props, rows: 4, value });
  if (kind === "choice")
    return el(
      "select",
      { ...props, value },
      options(control.choices.map((one) => [one, say(`choice.${one}`)])),
    );
  return el("input", { ...props, type: "number", min, max, step, required: !optional, value });
}

function noteOf(control, edit) {
  if (edit?.fault) return edit.fault();
  if (edit && control.kind === "lines") return say("unsaved");
  return control.note?.(state.overview);
}

function row(control) {
  const edit = state.edits[control.key];
  const note = {
    id: `${control.key}-note`,
    class: `note ${edit?.fault ? "problem" : "faint"}`,
    role: "status",
  };
  return el(
    "div",
    { key: control.key, class: `control ${control.kind}` },
    el("label", { for: control.key }, say(control.key)),
    input(control, edit),
    el("p", note, noteOf(control, edit)),
  );
}

export const settingsView = () =>
  el(
    "div",
    "groups",
    Object.entries(GROUPS).map(([name, controls]) =>
      el("section", "", el("h2", "", say(name)), controls.map(row)),
    ),
  );
