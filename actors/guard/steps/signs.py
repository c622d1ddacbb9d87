"""What the words of a tool's result, a call or a person's request give away about an agent's steps."""

import re
from itertools import dropwhile
from typing import Literal, NamedTuple

EDGE = 600
"""Of a long result, only this much at each end is read closely."""
_DURATION = r"\d[\d.]*+(?:[hm]\d[\d.]*+)*\ ?(?:[mµun]?s|secs?|(?:milli)?seconds?|m|min(?:ute)?s?|h|hours?)\b"
_TIMING = re.compile(rf"\ in\ {_DURATION}", re.VERBOSE)
_VOLATILE = re.compile(
    rf"""\b(?: \d{{4}}-\d\d-\d\d[t ]\d\d:[\d:.,]+ | \d\d?:\d\d:\d\d[\d.,]* | {_DURATION}
    | [0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}\b | 1\d{{9,12}}(?:\.\d+)?\b
    | (?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{{8,}}\b | (?<=/)tmp[\w-]{{6,}} | (?:req|trace|span)[_-][\w-]{{4,}}
    | job\W{{1,3}}(?=\d*[a-z])(?=[a-z]*\d)[a-z\d]{{5,}}\b
    | (?:p?pid|process|took|ts|attempt|nonce|\w*?(?:elapsed\w*|duration\w*|latency\w*|time(?:stamp)?|_ms|_at)
        |\w*?(?:request|trace|span|chunk|run|event|correlation|error|call)[ _-]?id)
        \W{{1,5}}[\w.:+-]*\d[\w.:+-]*)""",
    re.VERBOSE,
)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_FEW_ADDRESSES = 4
"""More than these in a result that did not fail are its data."""
_WHICH_LINES = re.compile(rb"[Ll]ines \d+ ?(?:-|to)|\d more lines|offset[ =]\d")
_DIGIT = re.compile(r"\d")
_PARTICULARS = re.compile(
    r"""'[^'\n]*'|"[^"\n]*"(?!:)|`[^`\n]*`|(?<![\w./-])(?!\d+/\d)[\w.-]*+/[\w./-]*|\b[\w-]+\.[a-z]{1,4}\b"""
)
_NO_FAILURE = re.compile(
    r"""\b(?:0|no|without)\ (?:errors?|fail\w*) | \btest_\w+
    | (?<![\w./-])(?:[\w.-]*+/[\w./-]* | [\w-]++\.[a-z]{1,4}\b)
    | (?:error|fail)\w*"?\s*[:=]\s*(?:null|false|none|0\b|""|\[\])""",
    re.VERBOSE,
)
_FAILURES = (
    "error|exception|traceback|fatal|refused|denied|forbidden|rejected|invalid|unauthorised|unauthorized|"
    "exceeded|fail|timed out|cannot|can not|can't|may not|could not|did not|unable to|not allowed|"
    "not permitted|[turnward stopped|错误|失败|拒绝|无法|エラー|失敗"
)
_FAILURE_WORDS = _FAILURES.split("|")
_BAD_STATUS = re.compile(r"(?:exit|return)\w*\W{0,3}(?:with )?(?:code|status)?\W{0,3}[1-9]")
_EXIT_CODE = re.compile(r"exit code -?[1-9]\d*")
_ERROR_LINE = re.compile(r"\W*+(?:\w++\W++){0,2}?\w*(?:error|exception|fatal|fail(?:ed)?|traceback)\b|错误")
_TIMED_OUT = re.compile(r"timed[ _]out|timeout")
_NOT_FOUND = re.compile(r"not[ _]found|no such|does not exist")
_ABSENCE = re.compile(r"\bno\b|\bnot\b|nothing|missing|没有|未找到")
_SUCCESS = re.compile(
    r"\b(?:ok|done|passed|succe\w+|saved|written|updated|created|(?:code|status)\W+0)\b|成功"
)
_PENDING = re.compile(
    r"""(?<![\w./-])(?:running|pending|queued|waiting|processing|building|starting|provisioning|deploying
    |in[ _-]progress|still\ (?:active|\w+ing)|not\ (?:yet|ready|done|finished)|no\ \w+\ (?:yet|so\ far))
    (?![\w/-]|\.\w|["']?\s*[:=]\s*(?:false|null|none|\d|\[)|\ \d+\ tests?)|运行中|进行中|处理中|排队|等待""",
    re.VERBOSE,
)
_NOT_YET = re.compile(r"(?<![\w./-])(?:pending|queued|not ready|still running)(?![\w./:=-])")
"""Some commands say this with a status that is not 0."""
_RUNNING = re.compile(
    r"""\b(?:status|state)\W{1,4}(?:running|working|pending|queued|in[ _-]progress)\b
    | "(?:done|finished|ready|completed?)":\s*false""",
    re.VERBOSE,
)
"""A status that says so, whatever output comes with it."""
_WORD = re.compile(r"[^\W\d_]+")
_SLEEP = re.compile(
    r"(?:^|[;&|(){!`\n]|\b(?:do|then|else)\s|-l?c\s+['\"]?)[ \t]*"
    r"(?:(?:start-)?sleep\s+[\d$.\"'-]|wait(?:\s+[$%\d]|[ \t]*(?:$|[;&\n]))|kubectl wait\s|gh run watch\b)"
    r"|\bsleep\(\s*[\d.]|['\"]sleep \d+\w?\s*[;&]|^action:.*wait\b",
    re.IGNORECASE,
)
_FILE = re.compile(
    r"(?<![\w./:$@*~-])(?:[\w.~-]*+/[\w./-]*\w|[\w-]++(?:\.[\w-]+)*\.[a-z]\w{0,4})(?![\w(:/.-])"
)
_PATCHED = re.compile(r"^(?:\*\*\* \w+ File: |\+\+\+ )(\S+)", re.MULTILINE)
_WRITTEN = re.compile(r"(?:(?<![\d&=-])>|\btouch |\bmkdir (?:-p )?) ?([a-zA-Z][\w-]*)(?![\w./-])")
_WRITES = re.compile(r"(?<![\d&=-])>(?!\s*/dev/|[&=])|\b(?:touch|tee|cp|mv|mkdir|sed -i|apply_patch)\s")
_GO_ON = re.compile(
    r"\W*(?:(?:ok|okay|please|now)\W+)*(?:continue|go on|proceed|keep going|carry on|go ahead|next"
    r"|继续|続けて)"
    r"(?:\W+(?:please|working|with|on|the|your|task))*\W*"
    r"|please continue (?:working|on).*"
    r"|.*(?:exactly one (?:action|tool|command|bash|code)|did not (?:use|call) a tool|automated message).*",
    re.IGNORECASE | re.DOTALL,
)
_COMMAND = re.compile(
    r"```.*?```|<(?!think)(\w++)[ >].*?</\1>|^(?:action|command)(?: input)?:[^\n]+", re.I | re.S | re.M
)
_MOST_UNCLOSED = 100
_COMMAND_IN_JSON = re.compile(r'"(?:commands?|cmd|action)"\s*:.*', re.DOTALL)
_NUMBERS = (
    "five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_COUNTS = {word: count for count, word in enumerate(_NUMBERS.split(), 5)}
_COUNTS |= {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "hundred": 100, "dozen": 12, "二十": 20}
_COUNTS |= {character: count for count, character in enumerate("五六七八九十", 5)}
_COUNT = re.compile(
    r"(?<![A-Za-z\d.#:-])(?<!first )(?<!only )(?<!top )(?<!last )(?<!than )(?<!most )"
    rf"(\d{{1,4}}|{'|'.join(_COUNTS)})"
    r"( ?(?:more )?(?:times(?! \w+er\b| (?:more|less|as) )|x\b|次|回|遍|下)| (?!times)[a-z]+(?: [a-z]+)?s\b)",
    re.I,
)
_OPEN_ENDED = re.compile(
    r"(?<![\w./-])(?:until|wait|poll|repeatedly|keep \w+ing)(?![\w/-]|\.\w)|直到|等待", re.IGNORECASE
)
_SHORT_REQUEST = 1_000
"""A longer one has numbers and the word "until" in it by chance, so only "N times" counts."""

ResultKind = Literal["failure", "pending", "other", "absence", "bare"]
"""`bare` is an acknowledgement, the same however well the work is going."""


def edges_of(result: str) -> str:
    """The part of a result that is read closely, in lower case."""
    return (result if len(result) <= 2 * EDGE else f"{result[:EDGE]}\n{result[-EDGE:]}").lower()


def without_timing(result: str) -> str:
    """A result without the time that it says the tool took."""
    return result[:-EDGE] + _TIMING.sub("", result[-EDGE:])


def fingerprint(result: str, kind: ResultKind) -> int:
    """A number that is equal for results that differ only in times, ids and pids."""
    is_data = kind != "failure" and result.count("0x") > _FEW_ADDRESSES
    if len(result) <= 2 * EDGE:
        return hash(_steady(result, is_data))
    head = _steady(result[: EDGE // 2], is_data)
    tail = _steady(result[-EDGE // 2 :], is_data)
    without_numbers = result.encode(errors="replace").translate(None, b"0123456789abcdef.")
    return hash((head[: EDGE // 4], tail[-EDGE // 4 :], without_numbers))


def _steady(text: str, keeps_addresses: bool) -> str:
    text = text.lower() if keeps_addresses else _ADDRESS.sub("#", text.lower())
    return "\n".join(_VOLATILE.sub("#", line) if _DIGIT.search(line) else line for line in text.split("\n"))


def shape_of(edges: str) -> int:
    return hash(edges.encode(errors="replace").translate(None, b"0123456789"))


def cause_of(edges: str, *, of_an_edit: bool) -> int:
    """What a failure says, whichever name or file it says that of. A count that changes is another cause.

    An edit that is refused has its reason in the first line, and its own text after that.
    """
    said = edges.partition("\n")[0] if of_an_edit and not _EXIT_CODE.match(edges) else edges[-EDGE:]
    return hash(_steady(_PARTICULARS.sub("#", said), keeps_addresses=False))


def ending_of(edges: str) -> int:
    """The words at the end of a result, in any order, and its last line."""
    last_line = _steady(edges.rpartition("\n")[2][-EDGE // 4 :], keeps_addresses=False)
    return hash((frozenset(words_of(edges[-EDGE:])[1:]), last_line))


def lines_of(result: str) -> list[bytes]:
    """Also those of a text inside JSON, and without a note at either end of which lines are shown."""
    lines = result.encode(errors="replace").replace(b"\\n", b"\n").split(b"\n")
    if len(lines) > 4:
        head = [line for line in lines[:2] if not _WHICH_LINES.search(line, 0, 200)]
        tail = [line for line in lines[-2:] if not _WHICH_LINES.search(line, 0, 200)]
        lines = head + lines[2:-2] + tail
    return list(map(bytes.strip, lines))


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def kind_of(edges: str, *, after_a_sleep: bool) -> ResultKind:
    """What sort of result it is. A wait that times out only says "not yet"."""
    if _EXIT_CODE.fullmatch(edges):  # As when grep finds nothing.
        return "absence"
    if status := _EXIT_CODE.match(edges):
        printed = edges[status.end() :]
        return "pending" if _NOT_YET.search(printed) and not _speaks_of_failure(printed) else "failure"
    if _RUNNING.search(edges, 0, 200) and not _ERROR_LINE.match(_NO_FAILURE.sub("", edges[:80])):
        return "pending"
    if after_a_sleep:
        edges = _TIMED_OUT.sub("pending", edges)
    if _speaks_of_failure(edges) and _speaks_of_failure(_NO_FAILURE.sub("", edges)):
        return "failure"
    if edges.startswith("process running"):
        return "pending"
    if len(edges) > EDGE:
        return "other"
    words = words_of(re.sub(r"</?\w+>|\S*\d\S*", " ", edges))
    if len(words) <= 40 and _PENDING.search(edges):
        return "pending"
    if _SUCCESS.search(edges):
        return "bare"
    if _ABSENCE.search(edges):
        return "absence"
    return "bare" if len(words) <= 3 else "other"


def _speaks_of_failure(text: str) -> bool:
    """Plain searches, since one pattern of all these words takes several times as long."""
    if any(word in text for word in _FAILURE_WORDS):
        return True
    return ("exit" in text or "return" in text) and bool(_BAD_STATUS.search(text))


def is_an_error(edges: str) -> bool:
    """Whether a failure is the tool's own, and not just a text that speaks of errors."""
    lines = edges.split("\n")
    return bool(
        _EXIT_CODE.match(edges) or any(_ERROR_LINE.match(line, 0, 80) for line in (lines[0], lines[-1]))
    )


def says_not_found(edges: str) -> bool:
    return len(edges) < EDGE // 3 and bool(_NOT_FOUND.search(edges))


def sleeps(command: str) -> bool:
    return len(command) <= EDGE and bool(_SLEEP.search(command))


def writes(command: str) -> bool:
    return bool(_WRITES.search(command[:EDGE]))


def files_in(command: str) -> list[str]:
    """The files that a command names before any document or script of its own begins."""
    lines = [
        line for line in command[:EDGE].split("\n") if line.strip() and not line.startswith(("```", "#"))
    ]
    after_cd = list(dropwhile(lambda line: line.startswith("cd ") and "&" not in line, lines))
    return [file for line in after_cd[:1] for file in _FILE.findall(line) + _WRITTEN.findall(line)]


def files_patched_by(text: str) -> list[str]:
    return _PATCHED.findall(text) if "*** " in text or "+++ " in text else []


def files_named_by(edges: str) -> list[str]:
    return _FILE.findall(edges.replace(":", " "))


def is_go_on(message: str) -> bool:
    """Whether it is what a program says between steps, where a person would say something of their own."""
    return bool(_GO_ON.fullmatch(message[: 2 * EDGE]))


def commands_in(reply: str) -> str:
    """The commands of an agent that writes them as text. They come last, after any thinking aloud."""
    tail = reply[-8_000:]
    if reply.startswith("{") and (found := _COMMAND_IN_JSON.search(tail)):
        return found[0]
    if tail.count("<") > 2 * tail.count("</") + _MOST_UNCLOSED:  # Each would be searched to the end.
        tail = tail.replace("<", "‹")
    if commands := "\n".join(found[0] for found in _COMMAND.finditer(tail)):
        return commands
    return tail if "```" in reply else ""


class RequestedRepeats(NamedTuple):
    """What a person's request says about repeating."""

    times: int = 0
    """How often it asks for one thing to be done, even if that fails."""
    things: int = 0
    """The largest number of anything that it asks for."""
    open_ended: bool = False
    """It asks to wait, or to go on until something happens."""

    @classmethod
    def of(cls, request: str) -> "RequestedRepeats":
        is_short = len(request) <= _SHORT_REQUEST
        times = 0
        things = 0
        for number, unit in _COUNT.findall(request[: 10 * _SHORT_REQUEST]):
            if not (is_short or unit.endswith("times")):
                continue
            count = int(number) if number.isdecimal() else _COUNTS[number.lower()]
            things = max(things, count)
            if not unit.endswith("s") or unit.endswith("times"):
                times = max(times, count)
        return cls(times, things, is_short and bool(_OPEN_ENDED.search(request)))
