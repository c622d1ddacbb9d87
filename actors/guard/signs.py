"""What the words of a tool's result, a call or a person's request give away about an agent's steps. Pure."""

import re
from typing import Literal, NamedTuple

_EDGE = 600
"""Of a long result, only this much at each end is read closely."""
_VOLATILE = re.compile(
    r"""\d{4}-\d\d-\d\d[T ]\d\d:[\d:.,]+ | \b\d\d?:\d\d:\d\d[\d.,]*
    | \b\d+(?:\.\d+)?\ ?(?:[mµun]?s|secs?|seconds?|milliseconds?)\b
    | \b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b | \b0x[0-9a-f]{6,} | \b1\d{9,12}(?:\.\d+)?\b
    | \b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{8,}\b | /tmp[\w-]{6,} | \b(?:req|trace|span)[_-][\w-]{4,}
    | (?:\bp?pid|\bprocess|elapsed\w*|duration\w*|latency\w*|\btook|time(?:stamp)?|\bts|_ms|_at
        |\battempt|\bnonce|(?:request|trace|span|chunk|run|event|correlation|error|call)[ _-]?id)
        \W{1,5}[\w.:+-]*\d[\w.:+-]*
    | chunk\ id:\ \w+""",
    re.IGNORECASE | re.VERBOSE,
)
_NO_FAILURE = re.compile(
    r"""\b(?:0|no|without)\ (?:errors?|fail\w*)
    | (?:error|fail)\w*"?\s*[:=]\s*(?:null|false|none|0\b|""|\[\])""",
    re.IGNORECASE | re.VERBOSE,
)
_FAILURE = re.compile(
    r"""error|\bfail|exception|traceback|fatal|refused|denied|forbidden|rejected|invalid|unauthori[sz]ed|exceeded
    |timed\ out|\b(?:can|may|could|did)\ ?not\b|can't|unable\ to|not\ (?:allowed|permitted)
    |(?:exit|return)\w*\W{0,3}(?:with\ )?(?:code|status)?\W{0,3}[1-9]|错误|失败|拒绝|无法|エラー|失敗""",
    re.IGNORECASE | re.VERBOSE,
)
_ABSENCE = re.compile(r"\bno\b|\bnot\b|nothing|missing|没有|未找到", re.IGNORECASE)
_SUCCESS = re.compile(
    r"\b(?:ok|done|passed|succe\w+|saved|written|updated|created|(?:code|status)\W+0)\b|成功", re.IGNORECASE
)
_PENDING = re.compile(
    r"\b(?:running|pending|queued|waiting|processing|building|starting|provisioning|deploying|in[ _-]progress"
    r"|not (?:yet|ready|done|finished))\b|运行中|进行中|处理中|排队|等待",
    re.IGNORECASE,
)
_WAIT = re.compile(r"(?<![a-z])(?:sleep|wait|poll|delay|yield_time)", re.IGNORECASE)
_GO_ON = re.compile(
    r"\W*(?:(?:ok|okay|please|now)\W+)*(?:continue|go on|proceed|keep going|carry on|go ahead|next"
    r"|继续|続けて)"
    r"(?:\W+(?:please|working|with|on|the|your|task))*\W*"
    r"|\s*<.*|.*(?:exactly one|did not (?:use|call) a tool|automated message"
    r"|please continue (?:working|on)).*",
    re.IGNORECASE | re.DOTALL,
)
_COMMAND = re.compile(
    r"```.*?```|<(?!think)(\w+)[ >].*?</\1>|^(?:action|command)(?: input)?:[^\n]+", re.I | re.S | re.M
)
_NUMBERS = (
    "five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_COUNTS = {word: count for count, word in enumerate(_NUMBERS.split(), 5)}
_COUNTS |= {"twenty": 20, "thirty": 30, "forty": 40, "fifty": 50, "hundred": 100, "dozen": 12, "二十": 20}
_COUNTS |= {character: count for count, character in enumerate("五六七八九十", 5)}
_COUNT = re.compile(
    rf"(?<![A-Za-z\d.#:-])(\d{{1,4}}|{'|'.join(_COUNTS)})"
    r"( ?(?:more )?(?:times|x\b|次|回|遍|下)| [a-z]+(?: [a-z]+)?s\b)",
    re.I,
)
_OPEN_ENDED = re.compile(r"\b(?:until|wait|poll|repeatedly|keep \w+ing)\b|直到|等待", re.IGNORECASE)
_SHORT_REQUEST = 1_000
"""A longer one has numbers and the word "until" in it by chance."""

ResultKind = Literal["failure", "absence", "pending", "bare", "other"]


def fingerprint(result: str) -> int:
    """A number that is equal for results that differ only in times, ids and pids."""
    if len(result) <= 2 * _EDGE:
        return hash(_VOLATILE.sub("#", result))
    head = _VOLATILE.sub("#", result[:_EDGE])
    tail = _VOLATILE.sub("#", result[-_EDGE:])
    without_numbers = result.encode(errors="replace").translate(None, b"0123456789abcdef.")
    return hash((head[: _EDGE // 3], tail[-_EDGE // 3 :], without_numbers))


def kind_of(result: str) -> ResultKind:
    """What sort of result it is. `bare` is an acknowledgement, the same however well the work is going."""
    text = result if len(result) <= 2 * _EDGE else f"{result[:_EDGE]}\n{result[-_EDGE:]}"
    text = _NO_FAILURE.sub("", text)
    if _FAILURE.search(text):
        return "failure"
    words = re.findall(r"[^\W\d_]+", _VOLATILE.sub("", re.sub(r"</?\w+>", " ", text)))
    if len(words) <= 40 and _PENDING.search(text):
        return "pending"
    if _SUCCESS.search(text):
        return "bare"
    if _ABSENCE.search(text):
        return "absence"
    return "bare" if len(words) <= 3 else "other"


def waits(action: str) -> bool:
    return len(action) <= _EDGE and bool(_WAIT.search(action))


def is_go_on(message: str) -> bool:
    """Whether it is what a program says between steps, where a person would say something of their own."""
    return bool(_GO_ON.fullmatch(message[: 2 * _EDGE]))


def commands_in(reply: str) -> str:
    """The commands of an agent that writes them as text. They come last, after any thinking aloud."""
    tail = reply[-8_000:]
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
        if len(request) > _SHORT_REQUEST:
            return cls()
        times = 0
        things = 0
        for number, unit in _COUNT.findall(request):
            count = int(number) if number.isdecimal() else _COUNTS[number.lower()]
            things = max(things, count)
            if not unit.endswith("s") or unit.endswith("times"):
                times = max(times, count)
        return cls(times, things, bool(_OPEN_ENDED.search(request)))
