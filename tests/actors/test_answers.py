"""Which texts give the same answer, which do not, and which give none."""

import random
from collections import Counter
from fractions import Fraction
from itertools import combinations, permutations

import pytest

from tests.support import seeds
from turnward.actors.selector.answers import agree, ballots, expected_answers, final_answer
from turnward.actors.selector.answers.blocks import code_in

ADD = "def add(a, b):\n    return a + b\n"
SUBTRACT = ADD.replace("+", "-")


def cast(texts, kind="auto"):
    return ballots([final_answer(text, kind=kind) for text in texts])


def fenced(code, language="python"):
    return f"```{language}\n{code.rstrip()}\n```"


SAME = {
    "0.5": [
        r"\boxed{\frac{1}{2}}",
        r"\boxed{0.5}",
        "The answer is 1/2.",
        r"\boxed{\tfrac12}",
        "Answer: ½",
        ".50",
    ],
    "1.5": ["The answer is 1 1/2.", r"$\boxed{1\frac{1}{2}}$", "Answer: 3/2", "Die Antwort ist 1,5."],
    "1/3": [r"The answer is $\frac{1}{3}$.", "Answer: 2/6", r"So it is \(\dfrac{1}{3}\)."],
    "1200": [
        "Answer: 1,200",
        r"\boxed{1\,200}",
        "Answer: 1.2e3",
        r"\boxed{1.2 \times 10^{3}}",
        "Answer: 1 200",
    ],
    "5000000": ["The answer is 5 million.", "Answer: 5,000,000", "答案是500万。"],
    "-3": ["Answer: −3", "The answer is negative 3.", "So x = -3.", "The balance is -$3."],
    "18": [
        "答案是18。",
        "答案：18个",
        "**答案**：18",
        "所以一共有18个苹果。",
        "18",
        "Work.\n#### 18",
        "Work.\nA: 18",
    ],
    "19": [
        "So Janet makes $19 every day.",
        "Thus she makes **$19** daily.",
        "She makes 19 dollars in 2 days.",
    ],
    "20": ["The answer is 20, because 4 * 5 is 20.", "Answer: twenty", "**20**\n\nThat is 4 rows of 5."],
    "41": [
        "It comes to 41.\n\nLet me know if you need 1 more example!",
        "<answer>\n41\n</answer>",
        "The answer is as follows:\n\n41",
        "Answer: 41\n\nLet me check that the answer is correct.",
        "It comes to 41.\nCheck: 41 + 1 = 42.",
        "<think>The answer is 40.</think>So it is 41.",
        "The answer is 40. Wait, no. The answer is 41.",
        "\\boxed{40}. Actually that was a mistake: \\boxed{41}",
        "The answer is not 40, but 41.",
        "## Answer\n\n41\r\n\r\nBest regards,\r\nYour assistant",
        "Final answer:\n\\[\n41\n\\]",
        "The answer is 41. If the answer is 42 in your book, it has a misprint.",
        "```python\nanswer = 3  # The answer is 3\n```\nThe answer is 41.",
        "Answer: 41<|im_end|>",
        "The sum is 41.\n\nBest,\nAlex",
        "The sum is 41.\n\n— Alex",
        "The sum is 41.\nI am 95% confident.",
        "The sum is 41.\n(Rounded to 2 decimal places)",
        "So x is 41.\n\n### Verification\n41 + 59 = 100",
        "\\boxed{41}\n\nWith 3 dice the answer would be 216.",
        "\\boxed{41}\nThe answer is positive, which makes sense.",
        "\\boxed{40}. So the answer is 41.",
        "Answer: 41\n\nConfidence in this answer: 95%",
        "Answer: approx. 41",
        "**Answer:** She starts with 16 eggs. She buys 25. So she has 41.",
        "The answer is 12.\n\nWait, I made an error. So it should be 41.",
        "The intuitive answer is 10. But it is really 41.",
        "He did 15.\nSo he has 41 more questions to answer.",
        "1. 80 / 2 = 40\n2. 40 + 1 = **41**",
    ],
    "540": ["Answer: 540 meters per week", "Answer: 540 m", "James runs 540 meters a week.", r"\boxed{540}"],
    "160": [
        "Total = 60 + 100 = **160** (or 13 dozen and 4).",
        "Her **16** hens lay 10 each.\nThat is 16 * 10.\nShe has 160.",
        "Answer: 160",
    ],
    "47": [
        "It would take **47 days**.\n\nThe lake is full on day 48.",
        "First we add.\nThere are **47 ways**.\nIf the order mattered, there would be 720.",
        "Answer: 29 miles ≈ 47 days",
    ],
    "jane austen": [
        "It was written by **Jane Austen** and published in 1813.",
        "**Jane Austen**.\n\nShe wrote 6 novels.",
        "The author is Jane Austen, who lived in Bath. Many people like the book.",
    ],
    "positive": [
        "**Sentiment:** Positive\n\nIt praises 3 things.",
        "The review is **positive**. It has 5 stars.",
    ],
    "151": ["Answer: a+b = 120+31 = 151", "Answer: a+b = 31+120 = 151", "Answer: 151"],
    "5 km": ["The answer is 5 km.", "The answer is 5km.", r"\boxed{5\text{ km}}", "He walks 5 kilometres."],
    "12 cm^2": ["The answer is 12 cm^2.", "Answer: 12 cm²", "The area is 12 square centimeters."],
    "28%": ["Answer: 28%", r"\boxed{28\%}", "The loss is 28 percent."],
    "x^2+1": [r"\boxed{x^{2}+1}", r"\boxed{x^2 + 1}", "The answer is $x^2+1$.", "Answer: x² + 1"],
    "1, 5": [r"x = \boxed{1} or x = \boxed{5}", r"\boxed{5} and \boxed{1}", "Answer: x = 5 or x = 1"],
    "b": [
        "The answer is B.",
        "Answer: B) Paris",
        "**B. Paris**",
        "The correct option is B.",
        "Answer: Paris",
        "(b)",
        "B. Paris\n\nIt lies on the Seine.",
        "The answer is B. This is because A is a village.",
        "A is wrong, and C is too far. So I choose B.",
        "答案是：Ｂ。",
        "The correct answer is **(B)**.\n\n**Explanation:** There are 3 reasons.",
        "The speed is 3 m/s. This matches option **B**.",
        "Answer: B\n\n**Incorrect answers:**\nA. Rome is in Italy.",
        "The answer is B. The other answers are distractors.",
    ],
    "d": [
        "Answer: that rules out B, leaving D",
        "Answer: it is not B; the answer is D",
        "Answer: I would pick D",
        "So we need $\\boxed{T \\ll T_c}$.\n\n**Answer: D**",
        "Answer: D\n\nIt needs $\\boxed{k T < E_g}$.",
    ],
    "e": ["\\boxed{E: a dry winter}", "\\boxed{\\text{E}}", "\\boxed{\\text{E) Dry winters}}"],
    "ada, bram, cleo": [
        "Answer: Ada, Bram, Cleo",
        "Answer: Cleo, Ada and Bram",
        "Answer:\n- Bram\n- Cleo\n- Ada",
    ],
    "new york": [
        "The answer is New York.",
        "The largest city is New York.",
        "It has to be **New York**.",
        "New York",
    ],
    "pacific ocean": ["The answer is the Pacific Ocean, which is the largest.", "Answer: Pacific Ocean"],
    "yes": ["Yes.", "Yes, because 7 has no divisor.", "The answer is yes.", "**Yes**\n\nIt has 2 divisors."],
    '{"a":1}': [
        '{"a": 1.0}',
        'Here it is: {"a": 1}\nEnjoy!',
        fenced('{\n "a": 1\n}\n', "json") + "\nAnything else?",
    ],
    "def add(a, b):\n    return a + b": [
        fenced(ADD) + "\nThis runs in constant time.",
        "Sure! "
        + fenced("# Adds.\ndef add(a,b):\n\n  return a+b\n")
        + "\nUse it so:\n"
        + fenced("print(add(1, 2))\n"),
        ADD,
    ],
}


