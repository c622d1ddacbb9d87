"""The places where a reply may give its answer: those that it marks, and its sentences."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

MAX_SENTENCE_CHARS = 600
"""A longer one gives no answer."""
_MOST_CLAIMS = 50

_TAG = re.compile(r"<((?:final_?)?answer)>(.{0,2000}?)</\1>", re.DOTALL | re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_LABEL = re.compile(
    r"\banswers?\W{0,3}[:：]|\bfinal answer\W{0,5}\n|^[#* ]{0,9}answer[* ]{0,5}\n|答案\W{0,3}[:：]|答[:：]"
    r"|\b(?:correct|right|best) (?:option|choice)\W{0,3}:|\b(?:antwort|réponse|respuesta|resposta|ответ)\W{0,3}:"
    r"|^#### (?=\W?\d\S*\s*\Z)|^A: (?=\W?\d\S*\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_SAID = re.compile(
    r"(?<!\bthis )(?<!\bthat )(?<!\byour )(?<!\bif the )(?<!\bwhether the )(?<!\bsuppose the )(?<!\ban )"
    r"(?<!\bassume the )(?<!\bwrong )(?<!\bincorrect )(?<!\bprevious )"
    r"\b(?:answers?|(?:correct|right|best) (?:option|choice))(?: to (?:the|this|your) \w+)?"
    r"[*_ ]{1,3}(?:is|are|(?:would|should|must) be)\b"
    r"|答案\W{0,3}[是为]|答え\s?は|\b(?:antwort (?:ist|lautet)|réponse est|respuesta es|resposta é)\b",
    re.IGNORECASE,
)
_LEADS_IN = re.compile(
    r"[\s:：*_,]*(?:(?:as follows|the following|given below|therefore|thus|indeed)\b[\s:.,*]*)?"
)
_ANOTHER_PART = re.compile(r"(?:^|\s)\W{0,3}(?:\([b-f]\)|[b-f]\)|(?i:part) \w)")
_MOVES_ON = re.compile(
    r"wait|actually|mistake|final|correct|answer|\bso\b|thus|therefore|hence|then|but", re.I
)
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Mt|vs|sq|Jr))(?<!\bMrs)(?<!\.\w)\.[*_\"”')$]{0,3} +(?![a-z])"
    r"|(?<=\d)\.[*_]{0,2} +|(?<=[^.] [A-Z])\. +(?=(?:The|This|It|I|Let|Hope|Answer|But|Wait|So)\b)"
    r"|[!?][*_]{0,2} +(?=[A-Z])|[。！？]"
)
_COURTESY = re.compile(
    r"let me know|let us know|\bhope\b.{0,30}(?:help|correct|clear|useful|answers|so\b)|^\W*hopefully|feel free|"
    r"anything else|(?:other|more|further|any) questions|if you (?:need|have|want|would|'d)|would you like|"
    r"do you want|want me to|\bthanks?\b|good luck|(?:happy|glad) (?:to|cod|learn|stud|solv|i)|regards|cheers|"
    r"have a (?:\w+ )?(?:day|one)|you're welcome|make sense|(?:good|great) question|^\W*(?:done|q\.?e\.?d|enjoy|"
    r"bye|goodbye|sure|okay|ok|certainly|of course|that's it|that's all|the end)\W*\Z|"
    r"希望|如果.{0,12}(?:问题|需要|疑问)|请随时|告诉我|祝你|お役に|espero|j'espère|n'hésite|ich hoffe|viel erfolg|"
    r"bonne (?:journée|chance)",
    re.IGNORECASE,
)
_REMARK = re.compile(
    r"\W*(?:(?:double[- ])?check|verif|to (?:check|verify)|let(?: me|'s| us) (?:double[- ])?(?:check|verify)|"
    r"note\b|confidence|source|(?:this|that) (?:checks out|is correct)|验算|检验|注[:：意])",
    re.IGNORECASE,
)
_SPECIAL_TOKEN = re.compile(r"<\|(?:im_\w{1,9}|eot_id|end\w{0,12})\|>(?:user|assistant)?")


class AnswerClaim(NamedTuple):
    """A place where a text says that it is giving its answer."""

    how: Literal["box", "label", "said"]
    """`label` is `Answer:` or a tag, and `said` is `the answer is`, which may also begin a remark."""
    start: int
    rest: str
    """What it marks, which for a label runs to the end of the text."""


def without_thinking(text: str) -> str:
    """Candidates that a caller supplies may still have their reasoning and their template's tokens."""
    return _SPECIAL_TOKEN.sub("", text.rpartition("</think>")[2]).replace("\r\n", "\n").strip()


