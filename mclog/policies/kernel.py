"""A deterministic target with continuous actions, smoothed by a kernel (Kallus and Zhou, 2018)."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from mclog.compiled import Floats
from mclog.errors import MclogError
from mclog.features.encoding import scalars
from mclog.features.training import training_episodes
from mclog.log.batch import Batch
from mclog.log.episodes import ActionProbs, Episodes
from mclog.log.log import View
from mclog.log.sample import Sample
from mclog.policies.behavior import behavior_policy
from mclog.policies.targets import Policy

_SAMPLED_ROWS = 10_000


@dataclass(frozen=True)
class KernelTarget(Policy):
    """Epanechnikov's: π(a|s) = Πᵢ ¾ (1 − uᵢ²) / h, where uᵢ = (aᵢ − the column's aᵢ) / h is within ±1."""

    column: str  # of a batch
    bandwidth: float

    def read(self, episodes: Episodes) -> ActionProbs:
        logged, wanted = _numbers(episodes.batch, "action"), _numbers(episodes.batch, self.column)
        if logged.shape != wanted.shape:
            raise MclogError(
                f"{self.name} has {len(wanted)} numbers a row, but the actions have {len(logged)}."
            )
        distances = (logged - wanted) / self.bandwidth
        return ActionProbs((0.75 * np.fmax(1 - distances**2, 0) / self.bandwidth).prod(axis=0))

    def note(self) -> tuple[str, str]:
        return "smoothed_target", (
            f"The value is that of {self.name} smoothed: it acts at random within ±{self.bandwidth:g} of it. "
            "A smaller --bandwidth keeps closer to it, and widens the interval."
        )


def kernel_target(view: View, name: str, column: str) -> KernelTarget:
    """The default bandwidth is Silverman's, for a normal logging policy with the same mean log density."""
    if (bandwidth := view.log.reading.get("bandwidth")) is None:
        episodes = training_episodes(Sample(view, behavior=behavior_policy(view)), _SAMPLED_ROWS)
        dimensions = len(_numbers(episodes.batch, "action"))
        entropy = -episodes.behavior_probs.logarithms().mean() / dimensions
        spread = np.exp(entropy - 0.5) / np.sqrt(2 * np.pi)
        bandwidth = float(f"{2.34 * spread * view.rows ** (-1 / (4 + dimensions)):.2g}")
    return KernelTarget(name, column, bandwidth)


def _numbers(batch: Batch, column: str) -> Floats:
    """A row for each element of the action."""
    elements = [
        part.cast(pl.Float64, strict=False).to_numpy() for part in scalars(batch.frame.select(column))
    ]
    if len(wrong := np.flatnonzero(~np.isfinite(elements).all(axis=0))):
        raise MclogError(
            f"{batch.file(wrong[0])}: with --density, {batch.layout.source_of(column)} must hold numbers, as "
            f"many on every row, but has {batch.frame[column][int(wrong[0])]} ({batch.place(wrong[0])})."
        )
    return np.array(elements)
