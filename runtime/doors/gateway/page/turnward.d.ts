export type Outcome =
  | "completed" | "cancelled" | "guarded" | "no_progress" | "timed_out" | "over_budget" | "failed";
export type Stream = "answer" | "reasoning" | "tool";

export interface Failure { code: string; message: string; status?: number; retry_after?: number }
export interface Message { role: string; content?: string | object[] | null; [field: string]: unknown }
export interface Usage {
  calls: number; input_tokens: number; output_tokens: number; estimated: boolean; cost: number | null;
}
export interface Verdict {
  index: number; best: string; score: number | null; verified: boolean; reason: string;
  grading: "full" | "partial" | "none"; candidates: string[]; scores: (number | null)[] | null;
  drawn: number; stopped: string; votes: Record<string, number> | null; passed: (boolean | null)[] | null;
  truncated: number[]; error: Failure | null;
}

interface Numbered { turn: string; seq: number; session?: string }
interface OfStream extends Numbered { stream: Stream; candidate?: number; step?: number }
interface OfTool extends Numbered { id: string; name: string; candidate?: number; step?: number }

export interface Hit extends OfStream {
  type: "hit"; rule: string; unit: string; summary?: string; repeats: number; offset: number; start: number;
  cancelled: boolean;
}
export interface Ended extends Numbered {
  type: "ended"; outcome: Outcome; text: string; usage: Usage; error?: Failure; finish_reason?: string;
  route?: string; warnings?: string[]; hit?: Hit; loop_start?: number; verdict?: Verdict;
  messages?: Message[]; output?: unknown;
}
export type TurnEvent =
  | Hit
  | Ended
  | (Numbered & { type: "started" })
  | (OfStream & { type: "delta"; text: string })
  | (OfStream & { type: "discard"; keep: number })
  | (Numbered & {
      type: "candidate"; candidate: number; outcome: Outcome; error?: Failure; model?: string;
      passed?: boolean; fault?: string; truncated?: boolean;
    })
  | (Numbered & { type: "scores"; scores: (number | null)[]; calls: number })
  | (Numbered & { type: "progress"; step: number; score: number | null; advice: string; error?: Failure })
  | (OfTool & { type: "approval_needed"; arguments: string })
  | (OfTool & { type: "tool_call"; arguments: string; client: boolean })
  | (OfTool & { type: "tool_result"; content: string; error: boolean })
  | { type: "error"; code: string; message: string };

/** The fields of the `start` command. `turnward schema` prints them all. */
export interface StartOptions {
  message?: string | Message;
  messages?: Message[];
  /** By default one of this client's own. A token that is bound to a session needs that name here. */
  session?: string;
  system?: string;
  model?: string;
  tools?: object[];
  approve?: string[];
  verify?: boolean | Record<string, unknown>;
  guard?: boolean | Record<string, unknown>;
  [field: string]: unknown;
}

export class TurnwardError extends Error {
  code: string;
}

/** Iterating it, and `result()`, throw if the turn is refused or lost. */
export class Turn implements AsyncIterable<TurnEvent> {
  private constructor();
  readonly name: string;
  readonly session: string;
  /** The answer so far, without what was discarded. */
  readonly text: string;
  readonly ended: Ended | null;
  readonly over: boolean;
  /** `keep` counts code points, as in `[...text].length`. */
  cancel(keep?: number): void;
  approve(id: string): void;
  deny(id: string, reason?: string): void;
  toolResult(id: string, content: unknown, options?: { error?: boolean; fatal?: boolean }): void;
  result(): Promise<Ended>;
  [Symbol.asyncIterator](): AsyncIterator<TurnEvent>;
}

/** It fires `status` when `status` changes. */
export class Turnward extends EventTarget {
  /** `url` is by default the gateway that served this module. A function is asked for each connection. */
  constructor(options?: { url?: string | URL; token?: string | (() => string | Promise<string>); reconnectMs?: number });
  readonly status: "idle" | "connecting" | "open" | "reconnecting";
  start(options: StartOptions): Turn;
  resume(turn: string, session: string, after?: number): Turn;
  /** Cancels the turns that are running. */
  close(): void;
}
