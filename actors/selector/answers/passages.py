"""A reply's sentences, without those that are no part of its answer."""

import re

MAX_SENTENCE_CHARS = 600
"""A longer one gives no answer."""
GIVES_UP = re.compile(
    r"\bi (?:do not|don't|cannot|can't|am not|am unable|couldn't)|\bi'm (?:not|sorry|unable)|\bas an ai\b"
    r"|^(?:sorry|not sure|no idea)\b|不知道|抱歉",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"""(?<!\b[A-Z]) (?<!\b(?:Mr|Ms|Dr|St|Mt|vs|sq|Jr)) (?<!\bMrs) (?<!\.\w) \. [*_"”')$]{0,3} \ (?![a-z])
    | (?<=\d) \. [*_]{0,2} \ +
    | (?<=[^.]\ [A-Z]) \.\ (?=(?:The|This|It|I|Let|Hope|Answer|But|Wait|So)\b)  # Not after an initial.
    | [!?] [*_]{0,2} \ (?=[A-Z])
    | [。！？]""",
    re.VERBOSE,
)
_NUMBERED = re.compile(r"^[ *]{0,8}\d{1,2}\.\*{0,2} ", re.MULTILINE)
_SET_APART = re.compile(r"\\\[[^\[]{0,600}?\\\]|\$\$[^$]{0,600}\$\$")
_COURTESY = re.compile(
    r"let (?:me|us) know|\bhope\b.{0,30}(?:help|correct|clear|useful|answers|so\b)|^\W*hopefully|feel free"
    r"|anything else|(?:other|more|further|any) questions|if you (?:need|have any|want|would|'d)"
    r"|would you like|do you want|want me to|\bthank(?:s\b(?! to)| you)|good luck|best regards|kind regards"
    r"|(?:happy|glad) (?:to|cod|learn|stud|solv|i\b)|have a (?:\w+ )?(?:day|one)|you're welcome|make sense"
    r"|(?:good|great) question"
    r"|^\W*(?:done|q\.?e\.?d|enjoy|bye|goodbye|cheers|sure|okay|ok|well|hm+|certainly|of course"
    r"|that's (?:it|all))\W*\Z"
    r"|希望[这对能我]|如果.{0,12}(?:问题|需要|疑问)|请随时|告诉我|祝你|お役に"
    r"|espero|j'espère|n'hésite|ich hoffe|viel erfolg|bonne (?:journée|chance)",
    re.IGNORECASE,
)
_REMARK = re.compile(
    r"\W{0,8}(?:(?:to |let(?: me|'s| us) )?(?:double[- ])?(?:check\b|verif)|note\b|confidence|source"
    r"|(?:this|that) (?:checks out|is correct)|验算|检验|注[:：意])",
    re.IGNORECASE,
)
_SPECIAL_TOKEN = re.compile(r"<\|(?:im_\w{1,9}|eot_id|end\w{0,12})\|>(?:user|assistant)?")


def without_thinking(text: str) -> str:
    """Candidates that a caller supplies may still have their reasoning and their template's tokens."""
    return _SPECIAL_TOKEN.sub("", text.rpartition("</think>")[2]).replace("\r\n", "\n").strip()


def sentences_of(text: str) -> list[str]:
    """Each line is at least one. A formula that is set apart stays whole, and an item keeps its number."""
    text = _SET_APART.sub(lambda found: " ".join(found[0].split()), text)
    has_a_list = len(_NUMBERED.findall(text)) > 1
    sentences = []
    for line in text.splitlines():
        number = _NUMBERED.match(line) if has_a_list else None
        start = 0
        for end in _SENTENCE_END.finditer(line, number.end() if number else 0):
            sentences.append(line[start : end.end()].strip())
            start = end.end()
        sentences.append(line[start:].strip())
    return [sentence for sentence in sentences if re.search(r"[^\W_]|[∞∅]", sentence)]


def without_asides(sentences: list[str]) -> list[str]:
    """Without greetings, sign-offs, and remarks such as a check of the result."""
    kept: list[str] = []
    is_a_signature = False
    for sentence in sentences:
        is_a_courtesy = bool(_COURTESY.search(sentence[:MAX_SENTENCE_CHARS]))
        if not (is_a_courtesy or is_a_signature or _REMARK.match(sentence)):
            kept.append(sentence)
        is_a_signature = is_a_courtesy and sentence.endswith(",")
    return kept
