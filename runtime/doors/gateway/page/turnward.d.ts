// The types of turnward's browser client, /turnward.js.

export class TurnwardError extends Error {
  code: string;
}

/** Iterating it, and `result()`, throw if the turn is refused or lost. */
export class Turn implements AsyncIterable<TurnEvent> {
  private constructor();
  readonly name: string;
  readonly session: string;
  /** The answer of this step so far, without what was discarded. */
  readonly text: string;
  /** All that was said so far, before tool calls too. It is what `keep` counts in. */
  readonly spoken: string;
  readonly ended: Ended | null;
  /** Why it was refused or lost. */
  readonly error: TurnwardError | null;
  readonly over: boolean;
  /** `keep` counts code points, as in `[...spoken].length`. */
  cancel(keep?: number): void;
  approve(id: string): void;
  deny(id: string, reason?: string): void;
  toolResult(id: string, content: unknown, options?: { error?: boolean; fatal?: boolean }): void;
  result(): Promise<Ended>;
  [Symbol.asyncIterator](): AsyncIterator<TurnEvent>;
}

/** It fires `status` when `status` changes. */
export class Turnward extends EventTarget {
  /** `url` is by default the gateway that served this module. A function is asked for each connection, and before its token expires. */
  constructor(options?: { url?: string | URL; token?: string | (() => string | Promise<string>); reconnectMs?: number });
  readonly status: "idle" | "connecting" | "open" | "reconnecting";
  start(options: StartOptions): Turn;
  resume(turn: string, session: string, after?: number): Turn;
  /** Cancels the turns that are running. */
  close(): void;
}

/** The fields of the `start` command. */
export interface StartOptions extends StartFields {
  /** By default the session that the token is bound to, or else one of this client's own. */
  session?: string | null;
}

/** One message of a conversation, in the shape of OpenAI's Chat Completions. */
export interface Message {
  role: string;
  content?: string | object[] | null;
  [field: string]: unknown;
}

// The rest is written by `python -m tools.generate`, from the structs in protocol/.

export type Outcome = "completed" | "cancelled" | "guarded" | "no_progress" | "timed_out" | "over_budget" | "failed";

export type Stream = "answer" | "reasoning" | "tool";

export type TurnEvent =
  | Started
  | Delta
  | Hit
  | Discard
  | CandidateEnded
  | Scores
  | Progress
  | ToolCalled
  | ApprovalNeeded
  | ToolClaimed
  | ToolReturned
  | CheckNeeded
  | Ended
  | Refusal;

/** The first event of every turn. */
export interface Started {
  type: "started";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
}

/** More text of one stream. With `candidate` it is a preview, and only `ended.text` is the answer. */
export interface Delta {
  type: "delta";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  /** Whether it is about the answer, the reasoning or a tool call's arguments. */
  stream: Stream;
  /** The candidate's place, from 0, in a turn that draws several. */
  candidate?: number;
  /** How many replies with tool calls came before this one. */
  step?: number;
  text: string;
}

/** The guard fired after `offset` characters of the stream. Its repetition began at `start`. */
export interface Hit {
  type: "hit";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  /** Whether it is about the answer, the reasoning or a tool call's arguments. */
  stream: Stream;
  /** The candidate's place, from 0, in a turn that draws several. */
  candidate?: number;
  /** How many replies with tool calls came before this one. */
  step?: number;
  /** The name of the rule that fired. */
  rule: string;
  /** The text that was repeated. */
  unit: string;
  /** How many times it came. */
  repeats: number;
  offset: number;
  start: number;
  /** The stream was cut. False if the guard only reports. */
  cancelled: boolean;
  /** It raises a card on the web page. */
  alarm?: boolean;
  /** In plain words, where `unit` alone does not say what was repeated. */
  summary?: string;
  /** The built-in tool inside which it happened. Then only that tool's own stream was cut. */
  tool?: string;
}

/** The stream is being sampled again: keep its first `keep` characters and drop the rest. */
export interface Discard {
  type: "discard";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  /** Whether it is about the answer, the reasoning or a tool call's arguments. */
  stream: Stream;
  /** The candidate's place, from 0, in a turn that draws several. */
  candidate?: number;
  /** How many replies with tool calls came before this one. */
  step?: number;
  keep: number;
}

