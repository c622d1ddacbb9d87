"""What the programs around a model add to its work, so that only the work is compared.

Each family of harness is one entry of `HARNESSES`. All of them read every conversation, since a log or a
history does not say which program made it, and no family's marks occur in another's traffic.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from turnward.protocol.conversation import Entry, Foreign, ModelRequest, Text
from turnward.protocol.formats import BRIEFING_TAG, entries_of, only_compacts
from turnward.protocol.formats.responses import compaction
from turnward.protocol.message import Opaque

_NEVER = re.compile(r"(?!)")
_HEAD = 2_000
"""A harness marks a message within this much of its beginning."""


def _element(tag: str) -> re.Pattern[str]:
    """All of an element. The search takes linear time, even if the element is never closed."""
    return re.compile(rf"<({tag})(?: [^<>]*+)?>[^<]*+(?:<(?!/?\1\b)[^<]*+)*+</\1>")


class Harness(NamedTuple):
    """The marks of one family of programs."""

    reminders: tuple[re.Pattern[str], ...] = ()
    """What it adds to results and to messages. These are dropped."""
    unwrap: Callable[[str], str] = str
    """From a result to what the tool printed. A failed command's begins with `Exit code N`."""
    person: re.Pattern[str] = _NEVER
    """A person's words inside a message or a reminder of its own, as the group `words`."""
    notice: re.Pattern[str] = _NEVER
    """How the messages begin that it writes in the user's name."""
    summary: re.Pattern[str] = _NEVER
    """How the message begins that stands for a compacted history."""
    asks_for_summary: re.Pattern[str] = _NEVER
    summary_headers: Mapping[str, re.Pattern[str]] = {}
    """Or a header says that it does."""
    agent_headers: tuple[str, ...] = ()
    """These tell the agents of one session apart."""
    captions: tuple[str, ...] = ()
    """Arguments beside a command that are only shown to a person."""
    timing: tuple[str, ...] = ()
    """Arguments beside a command that say how long to wait for it."""


_BACKGROUND_JOB = re.compile(
    r"ID: \w+\)?\. Output is being written to: \S+|agentId: .*|output_file: \S+|<usage>[^<]*</usage>"
)


def _from_claude_code(result: str) -> str:
    if result.startswith(("Command ", "Async agent ")) or "agentId: " in result[-_HEAD:]:
        return _BACKGROUND_JOB.sub("", result)
    return result


def is_a_jobs_output(path: str) -> bool:
    """Claude Code has no tool to poll a job, and tells the model to read this file."""
    return path.endswith(".output") and "/tasks/" in path


CLAUDE_CODE = Harness(
    reminders=(_element("system[-_](?:reminder|warning)"), _element("task-id")),
    unwrap=_from_claude_code,
    person=re.compile(
        r"(?:<system-reminder>\s*|\A)The user sent a new message while you were working:\n(?P<words>[^\n]+)"
    ),
    notice=re.compile(
        r"<task-notification>|\w+ hook feedback:|\[SYSTEM NOTIFICATION"
        r"|\(no content\)\Z|Your response was cut off"
    ),
    summary=re.compile(r"This session is being continued from a previous conversation"),
    asks_for_summary=re.compile(
        r"^Your task is to create a detailed summary of (?:the|this) (?:\w+ portion of the )?conversation",
        re.MULTILINE,
    ),
    agent_headers=("x-claude-code-session-id", "x-claude-code-agent-id"),
    captions=("description",),
    timing=("timeout",),
)

_CODEX_HEAD = re.compile(
    r"(?:Chunk ID: \w+\n|Exit code: (?P<old>-?\d+)\n|Script (?P<script>\w+)[^\n]*\n)?Wall time:? [^\n]*\n"
    r"(?:Process exited with code (?P<code>-?\d+)\n|Process (?P<process>running)[^\n]*\n)?"
    r"(?:(?:Original token count|Total output lines): \d+\n)?Output:\n?"
)


_OLD_CODEX_TIME = re.compile(r'"duration_seconds":[\d.]+')


def _from_codex(result: str) -> str:
    if result.startswith('{"output":'):
        return _OLD_CODEX_TIME.sub("", result)
    if not (head := _CODEX_HEAD.match(result)):
        return result
    printed = result[head.end() :]
    if state := head["process"] or head["script"]:
        return f"Process {state}\n{printed}"
    return with_status(int((head["code"] or head["old"] or "0")[:9]), printed)


