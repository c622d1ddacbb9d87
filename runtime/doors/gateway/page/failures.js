// A failure in the page's language, by its code, and then the gateway's own words.
import { el } from "./dom.js";
import { change, state } from "./store.js";
import { chinese, has, say } from "./words.js";

/** A code that this page does not know comes from a later release, or from a user's own tool. */
export const causeOf = (code, ofTheVerifier = false) =>
  say(has(`error.${code}`) ? `error.${code}` : "error.unknown", say(ofTheVerifier ? "verifier" : "model"));

/** The gateway and the servers speak only English, so in Chinese their words are shown on request. */
export function original(text) {
  if (!text || !chinese()) return text;
  const isOpen = state.originals.has(text);
  const onclick = () => {
    if (!state.originals.delete(text)) state.originals.add(text);
    change();
  };
  const props = { type: "button", class: "link", "aria-expanded": String(isOpen), onclick };
  return [el("button", props, say("original")), isOpen && el("span", { lang: "en" }, ` ${text}`)];
}

/**
 * The gateway's words may name a candidate, which it counts from 0 and the page from 1.
 * @param {Partial<import("/turnward.js").Failure>} failure
 */
export const failureWords = ({ code, message, candidate, of_the_verifier: ofTheVerifier }) => [
  causeOf(code, ofTheVerifier),
  candidate !== undefined && ` ${say("ofCandidate", candidate + 1)}`,
  " ",
  original(message),
];

export const problem = (failure) => el("p", { class: "problem", role: "alert" }, failureWords(failure));

export const warning = (message) => el("p", "warning", say("warning"), " ", original(message));
