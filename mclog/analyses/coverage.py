"""Where a target wants actions that the log lacks."""

import numpy as np
import polars as pl

from mclog.analyses.evaluation import Scored
from mclog.compiled import Floats
from mclog.log.codes import Codes, PairCodes
from mclog.policies.targets import FunctionTarget, TableTarget, Target, UniformTarget
from mclog.results.check import Coverage, Gap

MOST_GAPS, MOST_ACTIONS = 10, 5
# Less of a state's probability than this may be rounding.
_ROUNDING = 0.005


def coverage(scored: Scored, number: int) -> Coverage | None:
    """None where the states are not tabled, or the target is not known to depend on the state alone."""
    visits, codes = scored.tally.collectors.get("visits"), scored.tally.codes
    if not visits or not visits.spec.actions:
        return None
    target, dtype = scored.evaluation.targets[number], scored.evaluation.view.action_type
    mass = visits.unlogged_mass(codes) if number == 0 else _unlogged_mass(target, codes, dtype)
    if mass is None:
        return None
    counts = visits.states.cells["visits"][: len(mass)]
    shares, lacking = mass * counts / counts.sum(), np.flatnonzero(mass)
    gaps = []
    for state in lacking[np.argsort(-shares[lacking], kind="stable")[:MOST_GAPS]]:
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
    return Coverage(len(mass), len(lacking), float(shares.sum()), gaps)


def _unlogged_mass(target: Target, codes: PairCodes, dtype: pl.DataType) -> Floats | None:
    if isinstance(target, TableTarget):
        found, keep = target.table.lookup(codes.pair_labels())
        chances = np.where(keep | np.isnan(found), 1.0, found)
    elif isinstance(target, UniformTarget):
        chances = np.full(codes.pairs.count, 1 / len(target.actions))
    elif isinstance(target, FunctionTarget):
        actions, table = target.distribution(codes.state_labels(), dtype)
        logged, chances = codes.pairs.labels()["action"], np.zeros(codes.pairs.count)
        for place in actions.is_not_null().arg_true():
            chances += table[codes.state_of_pair, place] * (logged == actions[place]).to_numpy()
    else:
        return None
    mass = 1 - np.bincount(codes.state_of_pair, chances)
    return np.where(mass > _ROUNDING, mass, 0.0)


def _wanted(target: Target, state: pl.DataFrame, codes: PairCodes, dtype: pl.DataType) -> pl.DataFrame:
    """The `action` and `prob` of what the target may do in one state."""
    if isinstance(target, TableTarget):
        rows = target.table.frame
        if state.width:
            rows = rows.join(state.cast(dict(rows.select(state.columns).schema)), state.columns, "semi")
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
