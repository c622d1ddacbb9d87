// turnward's browser client: it starts, cancels, reconnects and resumes turns. Types are in /turnward.d.ts.

const PING_MS = 2000;
const SILENT_MS = 8000;
const MAX_UNREAD = 100000;
const RENEW_AFTER = 0.75; // Of the time that a token has left.
const RENEW_WITHIN_MS = [200, 3600000];
const RENEWAL_MS = 20000;

export class TurnwardError extends Error {
  constructor(code, message) {
    super(message);
    this.name = "TurnwardError";
    this.code = code;
  }
}

const randomName = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

async function inTime(promise) {
  let timer;
  const tooLate = new Promise((_, reject) => {
    timer = setTimeout(() => reject(new Error("No token came in time.")), RENEWAL_MS);
  });
  return Promise.race([promise, tooLate]).finally(() => clearTimeout(timer));
}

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
  #earlierSteps = "";
  #thisStep = "";
  #opening;
  #lastGreeting;
  #wasTakenBack = false;
  #send;

  /** An opening with no session is in `session`, unless its token is bound to another. */
  constructor(opening, session, send) {
    this.name = opening.turn;
    this.session = opening.session ?? session;
    this.tenant = opening.tenant;
    this.#after = opening.after ?? -1;
    this.#opening = opening;
    this.#send = send;
  }

  get over() {
    return Boolean(this.ended || this.error);
  }

  get spoken() {
    return this.#earlierSteps + this.#thisStep;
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
  greeting(boundSession) {
    if (this.#opening) this.session = this.#opening.session ?? boundSession ?? this.session;
    const first = this.#opening ?? { type: "resume", after: this.#after };
    this.#lastGreeting = first;
    this.#opening = null;
    this.#confirmed = false;
    return [first, ...this.#unconfirmed.values()].map((command) => this.#addressed(command));
  }

  /** Makes a greeting that was refused for its token unsent again. It does so only once. */
  takeBack() {
    if (this.#confirmed || this.#wasTakenBack) return false;
    this.#wasTakenBack = true;
    this.#opening = this.#lastGreeting;
    return true;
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
      this.#thisStep = event.text || this.#thisStep;
    }
    if (event.candidate != null) return;
    if (["approval_needed", "tool_call", "tool_result"].includes(event.type)) {
      this.#earlierSteps = this.spoken;
      this.#thisStep = "";
    }
    if (event.stream !== "answer" || event.type === "hit") return;
    const step = event.step ?? 0;
    if (step !== this.#step) {
      this.#step = step;
      this.text = "";
    }
    if (event.type === "delta") this.text += event.text;
    if (event.type === "discard") this.text = [...this.text].slice(0, event.keep).join("");
    this.#thisStep = this.text;
  }

  #tell(key, command) {
    this.#unconfirmed.set(key, command);
    if (!this.#opening) this.#send(this.#addressed(command));
  }

  #addressed(command) {
    return { ...command, turn: this.name, session: this.session, tenant: this.tenant };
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
  #isReady = false;
  #boundSession;
  #renewalTimer;
  #renewal = null;
  #onAuthorized = (_answer) => {};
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
    return this.#begin({ type: "start", turn: randomName(), detach: true, ...Object.fromEntries(given) });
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
    const turn = new Turn(opening, this.#boundSession ?? this.#session, (command) =>
      this.#send(command, turn),
    );
    this.#turns.add(turn);
    if (this.#open) this.#greet(turn);
    else this.#dial();
    return turn;
  }

  #greet(turn) {
    for (const command of turn.greeting(this.#boundSession)) this.#send(command);
  }

  get #open() {
    return this.#isReady && this.#socket?.readyState === WebSocket.OPEN;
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
      const token = await this.#fetchToken();
      const offer = token ? [`turnward.token.${encodeURIComponent(token)}`] : [];
      this.#socket = new WebSocket(this.url, ["turnward.v1.json", ...offer]);
    } catch (error) {
      return this.#lost(String(error));
    } finally {
      this.#dialling = false;
    }
    // What a token is bound to, and how long it lasts, is asked before any turn is sent.
    this.#socket.onopen = () => (this.token ? this.#socket.send('{"type":"authorize"}') : this.#opened());
    this.#socket.onmessage = ({ data }) => this.#heard(JSON.parse(data));
    this.#socket.onclose = ({ code }) => this.#lost(`close code ${code}`);
    this.#silentMs = 0;
    this.#timer = setInterval(() => this.#probe(), PING_MS);
  }

  #opened() {
    this.#lostAt = null;
    this.#isReady = true;
    for (const command of this.#late.splice(0)) this.#send(command);
    for (const turn of this.#running()) this.#greet(turn);
    this.#setStatus("open");
  }

  #heard(event) {
    this.#silentMs = 0;
    if (event.type === "authorized") return this.#authorized(event);
    const turn = this.#running().find(
      ({ name, session, tenant }) =>
        name === event.turn &&
        session === (event.session ?? session) &&
        tenant === (event.tenant ?? undefined),
    );
    const mayRenew =
      event.type === "error" && event.code === "unauthorized" && typeof this.token === "function";
    if (mayRenew && turn?.takeBack()) this.#greetWithANewToken(turn, event);
    else turn?.take(event);
  }

  #authorized(answer) {
    this.#boundSession = answer.session;
    this.#onAuthorized(answer);
    this.#renewBefore(Date.now() + 1000 * answer.expires_in_s);
    if (!this.#isReady) this.#opened();
  }

  /** An idle client needs no renewal, since its next turn asks for a token anyway. */
  #renewBefore(expires) {
    clearTimeout(this.#renewalTimer);
    if (typeof this.token !== "function" || !(expires > Date.now())) return;
    const [least, most] = RENEW_WITHIN_MS;
    const renew = () => this.#running().length && this.#renew().catch(() => this.#renewBefore(expires));
    this.#renewalTimer = setTimeout(
      renew,
      Math.min(Math.max(RENEW_AFTER * (expires - Date.now()), least), most),
    );
  }

  /** Turns that are refused together share one renewal. */
  #renew() {
    this.#renewal ??= this.#sendANewToken().finally(() => {
      this.#renewal = null;
    });
    return this.#renewal;
  }

  async #sendANewToken() {
    const token = String(await this.#fetchToken());
    const answered = new Promise((resolve) => {
      this.#onAuthorized = resolve;
    });
    this.#send({ type: "authorize", token });
    const { error } = await inTime(answered);
    if (error) throw error;
  }

  async #fetchToken() {
    return typeof this.token === "function" ? inTime(this.token()) : this.token;
  }

  /** The token was revoked, or the device slept through its renewal. */
  async #greetWithANewToken(turn, refusal) {
    try {
      await this.#renew();
      if (turn.unsent && !turn.over && this.#open) this.#greet(turn);
    } catch (error) {
      turn.fail(refusal.code, `${refusal.message} It could not be renewed: ${error.message}`);
    }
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
    clearTimeout(this.#renewalTimer);
    this.#isReady = false;
    if (this.#socket) Object.assign(this.#socket, { onopen: null, onmessage: null, onclose: null }).close();
    this.#socket = null;
  }

  #setStatus(status) {
    this.status = status;
    this.dispatchEvent(new Event("status"));
  }
}
