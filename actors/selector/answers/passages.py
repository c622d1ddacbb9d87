"""A reply's sentences, without those that are no part of its answer."""

import re

MAX_SENTENCE_CHARS = 600
"""A longer one gives no answer."""
GIVES_UP = re.compile(
    r"\bi (?:do not|don't|cannot|can't|am not|am unable|couldn't)|\bi'm (?:not|sorry|unable)|\bas an ai\b"
    r"|^(?:sorry|not sure|no idea)\b|不知道|抱歉",
    re.IGNORECASE,
)
CONCLUDES = re.compile(
    r"\W{0,4}(?:(?:so|thus|hence|therefore|finally|in total|in all|altogether|total|result)\b"
    r"|所以|因此|综上)",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"""\.[*_"”')$]{0,3} (?![a-z])|(?<=\d)\.[*_]{0,2} |[!?][*_]{0,2} (?=[A-Z])|[。！？]"""
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|Gen|Sen|Rev|Capt|Col|Lt|Rs|Fig|Vol|[Aa]pprox|ca|vs|sq)|\.[A-Za-z])\Z"
)
_BEGINS_A_SENTENCE = re.compile(r"(?:The|This|That|It|I|We|Let|Hope|Answer|But|Wait|So|Here|If)\b")
_NUMBERED = re.compile(r"^[ *]{0,8}\d{1,2}\.\*{0,2} ", re.MULTILINE)
_SET_APART = re.compile(r"\\\[[^\[]{0,600}?\\\]|\$\$[^$]{0,600}\$\$")
_OFFERS_MORE = re.compile(
    r"let (?:me|us) know|feel free|would you like|do you want|want me to|^\W*(?:i )?hope|请随时|告诉我", re.I
)
_COURTESY = re.compile(
    r"anything else|(?:other|more|further|any) questions|if you (?:need|have any|want|would|'d)"
    r"|^\W*thank(?:s\b(?! to)| you)|good luck|(?:best|kind) (?:regards|wishes)|you're welcome|make sense"
    r"|(?:happy|glad) (?:to|cod|learn|stud|solv|i\b)|have a (?:\w+ )?(?:day|one)|(?:good|great) question"
    r"|^\W*(?:done|q\.?e\.?d|enjoy|bye|goodbye|cheers|sure|okay|ok|well|hm+|certainly|of course"
    r"|that's (?:it|all))\W*\Z|^[—–~] ?\w+(?: \w+)?\Z"
    r"|希望[这对能我]|如果.{0,12}(?:问题|需要|疑问)|祝你|お役に"
    r"|espero|j'espère|n'hésite|ich hoffe|viel erfolg|bonne (?:journée|chance)",
    re.IGNORECASE,
)
"""These are courtesies only in a sentence that has no number."""
_REMARK = re.compile(
    r"\W{0,8}(?:(?:to |let(?: me|'s| us) |we can )?(?:double[- ]|sanity |quick )?(?:check\b|checking|verif)"
    r"|notes?\b|confidence|sources?\b|for (?:comparison|reference|context)|by the way|fun fact"
    r"|(?:why the )?(?:other|incorrect|wrong) (?:answers|options|choices)"
    r"|i(?: am|'m) \S+ (?:confident|sure|certain)|(?:this is )?rounded to|验算|检验|注[:：意]"
    r"|(?:this|that|which|it) (?:matches(?! (?:option|choice|answer))|confirms|agrees|checks out"
    r"|satisfies|is (?:correct|consistent)))"
    r"|\((?=[^()]* [^()]* )[^()]*\)\W*\Z|.*[✓✔]",
    re.IGNORECASE,
)
_HEADING = re.compile(r"#+ .*|\*\*[^*]{1,60}\*\*:?|[^.]{1,60}[:：]")
_SPECIAL_TOKEN = re.compile(r"<\|\w{1,20}\|>(?:user|assistant)?")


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
            if not (end[0] == ". " and _is_inside_a_sentence(line[start : end.start()], line[end.end() :])):
                sentences.append(line[start : end.end()].strip())
                start = end.end()
        sentences.append(line[start:].strip())
    return [sentence for sentence in sentences if re.search(r"[^\W_]|[∞∅]", sentence)]


def _is_inside_a_sentence(before: str, after: str) -> bool:
    """Whether the stop between them follows an initial, an abbreviation or an ordinal, as in `Jan. 5`."""
    before = before[-12:]
    if _BEGINS_A_SENTENCE.match(after):
        return bool(re.fullmatch(r"\W*[A-Z]", before))
    is_short = re.search(r"\b[A-Z][a-z]{1,3}\Z", before) and after[:1].isdigit()
    is_a_day = re.search(r"\b\d\d?\Z", before) and re.match(r"[A-Z]\w+ \d{4}\b", after)
    return bool(is_short or is_a_day or re.search(r"\b[A-Z]\Z", before) or _ABBREVIATION.search(before))


def without_asides(sentences: list[str]) -> list[str]:
    """Without greetings, sign-offs, remarks, and the sections that check a result."""
    if len(sentences) > 2 and re.fullmatch(r"\w+(?: \w+){0,2},", sentences[-2]):
        is_signed = re.fullmatch(r"[^\W\d]+(?: [^\W\d]+){0,2}", sentences[-1]) and not CONCLUDES.match(
            sentences[-2]
        )
        sentences = sentences[:-2] if is_signed else sentences
    kept = []
    is_in_an_aside = False
    for sentence in sentences:
        start = sentence[:MAX_SENTENCE_CHARS]
        is_a_remark = len(sentences) > 1 and _REMARK.match(start)
        if _HEADING.fullmatch(start):
            is_in_an_aside = bool(is_a_remark)
        elif CONCLUDES.match(start) and "=" not in start:
            is_in_an_aside = False
        if not (is_in_an_aside or is_a_remark or _is_a_courtesy(start)):
            kept.append(sentence)
    return kept


def _is_a_courtesy(sentence: str) -> bool:
    return bool(
        _OFFERS_MORE.search(sentence) or (_COURTESY.search(sentence) and not re.search(r"\d", sentence))
    )


def is_a_statement(text: str) -> bool:
    """Unlike `type 2 diabetes`, it says something of its number. It is told by its length or its verb."""
    has_a_verb = re.search(
        r"(?i:\b(?:is|are|was|were|has|have|had|will|would|equals|she|he|they|it|there|we|you)\b)"
        r"|^\W*[A-Z]\w+ [a-z]+(?:s|ed) |[=:：≈]|[^\x00-\u2fff]",
        text,
    )
    return bool(has_a_verb or CONCLUDES.match(text) or len(text.split()) > 4)