@pytest.mark.parametrize("answer", SAME)
def test_spellings_of_one_answer_vote_together(answer):
    assert dict(zip(SAME[answer], cast(SAME[answer]), strict=True)) == dict.fromkeys(SAME[answer], answer)


@pytest.mark.parametrize(
    "texts",
    [
        ["The answer is E. coli.", "The answer is E. faecalis.", "The answer is S. aureus."],
        ["The answer is A. Lincoln.", "The answer is A. Johnson."],
        ["The answer is St. Louis.", "The answer is St. Paul."],
        ["The answer is 5 km.", "The answer is 5 miles.", "The answer is 5 km^2."],
        ["Answer: $5", "Answer: €5", "Answer: 5 cents"],
        ["Answer: 5 am", "Answer: 5 pm", "Answer: 5:30 pm"],
        ["Answer: 5 km north", "Answer: 5 km south"],
        ["The answer is 5 cats.", "The answer is 5 dogs."],
        [
            "Answer: 5",
            "Answer: 5!",
            "Answer: -5",
            "Answer: 5 million",
            "Answer: 5k",
            "Answer: 5x",
            "Answer: 5^2",
        ],
        ["Answer: 7", "The answer is not 7.", "Answer: at least 7", "Answer: more than 7", "Answer: 7 or 8"],
        [
            r"\boxed{2}",
            r"\boxed{\frac{1}{2}}",
            r"\boxed{\sqrt{2}}",
            r"\boxed{2\pi}",
            r"\boxed{x+2}",
            r"\boxed{2i}",
        ],
        ["The answer is 1 1/2.", "The answer is 11/2.", "The answer is 1/2."],
        [
            r"\boxed{0.1234567}",
            r"\boxed{0.1234568}",
            r"\boxed{12345678901234567890}",
            r"\boxed{12345678901234567891}",
        ],
        [rf"x = \boxed{{{n}}} or x = \boxed{{5}}" for n in (1, 2)],
        [f"(a) So it is \\boxed{{{n}}}.\n\n(b) Then it is \\boxed{{5}}." for n in (1, 2)],
        [r"x = \boxed{1} and y = \boxed{5}", r"x = \boxed{5} and y = \boxed{1}"],
        ["Answer: x = 1, y = 5", "Answer: x = 2, y = 5", "Answer: x = 5, y = 1"],
        ["Answer: x + 2y = 0", "Answer: x - y = 0", "Answer: 0", "Answer: x >= 0", "Answer: x != 0"],
        ["Answer: 1, 2, 3", "Answer: 3, 2, 1", "Answer: 123"],
        [r"\boxed{(1, 2)}", r"\boxed{(2, 1)}", r"\boxed{[1, 2)}", r"\boxed{1,2}", r"\boxed{1.2}"],
        ["$[0,1)$", "$(0,1]$", "So $x \\in [0,1]$", "0.1"],
        ["So x^2/4 + y^2/3 = 1", "So x^2/9 + y^2/3 = 1", "1"],
        ["She earns $18 per day.", "She earns $18 per week."],
        ["It was signed on 28 June.", "It was signed on 28 July."],
        *(
            [f"{opening}\n\n{closing.format(n)}" for n in (40, 41)]
            for opening in (
                "To find the **total cost**, we add.",
                "**Solution.**",
                "The key is the **Pythagorean theorem**.",
                "Her ducks lay **16 eggs** a day.",
                "Category: Algebra",
            )
            for closing in ("The total is **${}**.", "So it is {}.", "She keeps {} of them.")
        ),
        ["The **total cost** is $2.", "The **total cost** is $3."],
        [f"The capital of **Australia** is {city}." for city in ("Canberra", "Sydney")],
        [f"There are **{n}** r's in **strawberry**." for n in (2, 3)],
        [f"Answer: {n}\n\nVerdict: correct" for n in (5, 6)],
        [f"The capital is **{city}**. It lies in **Ontario**." for city in ("Ottawa", "Toronto")],
        [f"The war ended in **{year}**. It began in **1939**." for year in (1945, 1946)],
        [f"The sum is **{n}**.\n\nThis uses the formula with n = 10." for n in (55, 45)],
        [f"Here it is.\n\nLabel: {label}\nScore = 0.9" for label in ("spam", "ham")],
        [f"The tallest is **{name}**, at **8,849 meters**." for name in ("Everest", "Denali")],
        [f"So the change is 4% ({way})." for way in ("increase", "decrease")],
        [
            f"Water boils at 100 degrees. This process is known as **{word}**."
            for word in ("boiling", "melting")
        ],
        [
            f"Plants absorb **{gas}**. This process is called **photosynthesis**."
            for gas in ("oxygen", "argon")
        ],
        ["Profit: $20", "Loss: $20"],
        ["He gained $20.", "He lost $20."],
        ["It is 20% higher than last year.", "It is 20% lower than last year."],
        [f"The winner is {name} with 3 points." for name in ("Alice", "Bob")],
        ["Answer: 5 mph", "Answer: 5 miles"],
        ["So 17 is prime.", "So 17 is composite."],
        ["The price increased by 20%.", "The price decreased by 20%."],
        [f"The capital is {city}. It was founded in 1913." for city in ("Sydney", "Canberra")],
        ["Answer: 1 in 6", "Answer: 1 in 36", "Answer: 1"],
        ["Answer: trisomy 21", "Answer: chromosome 21", "Answer: 21"],
        [
            "Answer: 2⁵",
            "Answer: 2⁶",
            "Answer: 2",
            "Answer: ‑2",
            "Answer: $2M",
            "Answer: 2 тысячи",
            "Answer: 2억",
        ],
        ["Answer: 40°N", "Answer: 40°S"],
        ["Answer: 10 A", "Answer: 10 V", "Answer: 10 часов", "Answer: 10 минут"],
        ["Answer: 5 red balls", "Answer: 5 blue balls"],
        ["Answer: True, False, True", "Answer: True, True, False", "Answer: True"],
        ["Answer: a) 12 m/s, b) 30 m", "Answer: a) 15 m/s, b) 45 m"],
        ["Answer:\nx = 2\ny = 3", "Answer:\nx = 2\ny = 5", "So:\nx = 1\ny = 3"],
        ["(a) Answer: 4\n(b) Answer: 9", "(a) Answer: 5\n(b) Answer: 9"],
        ["Answer: Rs. 500", "Answer: Rs. 600", "Answer: No. 5", "Answer: No. 7"],
        ["Answer: Jan. 5, 2020", "Answer: Jan. 6, 2020", "Answer: Prof. Ada", "Answer: Prof. Bram"],
        ["Answer: x < 1 or x > 3", "Answer: x < 1 and x > 3", "Answer: A or C", "Answer: A and C"],
        ["Answer: north, east, north", "Answer: east, north, north"],
        [f"{fenced('print(f())')}\nThis prints **{n}**." for n in (45, 55)],
        ["Here:\n" + fenced(f'{{\n"answer": "yes",\n"n": {n}\n}}', "json") for n in (1, 2)],
        ["Answer: A and C", "Answer: A", "Answer: C", "Answer: A, B"],
        ["Answer: Vitamin D", "Answer: D", "Answer: Plan D"],
        ["Answer: C", "Answer: C++", "Answer: C#"],
        ["Answer: Apollo 11", "Answer: Windows 11", "Answer: 11"],
        ["Answer: 2024-01-02", "Answer: 2023-01-02", "Answer: 1/2/2024", "Answer: 2"],
        ["Answer: 1.2.3", "Answer: 1.2.4", "Answer: 1.2"],
        ["So Alice wins by 3 points.", "So Bob wins by 3 points."],
        ["She makes $18 in 2 days.", "She makes $20 in 2 days."],
        ["Answer:\n1. Ada\n2. Bram", "Answer:\n1. Ada\n2. Cleo", "Answer:\n1. Bram\n2. Ada"],
        [f"Answer: Let's think step by step.\nIt comes to {n}." for n in (41, 42)],
        [f"{fenced(code)}\nThis runs in constant time." for code in (ADD, SUBTRACT)],
        [f"{fenced(code)}\nIt prints:\n{fenced('4', '')}" for code in (ADD, SUBTRACT)],
        [fenced("for a in b:\n    f(a)\n    g()\n"), fenced("for a in b:\n    f(a)\ng()\n")],
        ['{"a": 1}', '{"a": true}', '{"a": "1"}', "[1, 2]", "[2, 1]"],
    ],
    ids=lambda texts: texts[0][:30],
)
def test_different_answers_vote_apart(texts):
    votes = cast(texts)
    assert None not in votes
    assert len(set(votes)) == len(texts), votes


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Let me know if you need anything else!",
        "I'm sorry, I don't know.",
        "Alice has 3. Bob has 5. So Bob has more of them.",
        "There are several views.\n\nBuona giornata!",
        "The options are:\nA. Rome\nB. Paris",
        "Do this:\n1. Mix.\n2. Bake for 20 minutes.",
        "We tried a lot. It could be 3 or 4.",
        "First we add them. The answer is correct.",
    ],
)
def test_a_text_with_no_answer_abstains(text):
    assert final_answer(text) is None


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        ("number", "So she has 18 eggs. What a farm it is.", "18"),
        ("number", "Answer: Paris", None),
        ("number", "The answer is not 7.", None),
        ("choice", "Of these, C fits. Plants need it.", "c"),
        ("choice", "Answer: B) London", "b"),
        ("choice", "Answer: 12", None),
        ("choice", "A cat sat there.", None),
        ("json", 'The answer is 4, or {"sum": 4} as an object [1].', '{"sum":4}'),
        ("json", 'Here: {"a": {"b": 1}, "c": ', None),
        ("code", "x=1", "x = 1"),
        ("code", fenced(ADD) + "\nThe answer is 4.", ADD.strip()),
        ("text", "Answer: Cleo, Ada", "cleo, ada"),
        ("text", "Answer: 3.10", "3.10"),
    ],
)
def test_a_kind_says_what_to_look_for(kind, text, answer):
    assert cast([text], kind) == [answer]


