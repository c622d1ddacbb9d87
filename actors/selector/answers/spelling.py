"""Takes Markdown, LaTeX's layout and typography out of a phrase. It does not parse mathematics."""

import re

_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN = str.maketrans(
    _NARROW
    | {
        "−": "-",
        "–": "-",
        "‑": "-",
        "‐": "-",
        "‒": "-",
        "’": "'",
        "‘": "'",
        "×": "*",
        "·": "*",
        "÷": "/",
        "、": ",",
        "\u202f": " ",
    }
    | {"½": " 1/2", "⅓": " 1/3", "⅔": " 2/3", "¼": " 1/4", "¾": " 3/4"}
    | {"≤": "<=", "≥": ">=", "≠": "!=", "π": "\\pi "}
)
_RAISED = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_LOWERED = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
_STEPS = [
    (r"\\(?:text\w{0,6}|math(?:rm|bf|it)|mbox|operatorname)\{([^{}]*)\}", r" \1 "),
    (r"\^ ?\{? ?\\circ(?: ?\})?", "°"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(?:times|cdot)(?![a-z])", "*"),
    (r"\\approx", "≈"),
    (r"\\sqrt ?(\d)", r"\\sqrt{\1}"),
    (r"\\leq?(?![a-z])", "<="),
    (r"\\geq?(?![a-z])", ">="),
    (r"\\%", "%"),
    (r"\{,\}|,\\! ?", ","),
    (r"(?<=\d)\\,(?=\d{3})", ""),
    (r"(?<!\\)\\(?:q?quad|[ ,;:])", " "),
    (r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[()\[\]!]", ""),
    (r"(?<![\\\d])\$\$?(?![\d,.]+ [a-z]{2})([^$]+)(?<!\\)\$\$?(?!\d)", r"\1"),
    (r"\\\$", "$"),
    (r"(?<=[\w)]) ?\*\*(?=[\d(])(?!.*\*\*)", "^"),
    (r'\*\*|[`"“”„«»「」]|(?<!\w)__|__(?!\w)', ""),
    (r"\\frac ?(?:\{ ?(-?\d+) ?\}|(\d)) ?(?:\{ ?(\d+) ?\}|(\d))", r"\\frac{\1\2}{\3\4}"),
    (r"([(\[] ?-?[\d.]+),(?=-?\d)(?!\d{3}\b)", r"\1, "),  # An interval or a point has no decimal comma.
    (r"\s+", " "),
    (r" ?([\^_])\{(\w)\}(?!\w)", r"\1\2"),
    (r" \^", "^"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _STEPS]
_SIMPLE_FRACTION = re.compile(r"(\d ?)?\\frac\{(-?\d+)\}\{(\d+)\}(?= ?(?:$|[a-z]{2}|[%°,.=≈]))")
_FACTORIAL = re.compile(r"(?<![\d.,])(?:\d|10)!\.?\Z")


def plain(phrase: str) -> str:
    """The phrase on one line, without its decoration or the mark that ends its sentence."""
    phrase = _RAISED.sub(lambda found: f"^{{{found[0].translate(_LOWERED)}}}", phrase)
    phrase = " ".join(phrase.translate(_PLAIN).split())
    for pattern, replacement in _COMPILED:
        phrase = pattern.sub(replacement, phrase)
    phrase = _SIMPLE_FRACTION.sub(_with_a_slash, phrase)
    phrase = phrase.lstrip(" :*_'").rstrip(" .。,;*_'")
    return phrase if _FACTORIAL.search(phrase) else phrase.rstrip(" .。,;*_'!")


def _with_a_slash(found: re.Match[str]) -> str:
    whole = f"{found[1].strip()} " if found[1] else ""
    return f"{whole}{found[2]}/{found[3]}"


def as_words(phrase: str) -> str:
    """A plain phrase, as it is compared if it is nothing more particular. In a formula, case counts."""
    if is_a_formula(phrase):
        return re.sub(r"(?<!\d) | (?!\d)", "", phrase)
    return phrase.casefold()


def is_a_formula(phrase: str) -> bool:
    """It has a mathematical sign, and no word but the name of a function."""
    has_a_sign = re.search(r"[\\=^/<>+*_]|[\d)] ?-|- ?\d|\b\w ?- ?\w\b|\d[a-z]\b|^[(\[].*,.*[)\]]$", phrase)
    return bool(has_a_sign) and not re.search(r"(?<![\\{\w])(?:(?!sqrt)[^\W\d_]{4}|(?:is|are|has)\b)", phrase)
