"""Which final answers are one and the same."""

from collections.abc import Sequence

from turnward.protocol.answers import FinalAnswer


def agree(one: FinalAnswer, other: FinalAnswer) -> bool:
    """`5 km` agrees with `5` and not with `5 miles`. `B) Paris` agrees with `B` and with `Paris`."""
    if one.value == other.value:
        return not are_at_odds(one, other)
    return one.wording == other.value or other.wording == one.value


def are_at_odds(one: FinalAnswer, other: FinalAnswer) -> bool:
    """Whether both say more than their value, and say different things."""
    if one.form == "number" and not (one.detail <= other.detail or other.detail <= one.detail):
        return True
    pairs = ((one.detail, other.detail), (one.names, other.names), (one.directions, other.directions))
    return any(mine and theirs and not mine & theirs for mine, theirs in pairs)


def ballots(answers: Sequence[FinalAnswer | None]) -> list[str | None]:
    """What each answer counts for in a vote. One that agrees with two that disagree counts for neither."""
    distinct = list(dict.fromkeys(filter(None, answers)))
    allies = {one: frozenset(other for other in distinct if agree(one, other)) for one in distinct}
    camps: list[list[FinalAnswer]] = []
    for answer in distinct:
        camp = next((camp for camp in camps if _belongs(answer, camp, allies)), None)
        if camp:
            camp.append(answer)
        else:
            camps.append([answer])
    names: dict[FinalAnswer, str] = {}
    for camp in camps:
        names |= dict.fromkeys(camp, _name_of(camp, taken=set(names.values())))
    return [names[answer] if answer else None for answer in answers]


def _belongs(
    answer: FinalAnswer, camp: list[FinalAnswer], allies: dict[FinalAnswer, frozenset[FinalAnswer]]
) -> bool:
    """It is tied to the camp, and to nothing that is at odds with any of the camp's own allies."""
    mine = allies[answer]
    if all(member.essence == answer.essence for member in camp):
        return True
    linked = mine.union(*(allies[member] for member in camp))
    return any(mine & allies[member] for member in camp) and not _has_a_quarrel(linked)


def _has_a_quarrel(answers: frozenset[FinalAnswer]) -> bool:
    """Two differ in what they say of one value, or two letters have one text."""
    letters = {answer.value for answer in answers if answer.form == "option"}
    others = {answer.value for answer in answers if answer.form != "option"}
    pairs = ((one, other) for one in answers for other in answers if one.value == other.value)
    return len(letters) > 1 or len(others) > 1 or any(are_at_odds(*pair) for pair in pairs)


def _name_of(camp: list[FinalAnswer], taken: set[str]) -> str:
    bare = [answer.shown for answer in camp if answer.shown == answer.value]
    name = min(bare or [answer.shown for answer in camp], key=len)
    if name in taken:
        name = (
            f"{name} ({', '.join(sorted(camp[0].names | camp[0].directions or camp[0].detail)) or 'alone'})"
        )
    while name in taken:
        name += "'"
    return name