@pytest.mark.parametrize(
    ("expected", "text", "is_right"),
    [
        ("1/2", r"\boxed{\frac{1}{2}}", True),
        ("B", "The answer is (B) Paris.", True),
        ("Paris", "The answer is (B) Paris.", True),
        ("12", "The answer is 12 cm^2.", True),
        ("She sells 9, so 9 * 2 = 18.\n#### 18", "She makes $18.\n\nI hope this helps!", True),
        ("0,5", "The answer is 0.5.", True),
        ("-2,1", r"\boxed{-2,1}", True),
        ("type 2 diabetes", "Answer: type 2 diabetes", True),
        ("positive", "The sentiment is positive.", True),
        ("Canberra", "Canberra is the capital of Australia.", True),
        ("51", "```python\nprint(17 * 3)\n```\nSo 17 × 3 = **51**.", True),
        ("90", "Answer: 90 minutes (1.5 hours)", True),
        ("12", r"\boxed{12\text{ cm}^2}", True),
        ("A", "The correct answers are A) Mercury and D) Mars.", False),
        ("green", "Mixing blue and yellow gives **green**.", True),
        ("Jane Austen", "It was written by **Jane Austen** and first published in **1813**.", True),
        ("60", "Each box holds **12** eggs. This means five boxes hold **60** eggs.", True),
        ("12 m", "The answer is 12 cm.", False),
        ("3", r"\boxed{10^3}", False),
        ("4", "The answer is 3/4.", False),
        ("5", "The answer is 5 million.", False),
        ("7", "The answer is not 7.", False),
        ("York", "The answer is New York.", False),
    ],
)
def test_a_known_answer_is_compared_as_a_vote_is(expected, text, is_right):
    assert any(agree(final_answer(text), known) for known in expected_answers(expected)) == is_right


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (ADD, ADD),
        (f"Here: {fenced(ADD)} \nDone.", ADD),
        (f"```python\n{ADD}".replace("\n", "\r\n"), ADD),
        (fenced('if s.startswith("```"):\n    f()'), 'if s.startswith("```"):\n    f()\n'),
        (f"{fenced('import math')}\n{fenced(ADD)}", f"import math\n\n{ADD}"),
        (
            f"{fenced('function f() {}', 'js')}\n{fenced('module.exports = {f}', 'js')}",
            "function f() {}\n\nmodule.exports = {f}\n",
        ),
        (f"{fenced('int f() {}', 'c')}\nExample:\n{fenced('int main() {}', 'c')}", "int f() {}\n"),
        (f"~~~\n{ADD}~~~", ADD),
        ("1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```", ADD),
        (
            f"{fenced('pip install x', 'bash')}\n{fenced(ADD)}\n{fenced('print(add(1, 2))')}",
            ADD,
        ),
        (f"{fenced(SUBTRACT)}\nNo, that is wrong:\n{fenced(ADD)}", ADD),
        (f"{fenced(ADD)}\n{fenced('def test_add(): pass')}", ADD),
        (f"{fenced('def one(): return 1')}\nand\n{fenced(ADD)}", f"def one(): return 1\n\n{ADD}"),
        (fenced('def f():\n    """\n    ```\n    """\n'), 'def f():\n    """\n    ```\n    """\n'),
        (fenced("ls -l\n", "sh"), "ls -l\n"),
    ],
)
def test_the_code_of_a_reply(reply, code):
    assert code_in(reply) == code


