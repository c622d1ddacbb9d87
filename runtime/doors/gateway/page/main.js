// The shell: views, language, theme, and keeping up with /api/state.
import { $ } from "./dom.js";
import { drawMonitor, wireControls } from "./monitor.js";
import { drawPlayground, wirePlayground } from "./playground.js";
import { chinese, say } from "./words.js";

let state, refusal, online = true, asked = 0, shown = 0;
const dark = () => (localStorage.theme ? localStorage.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);

async function call(path, options) {
  const response = await fetch(`/api/${path}`, options);
  if (response.status === 401) location.reload(); // To the login form.
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

async function refresh() {
  const mine = ++asked;
  const fresh = await call("state").catch(() => null);
  if (mine < shown) return; // A later answer overtook this one.
  if (fresh && !online) refusal = null; // It was the outage.
  [shown, online, state] = [mine, Boolean(fresh), fresh ?? state];
  draw();
}

async function post(path, body) {
  shown = ++asked; // Answers from before this change would undo it on screen.
  refusal = await call(path, { method: "POST", body: JSON.stringify(body) }).then(() => null, (error) => error.message);
  await refresh();
}

function draw() {
  const view = location.hash === "#playground" ? "playground" : "monitor";
  for (const main of document.querySelectorAll("main")) main.hidden = main.id !== `${view}-view`;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  Object.assign($("#link"), { className: `pill ${online ? "good" : "bad"}`, textContent: say(online ? "live" : "offline") });
  const problems = [refusal, ...(state?.problems ?? [])].filter(Boolean);
  Object.assign($("#problem"), { hidden: !problems.length, textContent: problems.join(" ") });
  if (state) drawMonitor(state, post);
}

function dress() {
  document.documentElement.lang = chinese() ? "zh-CN" : "en";
  document.documentElement.dataset.theme = localStorage.theme ?? "";
  for (const node of document.querySelectorAll("[data-text]")) node.textContent = say(node.dataset.text);
  $("#language").textContent = say("language");
  $("#theme").textContent = say(dark() ? "light" : "dark");
  draw();
  drawPlayground();
}

function listen() {
  const events = new EventSource("/api/events");
  events.onmessage = refresh;
  events.onerror = () => { // A browser gives up for good after an error status, so reconnect by hand.
    events.close();
    refresh();
    setTimeout(listen, 2000);
  };
}

$("#language").onclick = () => { localStorage.language = chinese() ? "en" : "zh"; dress(); };
$("#theme").onclick = () => { localStorage.theme = dark() ? "light" : "dark"; dress(); };
addEventListener("hashchange", draw);
wireControls(post);
wirePlayground();
dress();
listen();
