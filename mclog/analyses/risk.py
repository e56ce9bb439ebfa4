"""Quantiles and CVaR of the return, under each target and the logging policy."""

from typing import Self

from mclog.analyses.request import Request
from mclog.analyses.tally import Sweep
from mclog.log.codes import Recoding
from mclog.results.values import Risk, finite
from mclog.stats.distribution import Distribution, Distributions
from mclog.stats.moments import UNWEIGHTED


class ReturnBins:
    """The logging policy's come last, where its number finds them."""

    def __init__(self, targets: int) -> None:
        self.targets, self.distributions = targets, Distributions(targets + 1)

    def add(self, sweep: Sweep) -> None:
        weights = [sweep.of(target).episode_weights for target in range(self.targets)]
        self.distributions.add(sweep.episode_returns, [*weights, UNWEIGHTED])

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.distributions.merge(other.distributions)

    def risk(self, policy: int, request: Request) -> Risk:
        distribution = Distribution(self.distributions.cells[policy])
        return Risk(
            quantiles={p: finite(distribution.quantile(p)) for p in request.quantiles} or None,
            cvar={p: finite(distribution.cvar(p)) for p in request.cvar} or None,
        )