def claims_in(text: str, prose: str) -> list[AnswerClaim]:
    """Last first. `prose` is the text with its code blanked out, since a program makes no claim."""
    claims = [
        AnswerClaim("label", found.start(), text[found.start(2) : found.end(2)])
        for found in _TAG.finditer(prose)
    ]
    claims += [
        AnswerClaim("label", found.start(), after_the_lead_in(text[found.end() :]))
        for found in _LABEL.finditer(prose)
    ]
    claims += [
        AnswerClaim("said", found.start(), after_the_lead_in(text[found.end() :]))
        for found in _SAID.finditer(prose)
    ]
    if box := last_boxes(prose):
        claims.append(box)
    return sorted(claims, key=lambda claim: -claim.start)[:_MOST_CLAIMS]


def after_the_lead_in(rest: str) -> str:
    found = _LEADS_IN.match(rest)
    return rest[found.end() if found else 0 :]


def last_boxes(text: str) -> AnswerClaim | None:
    """The last box, with those before it that are parts of one answer: two roots, or parts (a) and (b)."""
    boxes = list(_boxes(text))
    if not boxes:
        return None
    start, _, joined = boxes.pop()
    last = start
    seen = {joined}
    for earlier_start, earlier_end, content in reversed(boxes):
        gap = text[earlier_end:start]
        is_beside = len(gap) < 80 and not _MOVES_ON.search(gap)
        if not (is_beside or _ANOTHER_PART.search(gap)):
            break
        word = re.search(r"\b(?:or|and)\b", gap)
        names_another = len(set(re.findall(r"(\w) ?=", text[max(0, earlier_start - 8) : start]))) > 1
        if content not in seen:
            joined = f"{content} {word[0]} {joined}" if word and not names_another else f"{content}, {joined}"
        seen.add(content)
        start = earlier_start
    return AnswerClaim("box", last, joined)


def _boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """Where each begins and ends, and what is in it."""
    for opening in list(_BOX.finditer(text))[-_MOST_CLAIMS:]:
        depth = 1
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, opening.end(), opening.end() + 2_000):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                if content := text[opening.end() : brace.start()].strip():
                    yield opening.start(), brace.end(), content
                break


def sentences_of(text: str) -> list[str]:
    """Each line is at least one. A formula that is set apart stays whole."""
    text = re.sub(
        r"\\\[[^\[]{0,600}?\\\]|\$\$[^$]{0,600}\$\$", lambda found: " ".join(found[0].split()), text
    )
    sentences = []
    for line in text.splitlines():
        start = 0
        for end in _SENTENCE_END.finditer(line):
            if not re.fullmatch(r"\W*\d{1,2}", line[: end.start()]) or _COURTESY.search(
                line
            ):  # A list's number.
                sentences.append(line[start : end.end()].strip())
                start = end.end()
        sentences.append(line[start:].strip())
    return [sentence for sentence in sentences if re.search(r"[^\W_]|[∞∅]", sentence)]


def without_asides(sentences: list[str]) -> list[str]:
    """Without greetings, sign-offs, and remarks such as a check of the result."""
    kept: list[str] = []
    is_signature = False
    for sentence in sentences:
        is_courtesy = bool(_COURTESY.search(sentence[:MAX_SENTENCE_CHARS]))
        if not (is_courtesy or is_signature or _REMARK.match(sentence)):
            kept.append(sentence)
        is_signature = is_courtesy and sentence.endswith(",")
    return kept
