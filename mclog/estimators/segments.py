"""`--by`: the values, by weighted importance sampling, within each segment of episodes."""

from typing import Self

import polars as pl

from mclog.estimators.base import BEHAVIOR, ScoredLog
from mclog.estimators.importance_sampling import ReturnMoments, default_intervals
from mclog.log.codes import Codes, Recoding
from mclog.log.episodes import Episodes
from mclog.log.layout import EXTRA, STATE, Needs
from mclog.log.log import Log
from mclog.log.roles import matching
from mclog.results.frames import nullable
from mclog.results.values import Value
from mclog.stats.moments import effective_size, mean_weight, weighted


def segment_column(log: Log, by: str) -> tuple[str, Needs]:
    """The column of a batch that `--by` means: one of the log, or a field or the bins of the state."""
    roles = log.roles
    if log.has_states and isinstance(by, str) and (log.bins or not matching(by, roles.present)):
        fields = list(log.view(Needs(states=True)).state_schema)
        if found := matching(by, fields):
            return STATE + found[0], Needs(states=True)
    return EXTRA + (column := roles.named(by, "--by")), Needs(labels=(column,))


class Segments:
    """`varies` says whether the batch's `column` changes within an episode."""

    def __init__(self, column: str, targets: int) -> None:
        self.column, self.name, self.targets = column, column.partition(":")[2], targets
        self.moments, self.codes, self.varies = ReturnMoments(targets), Codes(), False

    def update(self, episodes: Episodes) -> None:
        # The first row's label: a later one may depend on the actions, and would bias the segment.
        labels = episodes.batch.frame[self.column].rename(self.name)
        firsts = labels.gather(episodes.batch.firsts)
        self.varies |= not firsts.equals(labels.gather(episodes.batch.lasts))
        segments = self.codes.encode(firsts.to_frame())
        weights = [episodes.weights(target).episode for target in range(self.targets)]
        self.moments.add(episodes.episode_returns, weights, segments, self.codes.count)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.moments.merge(other.moments, self.codes.absorb(other.codes))
        self.varies |= other.varies

    def table(self, log: ScoredLog) -> pl.DataFrame:
        """For each segment, the first target's value, or with none the logging policy's."""
        cells, labels, policy = self.moments.cells, self.codes.labels(), 0 if self.targets else BEHAVIOR
        columns = {"episodes": cells[BEHAVIOR]["visits"], "value": weighted(cells[policy])}
        columns["ci_low"], columns["ci_high"] = default_intervals(cells, log, policy, log.level)
        if self.targets:
            behavior = weighted(cells[BEHAVIOR])
            for name, values, (low, high) in (
                ("behavior", behavior, default_intervals(cells, log, BEHAVIOR, log.level)),
                (
                    "difference",
                    columns["value"] - behavior,
                    default_intervals(cells, log, 0, log.level, BEHAVIOR),
                ),
            ):
                columns |= {name: values, f"{name}_ci_low": low, f"{name}_ci_high": high}
            columns |= {"ess": effective_size(cells[0]), "mean_weight": mean_weight(cells[0])}
        table = pl.DataFrame(nullable(name, array[: labels.height]) for name, array in columns.items())
        if self.targets:
            ends = table["difference_ci_low", "difference_ci_high"].rows()
            table = table.with_columns(verdict=pl.Series([Value(None, *pair).sign for pair in ends]))
        key = labels.to_series()
        key = key.alias(f"by_{key.name}") if key.name in table else key
        return table.cast({"episodes": pl.Int64}).insert_column(0, key).sort(key.name)
