// The playground's form, above its conversation with the newest question first.
import { ask, newConversation, stop } from "./conversation.js";
import { el } from "./dom.js";
import { exchangeView } from "./exchange.js";
import { field, options } from "./parts.js";
import { change, state } from "./store.js";
import { say } from "./words.js";

const MODES = ["best", "accept", "vote", "plain", "agent"];
const set = (patch) => change({ ask: { ...state.ask, ...patch } });

function check(name) {
  const others = () => state.ask.checks.filter((other) => other !== name);
  const oninput = ({ target }) => set({ checks: target.checked ? [...others(), name] : others() });
  return el(
    "label",
    { key: name, class: "check" },
    el("input", { type: "checkbox", checked: state.ask.checks.includes(name), oninput }),
    say("check", name),
  );
}

function form() {
  const { text, mode, n } = state.ask;
  const draws = !["plain", "agent"].includes(mode);
  const { exchanges, isAsking, isTooLongToKeep } = state.conversation;
  const begun = exchanges.length > 0;
  const onsubmit = (event) => {
    event.preventDefault();
    ask();
  };
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.target.form.requestSubmit();
  };
  const count = { type: "number", min: 1, max: 64, required: true, disabled: !draws, value: n };
  return el(
    "form",
    { key: "ask", onsubmit },
    el(
      "section",
      "",
      field(
        say(begun ? "followUp" : "question"),
        el("textarea", {
          rows: 2,
          value: text,
          onkeydown,
          oninput: ({ target }) => set({ text: target.value }),
        }),
      ),
      el(
        "div",
        "filters",
        field(
          say("mode"),
          el(
            "select",
            { value: mode, oninput: ({ target }) => set({ mode: target.value }) },
            options(MODES.map((one) => [one, say(`mode.${one}`)])),
          ),
        ),
        field(
          say("candidates"),
          el("input", { ...count, oninput: ({ target }) => set({ n: target.valueAsNumber || "" }) }),
        ),
        draws && Object.keys(state.overview.settings.checks ?? {}).map(check),
        el(
          "div",
          { key: "buttons", class: "buttons" },
          el(
            "button",
            { type: "button", disabled: !begun || isAsking, onclick: newConversation },
            say("newConversation"),
          ),
          el(
            "button",
            { type: "button", id: "stop", class: "danger", disabled: !isAsking, onclick: stop },
            say("stop"),
          ),
          el("button", { class: "primary", disabled: isAsking }, say("ask")),
        ),
      ),
      isTooLongToKeep && el("p", "warning", say("tooLongToKeep")),
    ),
  );
}

export const playgroundView = () => [form(), state.conversation.exchanges.toReversed().map(exchangeView)];
