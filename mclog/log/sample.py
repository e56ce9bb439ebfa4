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


def passing(batch: Batch, filters: Sequence[Filter]) -> Batch:
    return batch.take(np.logical_and.reduce([keeps(batch) for keeps in filters])) if filters else batch


def _finished(batch: Batch) -> Bools:
    return ~batch.unfinished


def _with_reward(batch: Batch, name: str) -> Batch:
    return replace(batch, frame=batch.frame.with_columns(reward=batch.frame[batch.layout.rewards[name]]))


class OfReward(NamedTuple):
    """The key of an accumulator that sees this reward. Any other sees the first."""

    reward: str
    name: str


class Accumulators:
    """Several accumulators that ride on one pass, and share its codes of states and pairs."""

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
        self.reward = reward
        self.codes, self.gamma, self.seed, self.filters = StateActionIndex(), gamma, seed, filters
        self.sums = {key: blank() for key, blank in blanks.items()}
        self.readers = [target.reader() for target in targets], behavior.reader() if behavior else None

    def __getitem__(self, key: object) -> Any:
        return self.sums[key]

    def get(self, key: object) -> Any:
        return self.sums.get(key)

    def __contains__(self, key: object) -> bool:
        return key in self.sums

    def add(self, batch: Batch) -> None:
        batch = passing(batch, self.filters)
        batch = batch if self.reward is None else _with_reward(batch, self.reward)
        if batch.steps * (targets := len(self.readers[0])) > MOST_RATIOS:
            parts = batch.firsts * targets // MOST_RATIOS
            for part in np.unique(parts):
                self._add(batch.take(parts == part))
        elif len(batch):
            self._add(batch)

    def _add(self, batch: Batch) -> None:
        episodes = first = Episodes(batch, self.codes, self.gamma, self.seed, *self.readers)
        rewards = list(batch.layout.rewards)
        for reward in rewards:
            due = [sums for key, sums in self.sums.items() if getattr(key, "reward", rewards[0]) == reward]
            if due and reward != rewards[0]:
                episodes = self._of_reward(first, reward)
            for accumulator in due:
                accumulator.update(episodes)

    def _of_reward(self, first: Episodes, reward: str) -> Episodes:
        """The same episodes, with their codes and probabilities as they have been worked out."""
        readers = [lambda _, n=n: first.weights(n).probs for n in range(len(self.readers[0]))]
        batch = _with_reward(first.batch, reward)
        episodes = Episodes(batch, self.codes, self.gamma, self.seed, readers, lambda _: first.behavior_probs)
        vars(episodes).update(
            {name: vars(first)[name] for name in ("states", "pairs") if name in vars(first)}
        )
        return episodes

    def merge(self, other: Self) -> None:
        recoding = self.codes.absorb(other.codes)
        for key, accumulator in self.sums.items():
            accumulator.merge(other[key], recoding)

    def __getstate__(self) -> dict[str, Any]:
        # What comes back from a worker is only merged.
        return {"codes": self.codes, "sums": self.sums}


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
    head = pl.concat(view.head(PROBED_ROWS).frames()).head(PROBED_ROWS)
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
