// One turn at a time over the real WebSocket.
import { $, el, gauge, pill, show } from "./dom.js";
import { say } from "./words.js";

const MODES = {
  best: (n) => ({ verify: { n } }),
  plain: () => ({ verify: false }),
  agent: () => ({ preset: "deep_verifier", track: true, verify: false }),
};
let socket, turn;

export function wirePlayground() {
  const form = $("#ask");
  form.question.onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && form.requestSubmit();
  form.mode.onchange = () => (form.n.closest("label").hidden = form.n.disabled = form.mode.value !== "best");
  form.onsubmit = (event) => {
    event.preventDefault();
    start({ messages: [{ role: "user", content: form.question.value }], ...MODES[form.mode.value](form.n.valueAsNumber) });
  };
  $("#stop").onclick = () => (socket.readyState === WebSocket.OPEN ? send("cancel") : socket.close());
}

const send = (type, fields) => socket.send(JSON.stringify({ type, turn: turn.name, session: "playground", ...fields }));

function start(options) {
  socket?.close(); // Which stops its turn.
  const mine = (turn = { name: Math.random().toString(36).slice(2, 8), cards: new Map(), scores: [], curve: [] });
  socket = new WebSocket(new URL("/v1/turns", location.href.replace("http", "ws")));
  socket.onopen = () => send("start", options);
  socket.onmessage = ({ data }) => take(mine, JSON.parse(data));
  socket.onclose = () => mine.ended || take(mine, { type: "error", message: say("lost") });
  drawPlayground();
}

function take(mine, event) {
  const card = () => {
    const key = event.candidate ?? -1;
    if (!mine.cards.has(key)) mine.cards.set(key, { answer: "", reasoning: "", tool: "", calls: [] });
    return mine.cards.get(key);
  };
  switch (event.type) {
    case "delta": card()[event.stream] += event.text; break;
    case "discard": Object.assign(card(), { hit: null, [event.stream]: [...card()[event.stream]].slice(0, event.keep).join("") }); break;
    case "hit": if (event.candidate === undefined || !mine.cards.has(-1)) card().hit = event; break;
    case "tool_call": Object.assign(card(), { answer: "", reasoning: "" }).calls.push(event.name); break;
    case "candidate": card().end = event; break;
    case "scores": mine.scores = event.scores; break;
    case "progress": mine.curve.push(event); break;
    case "error": mine.ended = { outcome: "failed", error: event }; break;
    case "ended": mine.ended = event;
  }
  mine.frame ??= requestAnimationFrame(() => { mine.frame = null; drawPlayground(); });
}

export function drawPlayground() {
  if (!turn) return;
  const { ended, cards, curve } = turn;
  $("#stop").disabled = Boolean(ended);
  show($("#candidates"), [...cards].sort(([a], [b]) => a - b).map(([index, card]) => candidate(index, card)));
  if (!ended) for (const text of document.querySelectorAll(".candidate .text")) text.scrollTop = text.scrollHeight;
  $("#curve").hidden = !curve.length;
  $("#curve").replaceChildren(el("h2", "", say("progress")), chart(curve));
  $("#result").hidden = !ended;
  if (ended) show($("#result"), result(ended).filter(Boolean));
}

function candidate(index, { answer, reasoning, hit, end, calls }) {
  const verdict = turn.ended?.verdict, score = (verdict?.scores ?? turn.scores)[index];
  const number = score?.toFixed(2) ?? "";
  const [tone, status] =
    hit?.cancelled ? ["bad", `${say("guarded")} · ${hit.rule}`]
    : end?.error ? ["warn", say("dropped")]
    : verdict?.index === index ? ["good", `${say("winner")} ${number}`]
    : turn.ended ? ["", number || say(turn.ended.outcome)]
    : ["busy", end ? `${say("grading")} ${number}` : say("writing")];
  const points = [...answer], from = hit?.stream === "answer" ? hit.start : points.length;
  const marks = Object.entries(verdict?.breakdown ?? {}).filter(([, scores]) => scores[index] != null);
  return el("article", { key: `${turn.name} ${index}`, className: `candidate ${tone}` },
    el("div", "heading", el("h3", "", index < 0 ? say("answer") : say("candidate", index + 1)), pill(tone, status)),
    el("div", "text reasoning", reasoning),
    el("div", { className: "text", tabIndex: 0 }, points.slice(0, from).join(""), from < points.length && el("mark", "", points.slice(from).join(""))),
    el("div", "notes", end?.error?.message, calls.length && el("span", "faint", `${say("tool")}: ${calls.join(", ")}`),
      ...marks.map(([name, scores]) => gauge(name, scores[index].toFixed(2), scores[index]))));
}

function result({ outcome, text, verdict, usage, error }) {
  const badge = verdict && pill(verdict.verified ? "good" : "warn", `${say(verdict.verified ? "verified" : "unverified")} ${verdict.score?.toFixed(2) ?? ""}`);
  const cost = usage && say("cost", ...[usage.calls, usage.input_tokens, usage.output_tokens].map((n) => n.toLocaleString()));
  return [
    el("div", "heading", el("h2", "", say(outcome)), badge),
    verdict && el("div", "text", text),
    verdict && el("p", "", verdict.reason),
    (error ?? verdict?.error) && el("p", "faint", (error ?? verdict.error).message),
    usage && el("p", "faint", `${cost} ${usage.estimated ? say("estimated") : ""}`),
  ];
}

function chart(curve) {
  const shape = (tag, attributes, ...children) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
  };
  const x = (step) => 30 + (840 * (step - 1)) / Math.max(1, curve.length - 1), y = (score) => 140 - 120 * score;
  const known = curve.filter((point) => point.score !== null);
  return shape("svg", { viewBox: "0 0 900 165", role: "img", "aria-label": known.map((p) => p.score.toFixed(2)).join(", ") },
    shape("line", { x1: 0, x2: 900, y1: y(0.8), y2: y(0.8) }),
    shape("text", { x: 450, y: y(0.8) - 6 }, say("doneLine")),
    shape("polyline", { points: known.map((p) => `${x(p.step)},${y(p.score)}`).join(" ") }),
    ...known.flatMap((p) => [shape("circle", { cx: x(p.step), cy: y(p.score), r: 4 }), shape("text", { x: x(p.step), y: y(p.score) - 9 }, p.score.toFixed(2))]),
    ...curve.map((p) => shape("text", { x: x(p.step), y: 160 }, p.score === null ? `${p.step} ${say("failed")}` : p.step)));
}
