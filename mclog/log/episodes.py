"""What a formula sees of a log: whole episodes as arrays, with their returns and importance weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from mclog.compiled import Bools, Floats, Ints
from mclog.log.batch import Batch, remembered
from mclog.log.codes import Recoding, StateActionIndex
from mclog.log.ids import mixed
from mclog.log.layout import EXTRA
from mclog.stats.paired_sums import LoggedEpisodes, WeighedEpisodes
from mclog.stats.units import GROUPS
from mclog.stats.weights import Scaled, Weighed, from_logarithms, returns_and_totals, scaled, times, weigh


class ActionProbs(NamedTuple):
    """A policy's probability of each row's action. Where `keep` holds, it acts as the logging policy did."""

    values: Floats
    logarithm: bool = False
    keep: Bools | None = None

    @np.errstate(all="ignore")
    def logarithms(self) -> Floats:
        return self.values if self.logarithm else np.log(self.values)

    def probabilities(self) -> Floats:
        return np.exp(self.values) if self.logarithm else self.values


# A reader serves one thread's batches, so it may remember what it has looked up under that thread's codes.
Reader = Callable[["Episodes"], ActionProbs]


@dataclass(eq=False, repr=False)
class Episodes:
    """Some thousands of whole episodes. Each array is computed when first asked for.

    Row t holds Sₜ, Aₜ and the reward Rₜ₊₁ that followed. Episode e is rows offsets[e] … offsets[e + 1] − 1.
    """

    batch: Batch
    codes: StateActionIndex
    gamma: float
    _seed: int
    _read_targets: Sequence[Reader]
    _read_behavior: Reader | None

    def __post_init__(self) -> None:
        self.offsets, self.reward = self.batch.offsets, self.batch.reward
        self._weights: dict[int, ImportanceWeights] = {}
        self._latest: ImportanceWeights | None = None

    def __len__(self) -> int:
        return len(self.batch)

    @remembered
    def states(self) -> Ints:
        """Each row's state, as the index `codes` numbers it."""
        return self.codes.states_of(self.batch)

    @remembered
    def pairs(self) -> Ints:
        """Each row's state and action, likewise."""
        return self.codes.pairs_of(self.batch, self.states)

    def column(self, name: str) -> Floats:
        """A column of numbers that an accumulator has listed in its `columns`."""
        return self.batch.numbers(EXTRA + self.batch.layout.roles.named(name, name))

    @remembered
    def _returns(self) -> tuple[Floats, Floats]:
        return returns_and_totals(self.reward, self.offsets, self.gamma)

    @property
    def returns(self) -> Floats:
        """Gₜ, for each row."""
        return self._returns[0]

    @property
    def episode_returns(self) -> Floats:
        """G₀, for each episode."""
        return self._returns[1][0]

    @property
    def sample_weight(self) -> Floats | None:
        """How many episodes each stands for, if the log says."""
        return self.batch.sample_weight

    @remembered
    def unit(self) -> Ints | None:
        """Each episode's group of units, from 0 to `stats.units.GROUPS`, if the log names its units."""
        return None if self.batch.units is None else (mixed(self.batch.units) >> 1) % GROUPS

    @remembered
    def logged(self) -> LoggedEpisodes:
        """What every paired estimate needs of the episodes, whatever the target."""
        return LoggedEpisodes(self._returns[1], self.sample_weight, self.unit)

    @remembered
    def behavior_probs(self) -> ActionProbs:
        """b(Aₜ|Sₜ)."""
        assert self._read_behavior is not None
        return self._read_behavior(self)

    @remembered
    def forced_rows(self) -> Ints:
        """Those where b = 1, so that no other action could have been logged."""
        values, logarithm, _ = self.behavior_probs
        return np.flatnonzero(
            values[: 0 if self.batch.layout.reading.get("density") else None] == 1 - logarithm
        )

    def weights(self, target: int) -> "ImportanceWeights":
        """Those of the target with this number. There may be many, so only the latest keeps its products."""
        if target not in self._weights:
            probs = self._read_targets[target](self)
            settings = self.behavior_probs, self.reward, self.offsets, self.gamma
            self._weights[target] = ImportanceWeights(probs, *settings, self.batch.layout.reading.get("clip"))
        if self._latest not in (None, self._weights[target]):
            for name in ("uncapped", "ratios", "products"):
                vars(self._latest).pop(name, None)
        self._latest = self._weights[target]
        return self._latest

    def groups(self, count: int) -> Ints:
        """Deal the units, or with none the episodes, into folds or groups, by their ids and the seed alone.

        The mixing differs from that of a holdout with the same seed, so the two are unrelated.
        """
        keys = self.batch.keys if self.batch.units is None else self.batch.units
        return (mixed(mixed(keys + mixed(np.array([self._seed], np.int64)))) >> 1) % count

    def where(self, keep: Bools) -> "Episodes":
        """Some of the episodes, under the same codes."""
        if keep.all():
            return self
        part = replace(self, batch=self.batch.take(keep))
        if known := self._known_codes():
            rows = np.repeat(keep, self.batch.lengths)
            vars(part).update({name: codes[rows] for name, codes in known.items()})
        return part

    def with_reward(self, name: str) -> "Episodes":
        """Under another of the log's rewards. Codes and probabilities are not worked out again."""
        batch, count = self.batch.with_reward(name), len(self._read_targets)
        targets = [lambda _, n=n: self.weights(n).probs for n in range(count)]
        other = replace(
            self, batch=batch, _read_targets=targets, _read_behavior=lambda _: self.behavior_probs
        )
        vars(other).update(self._known_codes())
        return other

    def _known_codes(self) -> dict[str, Ints]:
        return {name: vars(self)[name] for name in ("states", "pairs") if name in vars(self)}


