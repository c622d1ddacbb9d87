"""Numbers as people write them, with their scales and units. Each is read exactly."""

import re
from collections.abc import Iterator
from decimal import Context, Inexact
from fractions import Fraction
from typing import NamedTuple

_SPELLINGS_OF_SCALES = {
    12: "dozen",
    10**2: "hundred 百",
    10**3: "thousand тысяч тысячи тысяча 千 천",
    10**4: "万 萬 만",
    10**5: "lakh lakhs",
    10**6: "million millions millionen millones млн миллион миллиона миллионов 百万",
    10**7: "crore crores 千万",
    10**8: "亿 億 억",
    10**9: "billion bn milliard milliards milliarden млрд",
    10**12: "trillion",
}
_SCALES = {word: scale for scale, words in _SPELLINGS_OF_SCALES.items() for word in words.split()}
_SCALES_OF_MONEY = {"k": 10**3, "m": 10**6, "b": 10**9}
_SPELLINGS_OF_UNITS = """
    dollar $ usd 美元; cent ¢; euro € eur 欧元; pound £ gbp lb; yuan ¥ yen 元 円; rupee ₹
    percent % pct percentage; degree ° deg 度; celsius °c ℃; fahrenheit °f ℉; radian rad
    mm millimeter millimetre 毫米; cm centimeter centimetre 厘米; m meter metre 米
    km kilometer kilometre 千米 公里; inch inches; foot ft feet; yard yd; mile mi 英里
    mg milligram; g gram 克; kg kilogram kilo 千克 公斤; ounce oz; ton tonne 吨; 斤
    ml milliliter millilitre 毫升; l liter litre 升; gallon gal; ms millisecond; s sec second 秒
    min minute 分钟; h hr hour 小时; day 天; week 周; month 个月; year yr 年 岁
    am a.m; pm p.m; mile/h mph; km/h kph kmh; m/s; kb kilobyte; mb megabyte; gb gigabyte; tb terabyte
    w watt; kw kilowatt; v volt; j joule; kj kilojoule; n newton; a amp ampere; hz hertz; bc bce
"""
_UNITS = {
    spelling: line.split()[0] for line in re.split(r"[;\n]", _SPELLINGS_OF_UNITS) for spelling in line.split()
}
_NO_UNITS = {"n", "j", "v", "w", "a", "M", "S", "G", "H"}
"""In the other case, each is one. `2n` is a product, and `2N` a force."""

_SCALE = "|".join(sorted(_SCALES, key=len, reverse=True))
_NUMBER = re.compile(
    r"""(?<![A-Za-z\d_.])
    (?P<sign> (?<![)\]])- | \+(?=\S) | \b(?:minus|negative)\  )?
    (?P<currency> [$€£¥₹]\ ? )?
    (?P<late_sign> (?<=[$€£¥₹])- )?
    (?: (?:(?P<whole>\d{1,60})\ )? (?P<over>\d{1,60}) \ ?/\ ? (?P<under>\d{1,60}) (?![\d.]\d)
      | (?P<digits> \d{1,3}(?:,\d\d){0,3}(?:,\d{3}){1,60}(?!\d)(?:\.\d{1,60})?
                  | \d{1,200}(?: \.\d{1,200} | ,\d{1,2}(?![\d,]) )?
                  | \.\d{1,200} )
        (?: (?: e | \ ?[*x]\ ?10\^[{(]? ) (?P<power>[-+]?\d{1,2}) [})]? )?
    ) (?!\d)"""
    rf"(?P<scales>(?:\ ?(?:{_SCALE})(?![a-zа-я米克])){{0,2}})"
    r"(?(currency)(?P<scale_of_money>[kmb]\b)?)",
    re.VERBOSE | re.IGNORECASE,
)
_UNIT = re.compile(
    r"(?P<gap>[ -]?)(?:(?P<power>square|sq\.?|cubic|平方|立方) ?)?(?:degrees? (?=[cf]))?"
    rf"(?P<name>{'|'.join(map(re.escape, sorted(_UNITS, key=len, reverse=True)))})(?:(?<=[a-z]{{2}})s)?"
    r"(?:\^(?P<exponent>[23]))?(?![a-z\d^])",
    re.IGNORECASE,
)
_POWERS = {"square": "2", "sq": "2", "sq.": "2", "平方": "2", "cubic": "3", "立方": "3"}


class Quantity(NamedTuple):
    """A number in a sentence, and the text on each side of it."""

    value: str
    """Equal numbers have equal values."""
    unit: str
    written: str
    """For a reader: its value, or `3 million`, and its unit."""
    before: str
    after: str


def quantities_in(text: str) -> Iterator[Quantity]:
    position = 0
    while found := _NUMBER.search(text, position):
        unit, position = _unit_at(text, found.end())
        if found["currency"]:
            unit = _UNITS[found["currency"].strip()]
        if found["under"] and not int(found["under"]):
            continue
        value = _spelt(_value_of(found))
        number = found[0].lstrip("$€£¥₹ ").lower() if found["scales"] else value
        written = (
            number
            if unit in ("", "dollar")
            else f"{number} {unit}".replace(" percent", "%").replace("mile/h", "mph")
        )
        yield Quantity(value, unit, written, text[: found.start()], text[position:])


def _unit_at(text: str, position: int) -> tuple[str, int]:
    """The unit that begins there, if any, and where it ends."""
    found = _UNIT.match(text, position)
    if not found or found["name"] in _NO_UNITS:
        return "", position
    unit = _UNITS.get(found["name"].lower())
    if not unit:
        return "", position
    power = found["exponent"] or _POWERS.get((found["power"] or "").lower())
    return f"{unit}^{power}" if power else unit, found.end()


def _value_of(found: re.Match[str]) -> Fraction:
    if found["under"]:
        value = int(found["whole"] or 0) + Fraction(int(found["over"]), int(found["under"]))
    else:
        value = Fraction(_with_a_point(found["digits"])) * Fraction(10) ** int(found["power"] or 0)
    for scale in re.findall(_SCALE, found["scales"].casefold()):
        value *= _SCALES[scale]
    value *= _SCALES_OF_MONEY.get((found["scale_of_money"] or "").casefold(), 1)
    is_negative = found["late_sign"] or found["sign"] not in (None, "+")
    return -value if is_negative else value


def _with_a_point(digits: str) -> str:
    """A comma parts thousands, unless what is around it shows it to be a decimal comma."""
    is_decimal = re.fullmatch(r"\d+,\d\d?|0,\d+", digits)
    return digits.replace(",", "." if is_decimal else "")


def _spelt(value: Fraction) -> str:
    """As a decimal, if it has one that ends."""
    exact = Context(prec=600, traps=[Inexact])
    try:
        return f"{exact.divide(value.numerator, value.denominator):f}"
    except Inexact:
        return str(value)
