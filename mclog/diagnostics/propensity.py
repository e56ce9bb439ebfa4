"""Whether the logged probabilities can be the ones that chose the actions."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.diagnostics import wagers
from mclog.diagnostics.draws import Draws
from mclog.diagnostics.wagers import DEPTH, HIGHEST, INVERSE, LEVELS, ROWS
from mclog.log.codes import Codes, StateActionIndex
from mclog.results.check import Finding, Probabilities
from mclog.results.values import Note
from mclog.wording import counted, listed, shown

# Each of the three bets wins this much from true probabilities in at most one log in a thousand.
ENOUGH_EVIDENCE = math.log(1000)
# So many rows with one probability show that a pair's is fixed.
_STEADY_ROWS = 30
_CANNOT = "cannot be the probabilities that chose the actions"
_WAY_OUT = "Log each action's probability as it is drawn."


class ProbabilityTest:
    def __init__(self, draws: Draws, codes: StateActionIndex, column: str, targets: Sequence[str]) -> None:
        self.draws, self.codes, self.column, self.targets = draws, codes, column, targets
        self.table = draws.by_state.table[: codes.pairs.count]
        self.rows = int(draws.levels.sum())
        self.all_certain = draws.smallest > 1 - 1e-6

    def summary(self, problems: Sequence[Finding]) -> Probabilities:
        return Probabilities(not problems, self.draws.smallest, int(self.draws.levels[-1]) / self.rows)

    def problems(self) -> list[Finding]:
        """The plainest fault in the logging policy's column, or with none, those in the targets'."""
        for test in (self._certain, self._packing, self._excess):
            if finding := test():
                return [finding]
        return list(self._ratios())

    def notes(self) -> Iterator[Note]:
        if self.all_certain:
            yield Note(
                "no_exploration",
                f"{self.column} is 1 on every row: the log says nothing of a policy that acts otherwise.",
            )
        elif len(self.table):
            level, rows = self.table[:, HIGHEST].astype(np.int64), self.table[:, ROWS]
            steady = (level + self.table[:, DEPTH] == LEVELS) & (rows >= _STEADY_ROWS)
            totals = np.bincount(self.codes.state_of_pair, wagers.bounds()[0][level] * steady)
            if (totals > 1).any():
                state = int(totals.argmax())
                total = level[steady & (self.codes.state_of_pair == state)].sum() / LEVELS
                yield Note(
                    "probabilities_exceed_one",
                    f"The actions' probabilities add up to {total:.3g} {self._where(state)}. Either "
                    f"{self.column} is too high, or some actions were not on offer at every decision.",
                )

    def _where(self, state: int) -> str:
        labels = self.codes.state_labels(np.array([state]))
        return f"where {shown(labels.row(0, named=True), 100)}" if labels.width else "in the log"

    def _certain(self) -> Finding | None:
        if not self.all_certain or not len(self.table):
            return None
        states = np.flatnonzero(np.bincount(self.codes.state_of_pair) > 1)
        if not len(states):
            return None
        pairs = np.flatnonzero(self.codes.state_of_pair == states[0])
        first = f"{listed(self.codes.pairs.labels(pairs)['action'], 4)} {self._where(states[0])}"
        message = (
            f"{self.column} is 1 on every row, yet {counted(len(states), 'state')} "
            f"{'has' if len(states) == 1 else 'have'} more than one action (first: {first}). {_WAY_OUT} "
            "If the policy acted on the state alone, --estimate-behavior counts them."
        )
        return Finding("always_certain", message, len(states), first=first)

    def _packing(self) -> Finding | None:
        if wagers.packing_evidence(self.draws.levels) < ENOUGH_EVIDENCE:
            return None
        message = (
            f"{self.column} {_CANNOT}: they leave room for less likely actions, and those are taken far too "
            f"seldom (the least probability in {counted(self.rows, 'row')} is {self.draws.smallest:.3g}). "
            f"The policy may have acted greedily, or these may be a model's scores. {_WAY_OUT}"
        )
        return Finding("too_few_unlikely_actions", message)

    def _groupings(self) -> Iterator[tuple[str | None, StateActionIndex, Floats, Ints]]:
        """A coordinate's name, "" for the whole log or None for states; the pairs' sums; their actions."""
        if len(self.table):
            yield None, self.codes, self.table, Codes().encode(self.codes.pairs.held())
        for name, (codes, sums) in self.draws.by_range.items():
            yield name, codes, sums.table[: codes.pairs.count], Codes().encode(codes.pairs.held())

    def _excess(self) -> Finding | None:
        bets = []
        for name, codes, table, actions in self._groupings():
            groups = codes.state_of_pair
            evidence, pair = wagers.excess_evidence(table, groups, actions)
            where = self._where(groups[pair]) if name is None else "in the log"
            if name:
                where = f"where {name} is near {codes.state_labels(groups[[pair]]).item():.2g}"
            size = table[groups == groups[pair], ROWS].sum()
            bets.append((evidence, codes.pairs.labels(np.array([pair])).item(), where, table[pair], size))
            if name is None and codes.state_count > 1:
                pooled, count = np.zeros((actions.max() + 1, wagers.WIDTH)), actions.max() + 1
                wagers.merge_rows(pooled, actions, table)
                evidence, at = wagers.excess_evidence(pooled, np.zeros(count, np.int64), np.arange(count))
                action = codes.pairs.labels((actions == at).argmax(keepdims=True)).item()
                bets.append((evidence, action, "in the log", pooled[at], self.rows))
        if not bets:
            return None
        evidence, action, where, row, size = max(bets, key=lambda bet: bet[0])
        if evidence - math.log(len(bets)) < ENOUGH_EVIDENCE:
            return None
        first = f"action {shown(action.to_list() if hasattr(action, 'to_list') else action)} {where}"
        message = (
            f"{self.column} {_CANNOT}: actions are taken more often than they allow. Plainest is {first}, "
            f"taken {counted(int(row[ROWS]), 'time')}: at its probabilities that takes about "
            f"{row[INVERSE]:,.0f} decisions, but there were {size:,.0f}. The column may be shifted by a row "
            f"or belong to another policy, or the log may be filtered by outcome. {_WAY_OUT}"
        )
        return Finding("too_frequent_action", message, first=first)

    def _ratios(self) -> Iterator[Finding]:
        for name, sums in zip(self.targets, self.draws.ratios, strict=True):
            if wagers.ratio_evidence(sums) - math.log(len(self.targets)) >= ENOUGH_EVIDENCE:
                message = (
                    f"{name} / {self.column} averages {sums[0] / self.rows:.3g} a step, but true "
                    "probabilities give at most 1. Each must be that of the action on its own row."
                )
                yield Finding("ratio_above_one", message)
