"""The strategies, one file each."""

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.strategies.pivot import Pivot
from turnward.actors.selector.strategies.race import Race
from turnward.actors.selector.strategies.round_robin import RoundRobin
from turnward.actors.selector.strategies.score import Pick
from turnward.actors.selector.strategies.tournament import Tournament
from turnward.protocol.settings import StrategyName

STRATEGIES: dict[StrategyName, type[Strategy]] = {
    "race": Race,
    "round_robin": RoundRobin,
    "pivot": Pivot,
    "tournament": Tournament,
    "score": Pick,
}