CODEX = Harness(
    reminders=(_element("environment_context"),),
    unwrap=_from_codex,
    notice=re.compile(r"# AGENTS\.md instructions"),
    summary=re.compile(f"Another language model started to solve this problem|{compaction.LEAD}"),
    asks_for_summary=re.compile(r"\AYou are performing a CONTEXT CHECKPOINT COMPACTION"),
    summary_headers={"x-codex-turn-metadata": re.compile(r'"request_kind":\s*"compact')},
    agent_headers=("thread-id",),
    captions=("justification",),
    timing=("yield_time_ms", "timeout_ms", "max_output_tokens"),
)

OPENCODE = Harness(
    notice=re.compile(r"Continue if you have next steps"),
    summary=re.compile(r"What did we do so far\?"),
    asks_for_summary=re.compile(r"\AHere is the conversation so far:\s*<conversation>"),
    agent_headers=("x-session-affinity",),
    captions=("description",),
    timing=("timeout",),
)


class _MiniResult(msgspec.Struct):
    returncode: int
    output: str


_MINI_TAGS = re.compile(r"<returncode>(-?\d{1,9})</returncode>\s*(?:<output>)?")


def _from_mini(result: str) -> str:
    if tags := _MINI_TAGS.match(result):
        return with_status(int(tags[1]), result[tags.end() :].removesuffix("</output>"))
    if result.startswith("{") and '"returncode"' in result[:40]:
        with suppress(msgspec.DecodeError, RecursionError):
            ran = msgspec.json.decode(result, type=_MiniResult)
            return with_status(ran.returncode, ran.output)
    return result.removeprefix("Your command ran successfully and did not produce any output.")


SWE_AGENT = Harness(
    unwrap=_from_mini,
    person=re.compile(r"\APlease solve this issue: (?P<words>.*?)\n\nYou can execute bash", re.DOTALL),
    notice=re.compile(r"Tool call error:"),
)

_ADVICE = re.compile(
    r"(?=.*\d)(?:.*\b(?:same|identical|repeated) (?:tool )?(?:call|command|action)"
    r"|.*\b(?:(?:called|made|run|repeated) this|this call|loop detected)\b"
    r"|(?:[\[(<]|(?:warning|note|reminder)\b|you have ).*\b(?:tokens|steps|turns) (?:left|remaining|used)\b)",
    re.IGNORECASE,
)
_ELEMENT_REF = re.compile(r"\[ref=\w+\]")


def _from_any(result: str) -> str:
    """Without a browser's element ids, or a remark at either end on the agent's own repeats or budget."""
    printed, _, last = result.rpartition("\n")
    if printed and _ADVICE.match(last, 0, 300):
        result = printed
    first, _, printed = result.partition("\n")
    if printed and _ADVICE.match(first, 0, 300):
        result = printed
    return _ELEMENT_REF.sub("", result)


OTHERS = Harness(
    reminders=(_element("environment_details"), _element(BRIEFING_TAG)),
    unwrap=_from_any,
    person=re.compile(r"\A<(task|feedback|user_\w+|command-name)>(?P<words>.*?)</\1>", re.DOTALL),
    summary=re.compile(
        r"[\W_]*+(?:(?:here|this|below|the following) is |here's )?(?:a |the |this |your )?(?:"
        r"(?:summary|recap) (?:of (?:the |our |your |this )?)?(?:(?:earlier|previous|prior) )?"
        r"(?:conversation|session|context|history|work|steps|messages|progress|so far)[\w (]{0,30}[:)\]>*\n]"
        r"|(?:(?:earlier|previous|prior) )?(?:conversation|session|context|history)"
        r"(?: was| has been)?[ _](?:summar|compact)\w*(?: so far)?[:.\]>*\n]|state_snapshot>|summary[\]>])",
        re.IGNORECASE,
    ),
    agent_headers=("x-deepseek-harness-session-id",),
    captions=("reason",),
    timing=("duration",),
)
HARNESSES = (CLAUDE_CODE, CODEX, OPENCODE, SWE_AGENT, OTHERS)

