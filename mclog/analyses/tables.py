"""The tables of v(s) and q(s, a), with their labels."""

import numpy as np
import polars as pl

from mclog.analyses.visits import VisitCells, Visits
from mclog.compiled import Floats, Ints
from mclog.log.codes import Codes, StateActionIndex
from mclog.log.workers import Threads
from mclog.mdp.greedy import greedy_pairs
from mclog.stats.intervals import value_interval
from mclog.stats.moments import effective_size, mean_return, ordinary, weighted
from mclog.stats.return_bounds import ReturnBounds

# The formulas make dozens of temporary arrays: these many cells keep them in the cache.
_BLOCK = 32_768


def nullable(name: str, values: Floats) -> pl.Series:
    """No evidence, an open end and a number beyond the range of a float are all null."""
    return pl.Series(name, np.where(np.isfinite(values), values, np.nan), nan_to_null=True)


def without_intervals(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(ci_low=pl.lit(None, pl.Float64), ci_high=pl.lit(None, pl.Float64))


def _columns(
    table: VisitCells, count: int, off_policy: bool, limits: ReturnBounds, level: float
) -> pl.DataFrame:
    def block_at(start: int) -> pl.DataFrame:
        rows = slice(start, min(start + _BLOCK, count))
        cells, units = table.cells[rows], None if table.units is None else table.units[rows]
        low, high = value_interval(cells, limits, level, off_policy=off_policy, units=units)
        block = {"value": weighted(cells), "ci_low": low, "ci_high": high, "visits": cells["visits"]}
        block["mean_return"] = mean_return(cells)
        if off_policy:
            block |= {"ordinary": ordinary(cells), "weighted": block["value"], "ess": effective_size(cells)}
        return pl.DataFrame([nullable(name, values) for name, values in block.items()])

    blocks: list[pl.DataFrame] = []
    Threads().each(block_at, range(0, count, _BLOCK), blocks.append, "Tabulating")
    return pl.concat(blocks, rechunk=True).cast({"visits": pl.Int64})


def ranks(labels: pl.DataFrame) -> Ints:
    """Each row's place in sorted order."""
    places = np.empty(labels.height, np.int64)
    # polars would read a name such as `*` or `^a$` as a pattern.
    keys = pl.DataFrame({str(n): column for n, column in enumerate(labels)})
    order = keys.select(pl.arg_sort_by(keys.columns)).to_series().to_numpy()
    places[order] = np.arange(labels.height)
    return places


class Tables:
    """`state_rows` and `pair_rows` hold the numbers in the order of the codes. Only the output is sorted."""

    def __init__(self, visits: Visits, codes: StateActionIndex, limits: ReturnBounds, level: float) -> None:
        self.codes, spec = codes, visits.spec
        self.state_rows = _columns(visits.states, codes.state_count, spec.off_policy, limits, level)
        self.state_ranks = state_ranks(codes)
        self.pair_rows: pl.DataFrame | None = None
        if spec.actions:
            self.pair_rows = _columns(visits.pairs, codes.pairs.count, spec.off_policy, limits, level)
            self.pair_order = pair_order(codes, self.state_ranks)

    def greedy(self) -> Ints:
        """For each state, the code of its best pair, or −1."""
        assert self.pair_rows is not None
        values, visits = (self.pair_rows[name].to_numpy() for name in ("value", "visits"))
        return greedy_pairs(values, visits, self.codes.state_of_pair, self.pair_order, self.codes.state_count)

    def withhold_intervals(self) -> None:
        self.state_rows = without_intervals(self.state_rows)
        self.pair_rows = None if self.pair_rows is None else without_intervals(self.pair_rows)

    def states(self) -> pl.DataFrame | None:
        if not self.codes.states.count:
            return None
        columns = [*self.codes.state_labels(), *self.state_rows]
        if self.pair_rows is not None:
            best = pl.Series(self.greedy())
            actions = self.codes.pairs.labels()["action"]
            columns.append(actions.gather(best.set(best < 0, None)).alias("greedy_action"))
        order = np.empty_like(self.state_ranks)
        order[self.state_ranks] = np.arange(len(order))
        return pl.DataFrame(columns)[order]

    def actions(self) -> pl.DataFrame | None:
        if self.pair_rows is None:
            return None
        return pl.DataFrame([*self.codes.pair_labels(self.pair_order), *self.pair_rows[self.pair_order]])


def state_ranks(codes: StateActionIndex) -> Ints:
    return ranks(codes.state_labels()) if codes.states.count else np.zeros(1, np.int64)


def pair_order(codes: StateActionIndex, state_ranks: Ints) -> Ints:
    """The pairs' codes, sorted by state and then by action."""
    actions = Codes()
    action_codes = actions.encode(codes.pairs.held())
    return np.argsort(
        state_ranks[codes.state_of_pair] * actions.count + ranks(actions.labels())[action_codes]
    )