/** One candidate has been written and checked, or has been dropped. */
export interface CandidateEnded {
  type: "candidate";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  candidate: number;
  outcome: Outcome;
  error?: Failure;
  /** The model or route that wrote it, if that was not the default. */
  model?: string;
  /** Whether it passed the checks. `null` if it was not checked. */
  passed?: boolean;
  /** What the check that it failed said. */
  fault?: string;
  /** The output limit cut it. */
  truncated?: boolean;
}

/** Each candidate's score so far. */
export interface Scores {
  type: "scores";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  scores: Array<number | null>;
  /** How many judgements the scores rest on. */
  calls: number;
}

/** Whether the steps up to `step` would already complete the task. No `score` means `error`. */
export interface Progress {
  type: "progress";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  step: number;
  score: number | null;
  /** Whether the agent should go on, is done, or should give up. */
  advice: "continue" | "done" | "stop";
  candidate?: number;
  reason?: string;
  error?: Failure;
}

/** The model has called a tool. If `client` is true, the turn waits for a `tool_result` with this `id`. */
export interface ToolCalled {
  type: "tool_call";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  /** What an answer to the call must name. */
  id: string;
  /** The tool's name. */
  name: string;
  candidate?: number;
  step?: number;
  /** As JSON text. */
  arguments: string;
  client: boolean;
  /** It no longer waits, as may be when a resume replays it. Do not run it. */
  answered?: boolean;
  /** The call's span, if the turn is traced. */
  traceparent?: string;
}

/** A call waits for an `approval` with this `id`. */
export interface ApprovalNeeded {
  type: "approval_needed";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  /** What an answer to the call must name. */
  id: string;
  /** The tool's name. */
  name: string;
  candidate?: number;
  step?: number;
  /** As JSON text. */
  arguments: string;
  /** It no longer waits, as may be when a resume replays it. Do not ask anyone. */
  answered?: boolean;
}

/** `claimant` was the first to claim this call, and nobody else may run it. */
export interface ToolClaimed {
  type: "tool_claimed";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  /** What an answer to the call must name. */
  id: string;
  /** The tool's name. */
  name: string;
  candidate?: number;
  step?: number;
  claimant: string;
}

/** A call is over. If the client is still working on it, it should stop. */
export interface ToolReturned {
  type: "tool_result";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  /** What an answer to the call must name. */
  id: string;
  /** The tool's name. */
  name: string;
  candidate?: number;
  step?: number;
  /** The result, as the model is shown it. */
  content: string;
  /** The call failed, and `content` says why. */
  error: boolean;
}

/** Under `check_output`, an answer waits for a `tool_result` with this `id`. An `error` turns it down. */
export interface CheckNeeded {
  type: "check_needed";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  id: string;
  text: string;
}

/** The last event of every turn, sent once all of its work has stopped. */
export interface Ended {
  type: "ended";
  /** The turn's name. */
  turn: string;
  /** The event's place in its turn, from 0, with no gaps. */
  seq: number;
  /** The session's name, if the command gave one. */
  session?: string;
  /** Over a connection, the one that the command named. */
  tenant?: string;
  outcome: Outcome;
  /** The answer, or as much of it as there was when the turn stopped. */
  text: string;
  /** All that the turn spent, with its candidates, retries and judgements. */
  usage: Usage;
  /** Why the turn failed or was stopped, if the outcome alone does not say. */
  error?: Failure;
  /** Why the model ended its reply, such as `stop` or `length`. */
  finish_reason?: string;
  /** The one that answered. */
  route?: string;
  /** What went less than well, though the turn could go on. */
  warnings?: Array<string>;
  /** Whole calls that the turn had no tools to run. */
  tool_calls?: Array<ToolCall>;
  /** The hit that ended the turn, if one did. */
  hit?: Hit;
  /** In a guarded turn, `text[:loop_start]` is the good part. */
  loop_start?: number;
  verdict?: Verdict;
  /** The result of `compare`. */
  comparison?: Comparison;
  /** The result of `track`. */
  curve?: Curve;
  /** The result of `criteria`. */
  criteria?: CriteriaListing;
  /** What the turn added to the conversation. */
  messages?: Array<Message>;
  /** The answer's value, of the type that `output` named. Only a completed turn has one, so check that. */
  output?: unknown;
}

/** One command was refused. The connection and its other turns go on. */
export interface Refusal {
  type: "error";
  code: string;
  message: string;
  turn?: string;
  session?: string;
  retry_after?: number;
  tenant?: string;
}