FRAMES = [
    "Answer: {}",
    "The answer is {}.",
    "So \\boxed{{{}}}",
    "Hm.\n\n**{}**",
    "That leaves {}. Hope this helps!",
]


@pytest.mark.parametrize("seed", seeds(5))
def test_numbers_agree_exactly_when_they_are_equal(seed):
    rng = random.Random(seed)

    def spelt(number):
        forms = [
            f"{number.numerator}/{number.denominator}",
            rf"\frac{{{2 * number.numerator}}}{{{2 * number.denominator}}}",
        ]
        if number.denominator != 3:
            forms += [f"{float(number)}", f"{float(number):,.3f}"]
        return rng.choice(FRAMES).format(rng.choice(forms))

    numbers = [Fraction(rng.choice([-3, 1, 2, 3, 12, 1200]), rng.choice([1, 2, 3, 4])) for _ in range(60)]
    texts = [spelt(number) for number in numbers]
    for (one, vote, text), (other, other_vote, _) in combinations(
        zip(numbers, cast(texts), texts, strict=True), 2
    ):
        assert vote and (one == other) == (vote == other_vote), text


def test_a_bare_number_counts_with_the_larger_of_two_that_are_at_odds():
    texts = ["Answer: 5", "Answer: 5 miles", "Answer: 5 km", "He walks 5 km."]
    assert cast(texts) == ["5 km", "5 mile", "5 km", "5 km"]


