"""One pass that serves many questions: each batch is swept once, and every collector takes what it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from mclog.compiled import Bools, Floats
from mclog.log.batch import Batch, remembered
from mclog.log.codes import CodedBatch, Recoding, StateActionIndex
from mclog.policies.targets import ActionProbs, Target, ratios
from mclog.stats.weights import Scaled, Weighed, discounted_returns, weigh


class Collector(Protocol):
    """A mergeable summary. What it keeps by state or pair, it keeps under the codes of its tally."""

    def add(self, sweep: "Sweep") -> None: ...

    def merge(self, other: Self, recoding: Recoding) -> None: ...


@dataclass(frozen=True)
class Plan:
    """What a pass computes. It travels to every worker."""

    gamma: float
    collectors: Mapping[str, Callable[[], Collector]]
    targets: Sequence[Target] = ()
    behavior: Target | None = None
    # An episode counts if all of these keep it.
    filters: Sequence[Callable[[Batch], Bools]] = ()


class Tally:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.codes = plan, StateActionIndex()
        self.collectors: dict[str, Any] = {name: make() for name, make in plan.collectors.items()}
        self.readers = [target.reader() for target in plan.targets]
        self.read_behavior = plan.behavior.reader() if plan.behavior else None

    def __getitem__(self, name: str) -> Any:
        return self.collectors[name]

    def add(self, batch: Batch) -> None:
        if self.plan.filters:
            batch = batch.take(np.logical_and.reduce([keeps(batch) for keeps in self.plan.filters]))
        if len(batch):
            sweep = Sweep(batch, self)
            for collector in self.collectors.values():
                collector.add(sweep)

    def merge(self, other: Self) -> None:
        recoding = self.codes.absorb(other.codes)
        for name, collector in self.collectors.items():
            collector.merge(other[name], recoding)

    def __getstate__(self) -> dict[str, Any]:
        # A tally that comes back from a worker is only merged.
        return {"codes": self.codes, "collectors": self.collectors}


class Sweep(CodedBatch):
    """A batch with its returns, and the ratios and weights of each target, computed when first asked for."""

    def __init__(self, batch: Batch, tally: Tally) -> None:
        super().__init__(batch, tally.codes)
        self.tally, self.gamma = tally, tally.plan.gamma
        # Only the latest target's arrays are kept, so that memory does not grow with the number of targets.
        self._latest: TargetSweep | None = None

    @remembered
    def returns(self) -> Floats:
        """Gₜ."""
        return discounted_returns(self.batch.reward, self.batch.offsets, self.gamma)

    @remembered
    def episode_returns(self) -> Floats:
        """G₀."""
        return self.returns.take(self.batch.firsts)

    @remembered
    def behavior(self) -> ActionProbs:
        assert self.tally.read_behavior is not None
        return self.tally.read_behavior(self)

    def take(self, episodes: Bools) -> "Sweep":
        """Some of the episodes, under the same codes."""
        if episodes.all():
            return self
        part = Sweep(self.batch.take(episodes), self.tally)
        rows = np.repeat(episodes, self.batch.lengths)
        vars(part).update(
            {name: vars(self)[name][rows] for name in ("states", "pairs") if name in vars(self)}
        )
        return part

    def of(self, target: int) -> "TargetSweep":
        if self._latest is None or self._latest.index != target:
            self._latest = TargetSweep(
                target, self.tally.readers[target](self), self.behavior, self.batch, self.gamma
            )
        return self._latest


class TargetSweep:
    """One target's ratios and weights along a batch."""

    def __init__(
        self, index: int, chances: ActionProbs, behavior: ActionProbs, batch: Batch, gamma: float
    ) -> None:
        self.index, self.chances, self.batch, self.gamma = index, chances, batch, gamma
        self.ratios = ratios(chances, behavior)

    @remembered
    def weighed(self) -> Weighed:
        return weigh(self.batch.reward, self.ratios, self.batch.offsets, self.gamma)

    @remembered
    def episode_weights(self) -> Scaled:
        """ρ₀."""
        return self.weighed.weights.take(self.batch.firsts)
