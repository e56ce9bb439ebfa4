"""The episodes that are scored, and passes that reduce them to accumulators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import polars as pl

from mclog.compiled import Bools
from mclog.log.batch import Batch
from mclog.log.codes import StateActionIndex
from mclog.log.episodes import Blank, Episodes, Reader
from mclog.log.intake import Intake
from mclog.log.layout import STATE
from mclog.log.log import View

Filter = Callable[[Batch], Bools]
# Labels hardly repeat when a log of at least so many rows has this share of distinct ones.
ENOUGH_ROWS, DISTINCT_SHARE = 100, 0.9
# So many rows stand for a longer log.
PROBED_ROWS = 100_000
# With many targets, a batch is cut so that its rows times the targets stay below this.
MOST_RATIOS = 8_000_000


class ActionSource(Protocol):
    """A policy, as far as a pass needs it."""

    def reader(self) -> Reader: ...

    def note(self) -> tuple[str, str] | None: ...


def _finished(batch: Batch) -> Bools:
    return ~batch.unfinished


class OfReward(NamedTuple):
    """The key of an accumulator that sees this reward. Any other sees the first."""

    reward: str
    name: str


class Accumulators(dict[Any, Any]):
    """The accumulators that ride on one pass, by their keys. They share its codes of states and pairs."""

    def __init__(
        self,
        blanks: Mapping[Any, Blank],
        gamma: float,
        seed: int,
        targets: Sequence[ActionSource],
        behavior: ActionSource | None,
        filters: Sequence[Filter],
        reward: str | None,
    ) -> None:
        super().__init__({key: blank() for key, blank in blanks.items()})
        self.codes, self.filters, self.reward = StateActionIndex(), filters, reward
        self.targets = [target.reader() for target in targets]
        self.settings = gamma, seed, self.targets, behavior.reader() if behavior else None

    def add(self, batch: Batch) -> None:
        if self.filters:
            batch = batch.take(np.logical_and.reduce([keeps(batch) for keeps in self.filters]))
        if self.reward is not None:
            batch = batch.with_reward(self.reward)
        if batch.steps * len(self.targets) > MOST_RATIOS:
            parts = batch.firsts * len(self.targets) // MOST_RATIOS
            for part in np.unique(parts):
                self._add(batch.take(parts == part))
        elif len(batch):
            self._add(batch)

    def _add(self, batch: Batch) -> None:
        episodes, rewards = Episodes(batch, self.codes, *self.settings), list(batch.layout.rewards)
        for reward in rewards:
            due = [sums for key, sums in self.items() if getattr(key, "reward", rewards[0]) == reward]
            seen = episodes.with_reward(reward) if due and reward != rewards[0] else episodes
            for accumulator in due:
                accumulator.update(seen)

    def merge(self, other: Self) -> None:
        recoding = self.codes.absorb(other.codes)
        for key, accumulator in self.items():
            accumulator.merge(other[key], recoding)

    def __getstate__(self) -> dict[str, Any]:
        # What comes back from a worker is only merged.
        return {"codes": self.codes}


@dataclass(frozen=True)
class Sample:
    """The episodes of a log that pass all `filters`, with the discount and the policies that weigh them."""

    view: View
    gamma: float = 1.0
    seed: int = 0
    targets: Sequence[Any] = ()
    behavior: ActionSource | None = None
    filters: Sequence[Filter] = ()
    reward: str | None = None  # if not the log's first
    codes: StateActionIndex = field(default_factory=StateActionIndex)

    def where(self, keep: Filter) -> Self:
        return replace(self, filters=[*self.filters, keep])

    def finished(self) -> Self:
        """For later passes: without the unfinished episodes that the first one only kept apart."""
        return self if self.view.log.reading.get("unfinished") else self.where(_finished)

    def examine(self, blanks: Mapping[Any, Blank]) -> Intake[Accumulators]:
        """A pass that lists the rows' faults. It keeps unfinished episodes apart, unless the user chose."""
        return self.view.examine(self._accumulators(blanks))

    def _accumulators(self, blanks: Mapping[Any, Blank]) -> Callable[[], Accumulators]:
        settings = self.gamma, self.seed, self.targets, self.behavior, self.filters, self.reward
        return partial(Accumulators, blanks, *settings)

    def each(self, use: Callable[[Episodes], None]) -> None:
        """A later pass that hands over all the episodes in order, in the caller's thread."""
        self.view.reduce(self._accumulators({0: partial(SimpleNamespace, update=use)}), sequential=True)

    def reduce(self, *blanks: Blank) -> list[Any]:
        """A pass that fills one accumulator of each kind. Their states and pairs have this sample's codes."""
        intake = self.examine(dict(enumerate(blanks)))
        self.view.log.admit(intake)
        recoding, filled = self.codes.absorb(intake.summary.codes), [blank() for blank in blanks]
        for place, accumulator in enumerate(filled):
            accumulator.merge(intake.summary[place], recoding)
        return filled


def hardly_repeat(view: View, share: float = DISTINCT_SHARE) -> str | None:
    """`states` or `actions`, if a table of those would have a row for nearly every step of the log."""
    if view.rows < ENOUGH_ROWS:
        return None
    head = view.head(PROBED_ROWS)
    states = [head[name] for name in head.columns if name.startswith(STATE)]
    if states and _distinct(states, view.rows) > share * view.rows:
        return "states"
    continuous = "action" in head and (head["action"].dtype.is_float() or head["action"].dtype.is_nested())
    if continuous and _distinct([*states, head["action"]], view.rows) > share * view.rows:
        return "actions"
    return None


def _distinct(columns: Sequence[pl.Series], rows: int) -> float:
    """How many distinct labels so many rows would hold, if these are the first.

    The labels that the two halves share tell how many there are to draw from, as in capture and recapture.
    """
    labels = pl.DataFrame(columns).hash_rows()
    if len(labels) >= rows:
        return labels.n_unique()
    first, second = labels[: len(labels) // 2].n_unique(), labels[len(labels) // 2 :].n_unique()
    population = first * second / max(first + second - labels.n_unique(), 0.01)
    return -population * np.expm1(-(first + second) * rows / len(labels) / population)
