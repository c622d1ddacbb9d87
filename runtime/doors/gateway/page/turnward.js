// turnward's browser client: it starts, cancels, reconnects and resumes turns. Types are in /turnward.d.ts.

const PING_MS = 2000;
const SILENT_MS = 8000;
const MAX_UNREAD = 100000;

export class TurnwardError extends Error {
  constructor(code, message) {
    super(message);
    this.name = "TurnwardError";
    this.code = code;
  }
}

const randomName = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Turn {
  text = "";
  ended = null;
  error = null;
  #unread = [];
  #waiting = [];
  #after = -1;
  #step = 0;
  #wantsResult = false;
  #readers = 0;
  #confirmed = false;
  #unconfirmed = new Map();
  #opening;
  #send;

  constructor(opening, send) {
    this.name = opening.turn;
    this.session = opening.session;
    this.#after = opening.after ?? -1;
    this.#opening = opening;
    this.#send = send;
  }

  get over() {
    return Boolean(this.ended || this.error);
  }

  cancel(keep) {
    if (this.#opening) this.fail("cancelled", "The turn was cancelled before it was sent.");
    else if (!this.over || keep !== undefined) this.#tell("cancel", { type: "cancel", keep });
  }

  approve(id) {
    this.#tell(id, { type: "approval", id, allow: true });
  }

  deny(id, reason = "") {
    this.#tell(id, { type: "approval", id, allow: false, reason });
  }

  toolResult(id, content, options = {}) {
    this.#tell(id, { type: "tool_result", id, content, ...options });
  }

  async result() {
    this.#wantsResult = true;
    while (!this.over) await this.#arrival();
    if (this.error) throw this.error;
    return this.ended;
  }

  async *[Symbol.asyncIterator]() {
    this.#readers++;
    try {
      while (this.#unread.length || !this.over) {
        if (this.#unread.length) yield this.#unread.shift();
        else await this.#arrival();
      }
    } finally {
      this.#readers--;
    }
    if (this.error) throw this.error;
  }

  /** What to send on a connection that has not carried this turn yet. */
  greeting() {
    const first = this.#opening ?? {
      type: "resume",
      turn: this.name,
      session: this.session,
      after: this.#after,
    };
    this.#opening = null;
    this.#confirmed = false;
    return [first, ...this.#unconfirmed.values()];
  }

  get unsent() {
    return Boolean(this.#opening);
  }

  take(event) {
    if (event.type === "error") {
      if (!this.#confirmed || event.code === "superseded") return this.fail(event.code, event.message);
    } else if (event.seq === this.#after + 1) {
      this.#after = event.seq;
      this.#confirmed = true;
      this.#follow(event);
    } else return;
    // Whoever awaits only the result has not stalled, so the events that nobody reads are skipped.
    if (this.#unread.length >= MAX_UNREAD && this.#wantsResult && !this.#readers) this.#unread = [];
    if (this.#unread.push(event) > MAX_UNREAD) {
      this.cancel();
      this.fail("stalled", `${MAX_UNREAD} events went unread, so the turn was cancelled.`);
    }
    this.#wake();
  }

  fail(code, message) {
    if (!this.over) this.error = new TurnwardError(code, message);
    this.#wake();
  }

  #follow(event) {
    if (event.type === "tool_result") this.#unconfirmed.delete(event.id);
    if (event.type === "ended") {
      this.ended = event;
      this.text = event.text;
    }
    if (event.stream !== "answer" || event.candidate != null) return;
    const step = event.step ?? 0;
    if (step !== this.#step) {
      this.#step = step;
      this.text = "";
    }
    if (event.type === "delta") this.text += event.text;
    if (event.type === "discard") this.text = [...this.text].slice(0, event.keep).join("");
  }

  #tell(key, fields) {
    const command = { ...fields, turn: this.name, session: this.session };
    this.#unconfirmed.set(key, command);
    this.#send(command);
  }

  #arrival() {
    return new Promise((resolve) => this.#waiting.push(resolve));
  }

  #wake() {
    for (const resolve of this.#waiting.splice(0)) resolve();
  }
}

export class Turnward extends EventTarget {
  status = "idle";
  #turns = new Set();
  #late = [];
  #socket = null;
  #dialling = false;
  #silentMs = 0;
  #lostAt = null;
  #timer;
  #session = randomName();
  #leave = () => this.close();

  /** @param {ConstructorParameters<typeof import("/turnward.js").Turnward>[0]} options */
  constructor({ url = new URL(".", import.meta.url), token, reconnectMs = 60000 } = {}) {
    super();
    this.url = new URL("v1/turns", String(new URL(url, import.meta.url)).replace(/\/?(v1\/turns)?$/, "/"));
    this.url.protocol = this.url.protocol.replace("http", "ws");
    this.token = token;
    this.reconnectMs = reconnectMs;
    globalThis.addEventListener?.("pagehide", this.#leave); // Otherwise a closed tab's turns would run on.
  }

  start(options = {}) {
    // An empty option must not replace a default: a turn with no session would match none of its events.
    const given = Object.entries(options).filter(([, value]) => value !== undefined && value !== null);
    return this.#begin({
      type: "start",
      turn: randomName(),
      session: this.#session,
      detach: true,
      ...Object.fromEntries(given),
    });
  }

  resume(turn, session, after = -1) {
    return this.#begin({ type: "resume", turn, session, after });
  }

  close() {
    for (const turn of this.#turns) {
      turn.cancel();
      turn.fail("disconnected", "The client was closed.");
    }
    this.#late = [];
    this.#hangUp();
    this.#setStatus("idle");
  }

  #begin(opening) {
    // A token that has been replaced takes effect on a new connection.
    if (typeof this.token === "function" && this.#socket && !this.#running().length && !this.#late.length) {
      this.#hangUp();
    }
    const turn = new Turn(opening, (command) => this.#send(command, turn));
    this.#turns.add(turn);
    if (this.#open) {
      for (const command of turn.greeting()) this.#send(command);
    } else {
      this.#dial();
    }
    return turn;
  }

  get #open() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  #running() {
    for (const turn of this.#turns) if (turn.over) this.#turns.delete(turn);
    return [...this.#turns];
  }

  #send(command, turn) {
    if (this.#open) this.#socket.send(JSON.stringify(command));
    else if (turn?.over) {
      this.#late = [...this.#late.slice(-63), command];
      this.#dial();
    }
  }

  async #dial() {
    if (this.#socket || this.#dialling || !(this.#running().length || this.#late.length)) return;
    this.#dialling = true;
    if (this.#lostAt === null) this.#setStatus("connecting");
    try {
      const token = typeof this.token === "function" ? await this.token() : this.token;
      const offer = token ? [`turnward.token.${encodeURIComponent(token)}`] : [];
      this.#socket = new WebSocket(this.url, ["turnward.v1.json", ...offer]);
    } catch (error) {
      return this.#lost(String(error));
    } finally {
      this.#dialling = false;
    }
    this.#socket.onopen = () => this.#opened();
    this.#socket.onmessage = ({ data }) => this.#heard(JSON.parse(data));
    this.#socket.onclose = ({ code }) => this.#lost(`close code ${code}`);
    this.#silentMs = 0;
    this.#timer = setInterval(() => this.#probe(), PING_MS);
  }

  #opened() {
    this.#lostAt = null;
    this.#setStatus("open");
    const commands = [...this.#late.splice(0), ...this.#running().flatMap((turn) => turn.greeting())];
    for (const command of commands) this.#send(command);
  }

  #heard(event) {
    this.#silentMs = 0;
    const same = (turn) => turn.name === event.turn && turn.session === (event.session ?? turn.session);
    this.#running().find(same)?.take(event);
  }

  /** A network can drop with no close, so silence is tested. */
  #probe() {
    this.#silentMs += PING_MS;
    if (this.#silentMs >= SILENT_MS) this.#lost("it has gone silent");
    else this.#send({ type: "ping" });
  }

  #lost(why) {
    this.#hangUp();
    this.#lostAt ??= Date.now();
    const waited = Date.now() - this.#lostAt;
    for (const turn of this.#running()) {
      if (turn.unsent || waited > this.reconnectMs) {
        turn.fail("disconnected", `The gateway cannot be reached, or refuses the token (${why}).`);
      }
    }
    if (waited > this.reconnectMs) this.#late = [];
    const wanted = this.#running().length || this.#late.length;
    this.#setStatus(wanted ? "reconnecting" : "idle");
    if (wanted) setTimeout(() => this.#dial(), Math.min(200 + waited, 3000) * (0.5 + Math.random() / 2));
    else this.#lostAt = null;
  }

  #hangUp() {
    clearInterval(this.#timer);
    if (this.#socket) Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = null;
  }

  #setStatus(status) {
    this.status = status;
    this.dispatchEvent(new Event("status"));
  }
}