def test_the_order_of_the_candidates_changes_no_count():
    texts = ["Answer: 5", "Answer: 5 km", "Answer: 5 miles", "Answer: 5km", "Answer: B) Paris", "Paris"]
    assert {tuple(sorted(Counter(cast(order)).values())) for order in permutations(texts)} == {(1, 2, 3)}


@pytest.mark.parametrize("seed", seeds(5))
def test_any_text_of_any_kind_has_an_answer_or_none(seed):
    rng = random.Random(seed)
    pieces = [
        "\\boxed{",
        "}",
        "{",
        "[",
        '"',
        "Answer:",
        " answer is ",
        "```",
        "\n",
        "1e999",
        "0",
        "/",
        "7",
        "9" * 300,
    ]
    pieces += [
        ".",
        ",",
        "-",
        "=",
        " ",
        "**",
        "$",
        "B",
        ")",
        " or ",
        "<answer>",
        "</answer>",
        "\\frac",
        "万",
        "٣",
        "ſ",
        "İ",
    ]
    for _ in range(600):
        text = "".join(rng.choices(pieces, k=rng.randrange(14)))
        kind = rng.choice(["auto", "auto", "number", "choice", "json", "code", "text"])
        answers = [final_answer(text, rng.choice([None, None, "7"]), kind), *expected_answers(text, kind)]
        assert all(answer is None or (answer.value and answer.shown) for answer in answers), text
