"""A model's answer as HTML. Where Markdown and code or mathematics could both be meant, it stays as written.

An underscore, a backslash and an entity are always themselves. So is an asterisk, unless it plainly stresses.
"""

import re
from collections.abc import Sequence
from html import escape
from itertools import takewhile

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote
from markdown_it.rules_block.table import escapedSplit, table
from markdown_it.rules_inline.state_inline import Delimiter, StateInline
from markdown_it.token import Token

from turnward.protocol.errors import TurnwardError

MAX_LINK_CHARS = 1_000_000

_STARS = re.compile(r"\*+")
_UNSPACED = "\u3000-\u9fff\uac00-\ud7af\uff00-\uffef“”"
"""Scripts whose stressed words need have no space beside them."""
_BEFORE_STRESS = r"\s(\[\"'“‘（—"
_ENDS_A_PHRASE = "：。！？）」”"
_A_PHRASE = r"(?:[^*()]|\([^*()]*\)|\*\*[^*]++\*\*)*+(?<!\s)\*(?![*\w])"
"""Up to the next single asterisk, which must end it. Its brackets are paired, unlike in `(*a) * (b*)`."""
_A_PARAMETER = r"(?:kw|[a-z_]\w{2,})\)"
"""As in `f(**kwargs)`. A shorter word is taken for the label of an item, as in `**ii) Title**`."""
_A_PATH = r"/[\w.][^\s*]*+\*\*"
_OPENS = {
    1: re.compile(rf"(?<![^{_BEFORE_STRESS}])\*(?=[\w\"“`\[(])(?={_A_PHRASE})"),
    2: re.compile(rf"(?<![^{_BEFORE_STRESS}{_UNSPACED}])\*\*+(?!{_A_PARAMETER})(?=[^\s/*]|{_A_PATH})"),
}
_CLOSES = {
    1: re.compile(rf"(?<![{_BEFORE_STRESS}^/_{{])\*(?![\w(\[])|(?<=[.!?\"'])\*(?!\S)"),
    2: re.compile(rf"(?<![\s(\[^/])\*\*+(?![A-Za-z0-9(*])|(?<=[:{_ENDS_A_PHRASE}])\*\*+"),
}
"""By whether there is one asterisk or more."""
_A_TYPE_OF_C = re.compile(r"(\b(char|int|void|float|double|bool|const|auto)|\w_t) \Z")
_NEW_LINE = re.compile(r"\n([ \t]*)")
_GREATER = re.compile(r">(=|>>|-?\d| -?\d[\d.,]*$)")
_INLINE_MATH = re.compile(r"\\\(.{1,300}?\\\)|\$\$[^$]{1,300}\$\$|\$(?![\s\d])[^$\n]{1,300}(?<!\s)\$")
_INDEXING = re.compile(r"(?<=[A-Za-z0-9_)\]\\])\[")
_END_OF_MATH = {"\\[": "\\]", "\\begin{": "\\end{"}
_MAX_MATH_LINES = 60
_DOLLARS = re.compile(r"(?<!\$)\$\$(?![$)])")
_NO_MATH = re.compile(r"#|```|~~~|\\\[")
"""A line at which the search for the end of a formula gives up."""
_NO_MATH_AFTER_PROSE = re.compile(f"$|{_NO_MATH.pattern}")
"""A `$$` in the middle of a line may be a price, so its search also gives up at a blank line."""
_FENCES = ("```", "~~~")


def _stress(state: StateInline, silent: bool) -> bool:
    """In place of Markdown's rule for emphasis, which takes the asterisks of `17*3*2` too."""
    stars = _STARS.match(state.src, state.pos, state.posMax)
    if silent or not stars:
        return False
    count = len(stars[0])
    before = state.src[max(0, state.pos - 8) : state.pos]
    is_quoted = before[-1:] in ('"', "'") and state.src.startswith(before[-1], stars.end())
    may_open = not (is_quoted or _A_TYPE_OF_C.search(before))
    opens = may_open and bool(_OPENS[min(count, 2)].match(state.src, state.pos))
    closes = not is_quoted and bool(_CLOSES[min(count, 2)].match(state.src, state.pos))
    for star in stars[0]:
        state.push("text", "", 0).content = star
        state.delimiters.append(Delimiter(ord(star), count, len(state.tokens) - 1, -1, opens, closes))
    state.pos += count
    return True