COMMAND_KEYS = ("command", "cmd", "CommandLine", "keystrokes", "chars", "code", "script")
_BESIDE_A_COMMAND = {name for harness in HARNESSES for name in harness.captions + harness.timing}
_BESIDE_A_LOOK = {"explanation", "task_progress"}
_LOOKS = re.compile(r"read|view|grep|search|list|find|glob|edit", re.IGNORECASE)
_SUMMARY_HEADING = re.compile(r"[\W_]*+(?:\w+ ){0,4}?(?:summary|recap|compact)[\w ]{0,30}[:\]>*\n]", re.I)
_RUNS_SOMETHING = re.compile(r"bash|sh\b|shell|exec|run|terminal|command|stdin|^(?:agent|task)$", re.I)


def with_status(status: int, printed: str) -> str:
    return f"Exit code {status}\n{printed}" if status else printed


def bare_result(result: str) -> str:
    """What the tool itself gave."""
    result = without_reminders(result)
    for harness in HARNESSES:
        result = harness.unwrap(result)
    return result.strip()


def bare_arguments(tool: str, arguments: Opaque) -> Opaque:
    """A call's arguments, less its caption and its timing. Beside no command, a `description` is data."""
    has_a_command = any(key in arguments for key in (*COMMAND_KEYS, "prompt"))
    is_a_line = " " in str(arguments.get("command") or arguments.get("cmd"))  # Not a word such as "add".
    dropped: set[str] = set()
    if has_a_command and (is_a_line or _RUNS_SOMETHING.search(tool)):
        dropped = _BESIDE_A_COMMAND | _BESIDE_A_LOOK
    elif _LOOKS.search(tool):
        dropped = _BESIDE_A_LOOK
    return {name: value for name, value in arguments.items() if name not in dropped} or arguments


def without_reminders(text: str) -> str:
    if "</" in text:
        for harness in HARNESSES:
            for reminder in harness.reminders:
                text = reminder.sub("", text)
    return text.strip()


def interjection_in(text: str) -> str:
    """What a person typed while the agent worked, if the harness passed it on inside this result."""
    found = "The user sent" in text and CLAUDE_CODE.person.search(text)
    return found["words"] if found else ""


Source = Literal["person", "notice", "markup", "summary"]
"""`markup` is a program's too, but may be what a tool gave."""


class Said(NamedTuple):
    """One text of a user's message, and who wrote it."""

    source: Source
    words: str


def said_in(text: str) -> Said:
    if words := interjection_in(text):
        return Said("person", words)
    bare = without_reminders(text)
    if not bare:
        return Said("notice", text if "<task-notification>" in text else "")
    for harness in HARNESSES:
        if harness.summary.match(bare, 0, _HEAD):
            return Said("summary", "")
        if harness.notice.match(bare):
            return Said("notice", bare)
        if found := harness.person.match(bare):
            return Said("person", found["words"])
    is_markup = bare.startswith("<") and bare.endswith(">")
    return Said("markup" if is_markup else "person", bare)


def is_headed_as_a_summary(words: str) -> bool:
    """A task may be too. So this counts only for a message that comes to an agent which is at work."""
    return bool(_SUMMARY_HEADING.match(words))


def is_a_summary(entry: Entry) -> bool:
    """Whether it stands for a compacted history: in words, or as a server's own item."""
    if any(isinstance(block, Foreign) and block.kind == "compaction" for block in entry.blocks):
        return True
    return any(said_in(block.text).source == "summary" for block in entry.blocks if isinstance(block, Text))


def asks_for_a_summary(request: ModelRequest) -> bool:
    """Whether a proxy's client will give up its history for the reply."""
    if not (original := request.original):
        return False
    spoken = [entry for entry in entries_of(request, last=3) if entry.role != "system"]
    blocks = [block for entry in spoken[-1:] if entry.role == "user" for block in entry.blocks]
    heads = [block.text[:_HEAD] for block in blocks if isinstance(block, Text)]
    for harness in HARNESSES:
        headers = [
            mark.search(original.headers.get(name, "")) for name, mark in harness.summary_headers.items()
        ]
        if any(headers) or any(map(harness.asks_for_summary.search, heads)):
            return True
    return only_compacts(request)


def agent_of(headers: Mapping[str, str]) -> int | None:
    """A number for the agent that sent a request, if its harness names it."""
    names = tuple(headers.get(name) for harness in HARNESSES for name in harness.agent_headers)
    return hash(names) if any(names) else None
