"""The tests of the probabilities, for the old analyses until they go."""

from mclog.diagnostics.propensity import SAMPLED_ROWS as SAMPLED_ROWS
from mclog.diagnostics.propensity import PropensitySums
from mclog.log.episodes import Episodes


class Draws:
    def __init__(self, targets):
        self.sums, self.columns = PropensitySums(targets), set()
        self.by_range = {}

    def add(self, sweep):
        tally = sweep.tally
        self.columns = {t.name for t in tally.plan.targets if t.from_column}
        self.sums.update(Episodes(sweep.batch, sweep.codes, sweep.gamma, tally.readers, tally.read_behavior))

    def merge(self, other, recoding):
        self.sums.merge(other.sums, recoding)
        self.columns |= other.columns