def _line_break(state: StateInline, silent: bool) -> bool:
    """In place of Markdown's rule, which drops the next line's indentation."""
    found = _NEW_LINE.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        state.push("softbreak", "br", 0)
        state.pending = "\N{NO-BREAK SPACE}" * len(found[1].expandtabs(4))
    state.pos = found.end()
    return True


def _quotation(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """`> 5`, `>50% of them`, `>= x` and Python's prompt are no quotations."""
    return not _GREATER.match(_line(state, first)) and blockquote(state, first, limit, silent)


def _literal(state: StateInline, silent: bool) -> bool:
    """LaTeX within a line, and the bracket of `handlers[0](event)`, which begins no link."""
    here = (state.src, state.pos, state.posMax)
    found = _INLINE_MATH.match(*here) or _INDEXING.match(*here)
    if not found:
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _math(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """Displayed LaTeX, in which a line that begins with a minus is no item of a list."""
    opening = _line(state, first)
    ending = _ending_awaited_by(opening)
    if not ending:
        return False
    no_math = _NO_MATH if opening.startswith(("$$", *_END_OF_MATH)) else _NO_MATH_AFTER_PROSE
    later = range(first + 1, min(limit, first + _MAX_MATH_LINES))
    unbroken = takewhile(lambda number: not no_math.match(_line(state, number)), later)
    last = next((number for number in unbroken if ending in _line(state, number)), None)
    if last is None:
        return False
    if not silent:
        state.push("code_block", "code", 0).content = state.getLines(first, last + 1, state.blkIndent, True)
        state.line = last + 1
    return True


def _ending_awaited_by(line: str) -> str | None:
    """What closes the LaTeX that this line leaves open. `$$` may begin in the middle of a line of prose."""
    if line.startswith(_FENCES):
        return None
    if len(_DOLLARS.findall(line)) % 2 and "`" not in line:
        return "$$"
    return next(
        (end for start, end in _END_OF_MATH.items() if line.startswith(start) and end not in line), None
    )


def _table(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """Markdown drops a row's extra cells, which `|x|` makes, and a pipe's backslash. Then it stays text."""
    before = len(state.tokens)
    if not table(state, first, limit, silent):
        return False
    if silent:
        return True
    rows = [_line(state, number).strip() for number in range(first, state.line)]
    cells = [len(escapedSplit(row.removeprefix("|").removesuffix("|"))) for row in rows]
    has_a_norm = any("\\|" in math for row in rows for math in _INLINE_MATH.findall(row))
    if max(cells) == cells[0] and not has_a_norm:
        return True
    del state.tokens[before:]
    state.push("code_block", "code", 0).content = state.getLines(first, state.line, state.blkIndent, True)
    return True


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]]


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True, "inline_definitions": True})
    parser.enable(["table", "strikethrough"])
    parser.disable(["image", "escape", "entity", "lheading"])
    parser.inline.ruler.at("emphasis", _stress)
    parser.inline.ruler.before("link", "literal", _literal)
    parser.block.ruler.before("fence", "math", _math, {"alt": ["paragraph", "list"]})
    parser.block.ruler.at("table", _table, {"alt": ["paragraph", "reference"]})
    parser.block.ruler.at("blockquote", _quotation, {"alt": ["paragraph", "reference", "blockquote", "list"]})
    parser.inline.ruler.at("newline", _line_break)
    return parser


_PARSER = _parser()


def rendered(text: str) -> str:
    """It has no raw HTML and no images, and its links open in a new tab."""
    tokens = _PARSER.parse(text)
    links = [child for token in tokens for child in token.children or () if child.type == "link_open"]
    _require_short_addresses(links)
    for link in links:
        link.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
    lines = re.split(r"\r\n?|\n", text)
    for token in tokens:
        if token.type == "list_item_open" and token.info:  # Markdown would number it afresh.
            token.attrs["value"] = int(token.info)
        if token.type == "definition" and token.map:  # Markdown would leave out a line such as `[Note]: yes`.
            token.type = "html_block"
            token.content = f"<p>{escape(' '.join(lines[slice(*token.map)]))}</p>"
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {}))


def _require_short_addresses(links: Sequence[Token]) -> None:
    """Each use of a link repeats its address, so short text could become gigabytes."""
    if sum(len(str(value)) for link in links for value in link.attrs.values()) > MAX_LINK_CHARS:
        raise TurnwardError("too_large", f"The text's links come to over {MAX_LINK_CHARS} characters.")
