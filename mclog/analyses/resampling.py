"""`--interval bootstrap`: percentiles of the headline estimator over resamples of whole episodes."""

from typing import Self

import numpy as np

from mclog.analyses.decisions import Controls, Decisions
from mclog.analyses.experience import dealt
from mclog.analyses.scores import Ends
from mclog.analyses.tally import Sweep
from mclog.analyses.values import BEHAVIOR, Returns
from mclog.compiled import Floats
from mclog.log.codes import Recoding
from mclog.stats.bootstrap import percentiles, resampled_mean, resampled_normalised, resamples

# Groups of independent episodes are independent too, so resampling them keeps memory flat and loses little.
MOST_GROUPS, FEWEST_GROUPS = 8_192, 32
# Sums by step are kept for each group, so long episodes leave room for fewer.
_STEP_CELLS = 1 << 18


class Groups:
    """What an estimator sums, within each group of episodes."""

    def __init__(
        self, estimator: str, targets: int, controls: Controls | None, longest: int, seed: int
    ) -> None:
        self.estimator, self.seed, self.count = estimator, seed, MOST_GROUPS
        self.returns, self.decisions = Returns(targets), None
        if estimator not in ("weighted", "ordinary"):
            self.count = min(max(_STEP_CELLS // longest, FEWEST_GROUPS), MOST_GROUPS)
            self.decisions = Decisions(targets, controls, self.count, seed)

    def add(self, sweep: Sweep) -> None:
        weights = [sweep.of(target).episode_weights for target in range(self.returns.targets)]
        self.returns.add(sweep, weights, dealt(sweep.batch, self.seed, self.count), self.count)
        if self.decisions:
            self.decisions.add(sweep)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.returns.merge(other.returns, np.arange(self.count))
        if self.decisions and other.decisions:
            self.decisions.merge(other.decisions, recoding)

    def estimates(self, policy: int, draws: Floats, gamma: float) -> Floats:
        cells, decisions = self.returns[policy][: self.count], self.decisions
        if policy == BEHAVIOR or self.estimator == "ordinary":
            return resampled_mean(draws, cells)
        if decisions is None:
            return resampled_normalised(draws, cells[None], gamma)
        if not self.estimator.startswith("weighted"):
            return resampled_mean(draws, decisions.cells[policy])
        start = resampled_mean(draws, decisions.cells["start", policy])
        return start + resampled_normalised(draws, decisions.steps[policy].cells(), gamma)


class Bootstrap:
    def __init__(self, groups: Groups, gamma: float) -> None:
        draws = resamples(groups.returns[BEHAVIOR]["visits"][: groups.count], groups.seed)
        self.estimates = {
            p: groups.estimates(p, draws, gamma) for p in range(BEHAVIOR, groups.returns.targets)
        }

    def ends(self, policy: int, level: float) -> Ends:
        return percentiles(self.estimates[policy], level)

    @np.errstate(invalid="ignore")
    def paired_ends(self, first: int, second: int, level: float) -> Ends:
        return percentiles(self.estimates[first] - self.estimates[second], level)
