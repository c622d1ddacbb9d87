"""The strategies, one file each."""

from turnward.actors.selector.strategies.base import Strategy
from turnward.actors.selector.strategies.round_robin import RoundRobin
from turnward.protocol.settings import StrategyName

STRATEGIES: dict[StrategyName, type[Strategy]] = {
    "round_robin": RoundRobin,
}
