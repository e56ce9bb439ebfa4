"""`--by`: the values, by weighted importance sampling, within each segment of episodes."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import polars as pl

from mclog.estimators.base import BEHAVIOR, ScoredLog
from mclog.estimators.importance_sampling import ReturnMoments, default_intervals
from mclog.log.codes import Codes, Recoding
from mclog.log.episodes import Episodes
from mclog.log.layout import EXTRA, STATE, Needs
from mclog.log.log import Log
from mclog.log.roles import matching
from mclog.results.frames import nullable, ranks
from mclog.results.values import Value
from mclog.stats.moments import effective_size, mean_weight, weighted


def segment_columns(log: Log, by: str | Sequence[str]) -> tuple[list[str], Needs]:
    """The columns of a batch that `--by` means: the log's own, or fields or bins of the state."""
    roles, columns, needs = log.roles, [], Needs()
    given = by if isinstance(by, list | tuple) else [by]
    for name in (
        n for text in map(str, given) for n in ([text] if matching(text, roles.present) else text.split(","))
    ):
        in_state = log.has_states and (log.bins or not matching(name, roles.present))
        if in_state and (fields := matching(name, list(log.view(Needs(states=True)).state_schema))):
            columns.append(STATE + fields[0])
            needs |= Needs(states=True)
        else:
            columns.append(EXTRA + roles.named(name, "--by"))
            needs |= Needs(labels=(roles.named(name, "--by"),))
    return list(dict.fromkeys(columns)), needs


class Segments:
    """`varies` says whether one of the batch's `columns` changes within an episode."""

    def __init__(self, columns: Sequence[str], targets: int) -> None:
        self.names = {column: column.partition(":")[2] for column in columns}
        self.targets, self.moments, self.codes, self.varies = targets, ReturnMoments(targets), Codes(), False

    def update(self, episodes: Episodes) -> None:
        # The first row's label: a later one may depend on the actions, and would bias the segment.
        batch = episodes.batch
        labels = pl.DataFrame([batch.frame[column].alias(name) for column, name in self.names.items()])
        firsts = labels[batch.firsts]
        self.varies |= not firsts.equals(labels[batch.lasts])
        segments = self.codes.encode(firsts)
        weights = [episodes.weights(target).episode for target in range(self.targets)]
        self.moments.add(episodes.episode_returns, weights, segments, self.codes.count)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.moments.merge(other.moments, self.codes.absorb(other.codes))
        self.varies |= other.varies

    def table(self, log: ScoredLog, names: Sequence[str] = ()) -> pl.DataFrame:
        """A row for each segment, of the first target or with none of the logging policy.

        Given the targets' `names`, it has one for each segment and target. The differences' intervals hold
        together, by Bonferroni's rule.
        """
        labels = self.codes.labels()
        order, level = np.argsort(ranks(labels)), 1 - (1 - log.level) / (labels.height * max(len(names), 1))
        parts = [self._numbers(log, target, level) for target in range(len(names) or 1)]
        numbers = pl.concat(parts)[(order[:, None] + labels.height * np.arange(len(parts))).ravel()]
        if names:
            numbers.insert_column(0, pl.Series("target", list(names) * labels.height))
        keys = labels[np.repeat(order, len(parts))]
        return pl.DataFrame(
            [*(key.alias(f"by_{key.name}") if key.name in numbers else key for key in keys), *numbers]
        )

    def _numbers(self, log: ScoredLog, target: int, paired_level: float) -> pl.DataFrame:
        cells, policy = self.moments.cells, target if self.targets else BEHAVIOR
        columns = {"episodes": cells[BEHAVIOR]["visits"], "value": weighted(cells[policy])}
        columns["ci_low"], columns["ci_high"] = default_intervals(cells, log, policy, log.level)
        if self.targets:
            behavior, paired = (
                weighted(cells[BEHAVIOR]),
                default_intervals(cells, log, target, paired_level, BEHAVIOR),
            )
            for name, values, (low, high) in (
                ("behavior", behavior, default_intervals(cells, log, BEHAVIOR, log.level)),
                ("difference", columns["value"] - behavior, paired),
            ):
                columns |= {name: values, f"{name}_ci_low": low, f"{name}_ci_high": high}
            columns |= {"ess": effective_size(cells[target]), "mean_weight": mean_weight(cells[target])}
        table = pl.DataFrame(nullable(name, array[: self.codes.count]) for name, array in columns.items())
        if self.targets:
            ends = table["difference_ci_low", "difference_ci_high"].rows()
            table = table.with_columns(verdict=pl.Series([Value(None, *pair).sign for pair in ends]))
        return table.cast({"episodes": pl.Int64})