/** Why something failed. */
export interface Failure {
  code: string;
  message: string;
  /** The HTTP status that a model's server answered with. */
  status?: number;
  /** That server's own error. Only the proxy passes it on. */
  body?: string;
  /** Seconds after which asking again may help. */
  retry_after?: number;
  /** That server's headers about its limits. Only the proxy passes them on. */
  headers?: Array<[string, string]>;
  /** The format that `body` is in. */
  api?: string;
  /** The candidate that `message` names, for a client that would say it in its own words. */
  candidate?: number;
  /** It was a request to the verifier that failed, and not one to the model. */
  of_the_verifier?: boolean;
}

/** The whole turn's spend, and the part of it for each purpose. */
export interface Usage {
  /** Requests to models. */
  calls: number;
  input_tokens: number;
  output_tokens: number;
  /** The part of `input_tokens` that the server read from its cache. */
  cached_tokens: number;
  /** The part of `output_tokens` that was reasoning. */
  reasoning_tokens: number;
  /** Some request was cut or reported no usage, so its tokens were estimated from its text. */
  estimated: boolean;
  /** The part of `input_tokens` that the server wrote to its cache. */
  cache_write_tokens: number;
  /** The cost of the requests to models that have a price. The turn warns if others are left out. */
  cost: number | null;
  /** What was spent on writing answers. */
  generator: Spend;
  /** What was spent on grading them. */
  verifier: Spend;
}

/** One call that a model made. `extra_content` is what its vendor wants sent back with it. */
export interface ToolCall {
  type: "function";
  id: string;
  function: CalledFunction;
  extra_content?: object;
}

/** Which candidate is best, how sure that is, and what finding it out cost. */
export interface Verdict {
  /** `partial` if some judgements failed or were coarse, and `none` if nothing could be graded. */
  grading: "full" | "none" | "partial";
  /** The judgements that were asked of the verifier, with those that failed. */
  calls: number;
  failed_calls: number;
  /** The judgements that came from turnward's cache, at no cost. */
  cached_calls: number;
  /** Why grading is not `full`. */
  error: Failure | null;
  /** A limit cut the work short. */
  over_budget: boolean;
  /** No model was asked, so the scores mean nothing. */
  dry_run: boolean;
  /** The mean share of the verifier's probability that fell on valid grades. */
  letter_mass: number | null;
  /** How many scores had all their probability on a single grade. */
  one_hot: number;
  /** What the whole turn spent. In a dry run, it is what a real turn would need. */
  usage: Spend | null;
  /** The winner's place in `candidates`. */
  index: number;
  /** The winner's text. */
  best: string;
  /** From 0 to 1, and absolute: the best of a bad pool scores low. `null` if it was not measured. */
  score: number | null;
  /** The winner scored at least 0.8 on a whole grading, or passed a check and no judge scored it too low. */
  verified: boolean;
  /** Why it won: the verifier's own words, or an account of the vote or the checks. */
  reason: string;
  /** How the winner was found. */
  strategy: string;
  /** The text of each candidate, in order. A dropped candidate's is empty. */
  candidates: Array<string>;
  /** The candidates' places, best first. */
  ranking: Array<number> | null;
  /** Each candidate's score, in order. `null` for one that was not measured. */
  scores: Array<number | null> | null;
  /** By criterion id, each candidate's score. */
  breakdown: Record<string, Array<number | null>> | null;
  /** The candidates that looped, failed or were stopped. */
  dropped: Array<Dropped>;
  /** The candidates that the output limit cut. They lose to any whole one, and are never `verified`. */
  truncated: Array<number>;
  /** How many candidates were begun. */
  drawn: number;
  /** Why no more were drawn. */
  stopped: "accepted" | "agreed" | "all_drawn" | "failing" | "interrupted" | "over_budget";
  /** The final answer that won the vote. */
  answer: string | null;
  /** How many candidates gave each final answer, with the most common answer first. */
  votes: Record<string, number> | null;
  /** Whether each candidate passed the checks. `null` for one that was not checked. */
  passed: Array<boolean | null> | null;
  /** The model or route that wrote each candidate, if `models` were given. */
  models: Array<string | null> | null;
  /** The verifier gave no reason, so `reason` only puts `index` and `breakdown` into words. */
  unexplained: boolean;
  /** The value of `best`, if the turn was given an `output`. */
  output: unknown;
  /** The runs of an agent that were shortened to `verifier.run_chars` before they were judged. */
  shortened: Array<number>;
  /** How many candidates could have voted, but had no final answer. */
  abstained: number;
  /** Why `best` won nothing, and is only the best that there is to show. `null` if it is a real winner. */
  no_winner: "below_accept" | "none_passed" | "not_graded" | "tie" | "vote_unfinished" | null;
}

