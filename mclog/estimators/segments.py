"""`--by`: the default estimates within each segment of episodes."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Floats
from mclog.estimators.base import BEHAVIOR, ScoredLog
from mclog.log.codes import Codes, Recoding
from mclog.log.episodes import Episodes
from mclog.log.layout import EXTRA, STATE, Needs
from mclog.log.log import Log
from mclog.log.roles import matching
from mclog.results.frames import nullable, ranks
from mclog.results.values import Note, Value
from mclog.stats.moments import effective_size, mean_weight, weighted
from mclog.stats.paired_sums import PairedSums
from mclog.wording import listed

# Each segment deals its units into so many groups.
_UNIT_GROUPS = 128
_VALUE = "value", "ci_low", "ci_high"
_BEHAVIOR, _DIFFERENCE = ((name, f"{name}_ci_low", f"{name}_ci_high") for name in ("behavior", "difference"))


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


def _holding(value: Floats, ends: Floats) -> tuple[Floats, Floats, Floats]:
    """The values and their intervals, stretched if need be to hold them."""
    return value, np.where(value < ends[0], value, ends[0]), np.where(value > ends[1], value, ends[1])


class Segments:
    """`varies` says whether one of the batch's `columns` changes within an episode."""

    def __init__(self, columns: Sequence[str], targets: int) -> None:
        self.names = {column: column.partition(":")[2] for column in columns}
        self.targets, self.codes, self.varies = targets, Codes(), False
        # A segment needs no sums across targets, so each has its own. With none, the logging policy has.
        self.sums = [PairedSums(min(targets, 1), unit_groups=_UNIT_GROUPS) for _ in range(max(targets, 1))]

    def update(self, episodes: Episodes) -> None:
        # The first row's label: a later one may depend on the actions, and would bias the segment.
        batch = episodes.batch
        labels = pl.DataFrame([batch.frame[column].alias(name) for column, name in self.names.items()])
        firsts = labels[batch.firsts]
        self.varies |= not firsts.equals(labels[batch.lasts])
        segments = self.codes.encode(firsts)
        for target, sums in enumerate(self.sums):
            sums.add(episodes.logged, [episodes.weights(target).whole] if self.targets else [], segments)

    def merge(self, other: Self, recoding: Recoding) -> None:
        segments = self.codes.absorb(other.codes)
        for mine, theirs in zip(self.sums, other.sums, strict=True):
            mine.merge(theirs, segments)
        self.varies |= other.varies

    def notes(self) -> Iterator[Note]:
        if self.varies:
            changing = f"{listed(self.names.values())} changes within some episodes"
            yield Note("segment_varies", f"{changing}. Each counts under its first row's value.")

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
        paired, level = (
            log.paired.like(self.sums[target], self.codes.count, target),
            log.single_look(log.level),
        )
        columns = {"episodes": paired.episodes}
        logged = paired.value(BEHAVIOR), *paired.interval(BEHAVIOR, level)
        if self.targets:
            value = np.where(paired.baseline_helps(), paired.value(0), weighted(paired.cells[0]))
            value[paired.support(0).groundless()] = np.nan
            ends = np.array(
                [paired.interval(0, level), paired.interval(0, log.single_look(paired_level), BEHAVIOR)]
            )
            ends += np.nan if log.in_doubt(target) else 0.0
            own, gain = map(_holding, (value, value - logged[0]), ends)
            numbers = *own, *logged, *gain
            columns |= zip((*_VALUE, *_BEHAVIOR, *_DIFFERENCE), numbers, strict=True)
            columns |= {"ess": effective_size(paired.cells[0]), "mean_weight": mean_weight(paired.cells[0])}
        else:
            columns |= zip(_VALUE, logged, strict=True)
        table = pl.DataFrame(nullable(name, array) for name, array in columns.items())
        if self.targets:
            verdicts = [Value(None, *pair).sign for pair in table[_DIFFERENCE[1:]].rows()]
            table = table.with_columns(verdict=pl.Series(verdicts))
        return table.cast({"episodes": pl.Int64})
