"""Which final answers are one and the same."""

from collections import Counter
from collections.abc import Sequence

from turnward.protocol.answers import FinalAnswer

_Camp = list[FinalAnswer]


def agree(one: FinalAnswer, other: FinalAnswer) -> bool:
    """`5 km` agrees with `5` and not with `5 miles`. `B) Paris` agrees with `B` and with `Paris`."""
    if one.value == other.value:
        return not are_at_odds(one, other)
    return one.also == other.value or other.also == one.value


def are_at_odds(one: FinalAnswer, other: FinalAnswer) -> bool:
    """Whether both say more than their value, and say different things."""
    if not (one.detail <= other.detail or other.detail <= one.detail):
        return True
    pairs = ((one.subjects, other.subjects), (one.directions, other.directions))
    return any(mine and theirs and not mine & theirs for mine, theirs in pairs)


def ballots(answers: Sequence[FinalAnswer | None]) -> list[str | None]:
    """What each answer counts for in a vote. One that could count with either of two goes to the larger."""
    counts = Counter(filter(None, answers))
    camps: list[_Camp] = []
    for answer in sorted(counts, key=lambda answer: answer.is_bare):
        fitting = [camp for camp in camps if _fits(answer, camp)]
        if fitting:
            max(fitting, key=lambda camp: sum(map(counts.__getitem__, camp))).append(answer)
        else:
            camps.append([answer])
    names: dict[FinalAnswer, str] = {}
    values = Counter(camp[0].value for camp in camps)
    for camp in camps:
        names |= dict.fromkeys(camp, _name_of(camp, values[camp[0].value] > 1, set(names.values())))
    return [names[answer] if answer else None for answer in answers]


def _fits(answer: FinalAnswer, camp: _Camp) -> bool:
    """It agrees with one of them, and with all of its own form. `B) Paris` ties `B` to `Paris`."""
    is_tied = any(agree(member, answer) for member in camp)
    return is_tied and all(agree(member, answer) for member in camp if member.form == answer.form)


def _name_of(camp: _Camp, is_contested: bool, taken: set[str]) -> str:
    """Its plainest spelling, unless another camp has the same value."""
    bare = [answer.shown for answer in camp if answer.shown == answer.value]
    name = camp[0].shown if is_contested else min(bare or [answer.shown for answer in camp], key=len)
    if name in taken:
        name = " ".join(camp[0].source.split())[:200] or name
    while name in taken:
        name += "'"
    return name