/** The rewards of two attempts at one task, from 0 to 1. `winner` is `null` for a tie, or with no grade. */
export interface Comparison {
  /** `partial` if some judgements failed or were coarse, and `none` if nothing could be graded. */
  grading: "full" | "none" | "partial";
  /** The judgements that were asked of the verifier, with those that failed. */
  calls: number;
  failed_calls: number;
  /** The judgements that came from turnward's cache, at no cost. */
  cached_calls: number;
  /** Why grading is not `full`. */
  error: Failure | null;
  /** A limit cut the work short. */
  over_budget: boolean;
  /** No model was asked, so the scores mean nothing. */
  dry_run: boolean;
  /** The mean share of the verifier's probability that fell on valid grades. */
  letter_mass: number | null;
  /** How many scores had all their probability on a single grade. */
  one_hot: number;
  /** What the whole turn spent. In a dry run, it is what a real turn would need. */
  usage: Spend | null;
  reward_a: number | null;
  reward_b: number | null;
  winner: "a" | "b" | null;
  reason: string;
  /** By criterion id, the two rewards. */
  breakdown: Record<string, Array<number | null>> | null;
  /** Which runs were shortened before they were judged: 0 is the first, and 1 the second. */
  shortened: Array<number>;
}

/** For each checkpoint, whether the steps so far complete the task, and the advice that follows. */
export interface Curve {
  /** `partial` if some judgements failed or were coarse, and `none` if nothing could be graded. */
  grading: "full" | "none" | "partial";
  /** The judgements that were asked of the verifier, with those that failed. */
  calls: number;
  failed_calls: number;
  /** The judgements that came from turnward's cache, at no cost. */
  cached_calls: number;
  /** Why grading is not `full`. */
  error: Failure | null;
  /** A limit cut the work short. */
  over_budget: boolean;
  /** No model was asked, so the scores mean nothing. */
  dry_run: boolean;
  /** The mean share of the verifier's probability that fell on valid grades. */
  letter_mass: number | null;
  /** How many scores had all their probability on a single grade. */
  one_hot: number;
  /** What the whole turn spent. In a dry run, it is what a real turn would need. */
  usage: Spend | null;
  /** The steps that were scored, from 1. */
  checkpoint_steps: Array<number>;
  /** One for each checkpoint, from 0 to 1. `null` where grading failed. */
  scores: Array<number | null>;
  done: boolean;
  advice: "continue" | "done" | "stop";
}

/** The names of the rubrics that ship with turnward, and the one that was asked for. */
export interface CriteriaListing {
  available: Array<string>;
  name: string | null;
  text: string | null;
  rubric: Rubric | null;
}

/** The requests and tokens of some work, and what they cost. */
export interface Spend {
  /** Requests to models. */
  calls: number;
  input_tokens: number;
  output_tokens: number;
  /** The part of `input_tokens` that the server read from its cache. */
  cached_tokens: number;
  /** The part of `output_tokens` that was reasoning. */
  reasoning_tokens: number;
  /** Some request was cut or reported no usage, so its tokens were estimated from its text. */
  estimated: boolean;
  /** The part of `input_tokens` that the server wrote to its cache. */
  cache_write_tokens: number;
  /** The cost of the requests to models that have a price. The turn warns if others are left out. */
  cost: number | null;
}

/** The name of the tool that a model called, and its arguments as JSON text. */
export interface CalledFunction {
  name: string;
  arguments: string;
}

/** A candidate that looped, failed or was stopped, and so could not win. */
export interface Dropped {
  candidate: number;
  outcome: Outcome;
  error: Failure | null;
}

/** The criteria that the verifier judges by, and a `note` of facts that go with them. */
export interface Rubric {
  criteria: Array<Criterion>;
  note: string;
}

/** One thing that candidates are judged on. */
export interface Criterion {
  id: string;
  name: string;
  description: string;
}