@dataclass(eq=False, repr=False)
class ImportanceWeights:
    """One target's weights. They are `Scaled`, so that none overflows: `.floats()` gives plain numbers."""

    probs: ActionProbs
    _behavior: ActionProbs
    _reward: Floats
    _offsets: Ints
    _gamma: float
    _cap: float | None

    @remembered
    def ratios(self) -> Scaled:
        """Each row's ratio, under the cap of --clip."""
        return scaled(np.minimum(self.uncapped.floats(), self._cap)) if self._cap else self.uncapped

    @remembered
    def uncapped(self) -> Scaled:
        """π(Aₜ|Sₜ) / b(Aₜ|Sₜ), for each row."""
        target, behavior = self.probs, self._behavior
        if target.logarithm or behavior.logarithm or behavior.values.min() < 1e-200:
            ratio = from_logarithms(target.logarithms() - behavior.logarithms())
        else:
            ratio = scaled(target.values / behavior.values)
        if target.keep is not None:
            ratio.mantissa[target.keep] = 1.0
            ratio.scale[target.keep[: len(ratio.scale)]] = 0
        return ratio

    @remembered
    def products(self) -> Weighed:
        """The products of those ratios from each row to its episode's end."""
        return weigh(self._reward, self.ratios, self._offsets, self._gamma)

    @property
    def episode(self) -> Scaled:
        """ρ₀, the product of all its ratios, for each episode."""
        return self.whole.weights

    @remembered
    def whole(self) -> WeighedEpisodes:
        """ρ₀ and the per-decision sums, for each episode."""
        if len(self._offsets) > len(self._reward):  # of one step each
            ratios = self.ratios.floats()
            with np.errstate(all="ignore"):
                return WeighedEpisodes(self.ratios, times(self.ratios, self._reward).floats(), ratios)
        weights, _, *sums = self.products
        return WeighedEpisodes(weights.take(self._offsets[:-1]), *sums)


class Accumulator(Protocol):
    """Sums over episodes. Threads or workers each fill one, and these are merged in a fixed order.

    One that reads more than rewards and probabilities says so in an attribute `columns`: a collection of
    "state", "action", and the names of any columns of numbers.
    """

    def update(self, episodes: Episodes) -> None:
        """Add these episodes."""

    def merge(self, other: Self, recoding: Recoding) -> None:
        """Add another's sums. Its state i is state `recoding.states[i]` here, and likewise for `pairs`."""


# Makes an empty accumulator. It travels to every worker.
Blank = Callable[[], Any]
