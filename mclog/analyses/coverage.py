"""Where a target wants actions that the log lacks."""

from collections.abc import Callable

import numpy as np
import polars as pl

from mclog.analyses.evaluation import Scored
from mclog.analyses.tables import ranks
from mclog.analyses.visits import Visits, unlogged_mass
from mclog.compiled import Floats, Ints
from mclog.log.codes import Codes, StateActionIndex
from mclog.policies.targets import FunctionTarget, TableTarget, Target, UniformTarget
from mclog.results.check import Coverage, Gap, ThinPair

MOST_GAPS, MOST_ACTIONS = 10, 5
# An action is thinly logged if the target takes it so many times as often.
THIN_RATIO = 4


def coverage(scored: Scored, number: int) -> Coverage | None:
    """None where the states are not tabled, or the target is not known to depend on the state alone."""
    visits, codes = scored.tally.collectors.get("visits"), scored.tally.codes
    if not visits or not visits.spec.actions:
        return None
    target, dtype = scored.evaluation.targets[number], scored.evaluation.view.action_type
    chances = visits.chances if number == 0 else _chances(target, codes, dtype)
    if chances is None:
        return None
    chances = chances[: codes.pairs.count]
    mass = unlogged_mass(chances, codes)
    counts = visits.states.cells["visits"][: len(mass)]
    shares, lacking = mass * counts / counts.sum(), np.flatnonzero(mass)
    gaps = []
    for state in _worst(lacking, shares, codes.state_labels):
        labels = codes.state_labels(np.array([state]))
        logged = codes.pairs.labels(np.flatnonzero(codes.state_of_pair == state))["action"]
        wanted = _wanted(target, labels, codes, dtype).filter(~pl.col("action").is_in(logged.implode()))
        actions = wanted.sort("prob", descending=True, maintain_order=True)["action"]
        gaps.append(
            Gap(
                labels.row(0, named=True) if labels.width else {},
                actions.head(MOST_ACTIONS).to_list(),
                len(actions),
                int(counts[state]),
                float(mass[state]),
            )
        )
    return Coverage(len(mass), len(lacking), float(shares.sum()), gaps, _thin(chances, visits, codes))


def _worst(candidates: Ints, harm: Floats, labels: Callable[[Ints], pl.DataFrame]) -> Ints:
    """Ties go by label, so that the order of the log's rows does not matter."""
    if len(candidates) < 2:
        return candidates
    return candidates[
        np.lexsort((ranks(labels(candidates)), -harm[candidates].astype(np.float32)))[:MOST_GAPS]
    ]


def _thin(chances: Floats, visits: Visits, codes: StateActionIndex) -> list[ThinPair]:
    """The logged pairs that add most to the variance of the ratios."""
    states, counts = codes.state_of_pair, visits.pairs.cells["visits"][: len(chances)]
    totals = np.bincount(states, counts)[states]
    ratios = chances * totals / counts
    # Where the target keeps the logging policy, every logged action has a chance of 1.
    own = np.bincount(states, chances)[states] < 1.01
    pairs = np.flatnonzero(own & (ratios >= THIN_RATIO))
    pairs = _worst(pairs, totals * chances * ratios, codes.pair_labels)
    labels = codes.pair_labels(pairs).to_dicts()
    return [
        ThinPair(row, row.pop("action"), float(chances[pair]), float(counts[pair] / totals[pair]))
        for row, pair in zip(labels, pairs, strict=True)
    ]


def _chances(target: Target, codes: StateActionIndex, dtype: pl.DataType) -> Floats | None:
    if isinstance(target, TableTarget):
        found, keep = target.table.lookup(codes.pair_labels())
        return np.where(keep | np.isnan(found), 1.0, found)
    if isinstance(target, UniformTarget):
        return np.full(codes.pairs.count, 1 / len(target.actions))
    if isinstance(target, FunctionTarget):
        actions, table = target.distribution(codes.state_labels(), dtype)
        logged, chances = codes.pairs.labels()["action"], np.zeros(codes.pairs.count)
        for place in actions.is_not_null().arg_true():
            chances += table[codes.state_of_pair, place] * (logged == actions[place]).to_numpy()
        return chances
    return None


def _wanted(target: Target, state: pl.DataFrame, codes: StateActionIndex, dtype: pl.DataType) -> pl.DataFrame:
    """The `action` and `prob` of what the target may do in one state."""
    if isinstance(target, TableTarget):
        rows = target.table.frame
        if state.width:
            rows = rows.join(state.cast(rows[:0, state.columns].schema), state.columns, "semi")
        wanted = rows.select("action", "prob")
    elif isinstance(target, FunctionTarget):
        actions, table = target.distribution(state, dtype)
        wanted = pl.DataFrame({"action": actions, "prob": table[0]})
    else:
        # A column does not name the actions that it wants. Any that were logged elsewhere may be meant.
        everywhere = Codes()
        everywhere.encode(codes.pairs.held())
        wanted = everywhere.labels().with_columns(prob=1.0)
    return wanted.filter(pl.col("prob") > 0).drop_nulls().cast({"action": dtype}).sort("action")