/** Answer a conversation, with tools if there are any. */
export interface StartFields {
  /** The turn's name, which the client chooses. Python's calls make one up. */
  turn?: string;
  /** The session that the turn is in. By default it is the connection's own. */
  session?: string | null;
  /** The tenant that the operator acts for. The turn is in that tenant's sessions, and under its quota. */
  tenant?: string | null;
  /** The name of a route, or a model on the top-level server. */
  model?: string | null;
  /** The time for each request to a model. */
  timeout_ms?: number | null;
  /** The output limit of each request to the model. */
  max_output_tokens?: number | null;
  /** The time for the whole turn. */
  deadline_ms?: number | null;
  /** The most requests of the whole turn. */
  max_calls?: number | null;
  /** The most tokens of the whole turn, prompts and judgements included. */
  max_tokens?: number | null;
  /** Call no model, and estimate what the turn would spend. */
  dry_run?: boolean;
  /** Let the turn outlive its connection, so that it can be resumed. */
  detach?: boolean;
  /** A turn of the same session to stop first. `*` means whichever turn is adding to its history. */
  replaces?: string | null;
  /** Labels for the turn's trace, and for searching the page. */
  tags?: Record<string, string>;
  /** With `tenant`, keys of the settings under `quota` that hold for this turn, as a token's own would. */
  tenant_quota?: object;
  /** A W3C `traceparent`. The turn's spans become part of that trace. */
  traceparent?: string | null;
  /** Keys of the settings under `guard`, or whether the turn is guarded. */
  guard?: GuardSettings | boolean | null;
  /** Keys of the settings under `verify`, or whether the answer is the best of several. */
  verify?: VerifySettings | boolean | null;
  /** The temperature of each request for an answer. By default it is the server's. */
  temperature?: number | null;
  /** Whether every final answer is the best of several. */
  auto_verify?: boolean | null;
  /** The verifier's tools that the model may call. */
  builtin_tools?: Array<"verifier_compare" | "verifier_criteria" | "verifier_select" | "verifier_track" | "verify_answer"> | null;
  /** The most replies of an agent in one turn. Then the turn ends `over_budget`. */
  max_steps?: number | null;
  /** The time for each call of a tool. Then it is cancelled, and the model is told that it may have run. */
  tool_timeout_ms?: number | null;
  /** The whole conversation. It is not stored in the session's history. */
  messages?: Array<Message> | null;
  /** The user's next message in the session, whose history the turn reads and adds to. */
  message?: string | Message | null;
  /** The system prompt. */
  system?: string | null;
  /** One of the operator's `presets`, or `deep_verifier`. It gives the options that the turn leaves out. */
  preset?: string | null;
  /** The tools that the model may call. Their calls are sent to the turn's owner. */
  tools?: Array<object>;
  /** The tools whose calls wait for approval. */
  approve?: Array<string>;
  /** The shape that the answer must have, as a JSON Schema. */
  output?: object | null;
  /** Send each answer that fits `output` to the client in a `check_needed`, for checks of its own. */
  check_output?: boolean;
  /** Keys of the settings under `track`, or whether the stop-loss watches the turn. */
  track?: TrackSettings | boolean | null;
  /** More fields for each request, such as `top_p`, named as in Chat Completions. */
  params?: object;
}

/** How loops are found, and what is done about one. */
export interface GuardSettings {
  /** Whether streams and steps are watched at all. */
  enabled?: boolean;
  /** Which rules run, and how much repeated text they wait for. */
  profile?: "agent" | "default" | "patient" | "rice";
  /** What a hit does: end the turn, only send `hit`, or drop the loop and have the model go on. */
  on_hit?: "cancel" | "report" | "retry";
  /** False means the same as `on_hit = "report"`. */
  cancel?: boolean;
  /** Whether a hit shows on the page until someone acknowledges it. */
  alarm?: boolean;
  /** Whether the page plays a sound for a hit. */
  sound?: boolean;
  /** Whether all sessions are watched, or only those that are chosen on the page. */
  scope_default?: "all" | "selected";
  /** How many times one looping reply is retried. The next hit cancels the reply. */
  retries?: number;
  /** What the model is told before a retry. */
  nudge?: string;
  /** The `frequency_penalty` of a retry without tools, for a server that is known to take one. */
  retry_penalty?: number;
  /** Characters of repeated text that any rule waits for. By default it is the profile's. */
  budget?: number | null;
  /** Characters that are added to `budget`, whatever the profile. The page calls it "Extra patience". */
  extra_budget?: number;
  /** Characters that are added to `budget` for a tool's arguments, but not under the profile `rice`. */
  tool_budget?: number;
  /** In code, the rules about echoes and numbered lines wait for this many times more text. */
  code_factor?: number;
  /** How many copies of a unit, a step or a call make a loop. */
  repeats?: number;
  /** How many steps an agent may spend polling, with a sleep, for something that does not change. */
  wait_steps?: number;
  /** The shortest unit of the rule `cycle`, in characters. */
  min_unit?: number;
  /** The longest unit of the rule `cycle`, in characters. */
  max_unit?: number;
  /** How many characters back the rules look. */
  window?: number;
  /** How many characters the rule `cycle` waits for if the repeated text contains no word. */
  data_chars?: number;
  /** Whether the rule `phrase` runs. */
  phrases_enabled?: boolean;
  /** The phrases that the rule `phrase` counts. */
  phrases?: Array<string>;
  /** How many times a phrase must occur. */
  phrase_repeats?: number;
  /** The share of the text, from a phrase's first copy to its last, that the copies must fill. */
  phrase_share?: number;
  /** How many lines in a row make the rules `numbered` and `numbered_cycle` fire. 0 turns them off. */
  numbered_lines?: number;
  /** For the rule `numbered`: the share of the lines' letters and digits that must be letters. */
  numbered_share?: number;
  /** How many of the last lines the rule `density` looks at. 0 turns it off. */
  density_lines?: number;
  /** For the rule `density`: the share of the last lines that must repeat an earlier one of them. */
  density_share?: number;
  /** The length at which the rule `flood` fires. 0 turns it off. */
  flood_chars?: number;
  /** The longest unit of the rule `long_cycle`, in characters. 0 turns it off. */
  long_unit?: number;
  /** The length at which the rule `echo` fires. 0 turns it off. */
  echo_chars?: number;
  /** The length at which the rule `counter` fires. 0 turns it off. */
  counter_chars?: number;
  /** The length at which the rule `paraphrase` fires. 0 turns it off. */
  paraphrase_chars?: number;
  /** The length at which the rule `salad` fires. 0 turns it off. */
  salad_chars?: number;
  /** The most reasoning before the model is asked, once, for its answer. 0 is no limit. */
  reasoning_chars?: number;
}

/** Best-of-N, and the defaults of `select`. */
export interface VerifySettings {
  /** The most candidates to draw. */
  n?: number;
  /** How to choose among the candidates. By default it is `race`. */
  strategy?: "pivot" | "race" | "round_robin" | "score" | "tournament" | "vote" | null;
  /** What the verifier judges by, such as the name or path of a rubric. */
  criteria?: string | Record<string, string> | Array<string | Record<string, string>>;
  /** Facts that the verifier should know. */
  context?: string;
  /** How often each judgement is made. By default the strategy decides. */
  n_evaluations?: number | null;
  /** For `pivot`: how many of the best meet all the others. */
  pivots?: number | null;
  /** The seed of the order in which candidates meet. */
  seed?: number;
  /** Whether the model's own first answer is one of the candidates. */
  include_draft?: boolean;
  /** Whether each candidate is one completion, or the work of a sub-agent. */
  generation?: "raw" | "subagent";
  /** What runs a sub-agent: turnward's own agent, or one of the runtime's `providers`. */
  subagent_provider?: string;
  /** Whether sub-agents get the turn's tools. */
  subagent_tools?: boolean;
  /** Seconds that the other candidates have, once half are in. By default they are waited for. */
  straggler_grace?: number | null;
  /** For `vote` and `eval`: the kind of final answer to find and compare. */
  answer?: "auto" | "choice" | "code" | "json" | "math" | "number" | "text";
  /** For `vote` and `eval`: the text that precedes the final answer. */
  answer_after?: string | null;
  /** Stop at the first candidate that scores this much. */
  accept?: number | null;
  /** Draw one at a time, and show each the best so far with its review. */
  refine?: boolean;
  /** The names of checks that the operator defined. They run before any judgement. */
  checks?: Array<string>;
  /** The models or routes to draw from. */
  models?: Array<string>;
}

/** When tracking advises stopping, and whether an agent's turn is then ended (the stop-loss). */
export interface TrackSettings {
  /** Whether an agent's steps are scored as it works, and a turn that has stalled is ended. */
  enabled?: boolean;
  /** A score under this is no progress. */
  low?: number;
  /** How many scores in a row under `low` mean that the agent has stalled. */
  patience?: number;
  /** Stopping is also advised when the last two scores are this far below the best. */
  fall?: number;
}
