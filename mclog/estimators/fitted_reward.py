"""Doubly robust estimates where states hardly repeat: q is a regression of the return on the features.

Any q leaves the estimate unbiased if v is the target's mean of it. A column of probabilities does not name
the target's other actions, so its q must not depend on the action: q = v is then a baseline for the state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.errors import MclogError, UsageError
from mclog.estimators.base import BEHAVIOR, Ends, NoModel, ScoredLog
from mclog.estimators.doubly_robust import CorrectionSums
from mclog.estimators.per_decision import PerDecisionIS, plain_and_weighted
from mclog.features.encoding import Encoder
from mclog.features.learners import CrossFitted, Learner, groups_of_rows, weights_of_rows
from mclog.features.training import training_episodes
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.episodes import ActionProbs, Episodes
from mclog.log.sample import Sample
from mclog.policies.behavior import fitted_rows
from mclog.policies.targets import Policy
from mclog.stats.steps import step_numbers

# So many rows are put to the target at once, and so many of its choices are predicted at once.
_STATES, _CHOICES = 10_000, 50_000
# A 95% interval that is so much wider allows for a bias as large as the standard error: 2.65 / 1.96.
_FOR_BIAS = 1.35


def _inputs(features: pl.DataFrame, steps: Ints, probs: Floats, actions: pl.Series | None) -> pl.DataFrame:
    """The target's own probability is a feature: a good target knows which actions pay."""
    columns = {"state": features.to_struct(), "step": steps, "prob": probs}
    if actions is not None:
        columns |= {"action": actions} | (
            {"name": actions.cast(pl.String)} if actions.dtype.is_numeric() else {}
        )
    return pl.DataFrame(columns)


@dataclass(frozen=True)
class ReturnModel:
    """Gₜ, regressed on the state, the step, the action and one target's probability of it.

    For a column, the last two give way to whether the target favours the logged action, with π > b. Its
    baseline is the mean of both cases, of which the favoured one has the share `favoured` of its choices.
    """

    policy: Policy
    encoder: Encoder
    model: CrossFitted
    favoured: float | None

    @classmethod
    def fitted(
        cls, learner: Learner, episodes: Episodes, policy: Policy, target: int, own: ActionProbs
    ) -> Self:
        """`own` are the policy's probabilities. Only a column needs b too, which may be costly to predict."""
        batch, mass = episodes.batch, weights_of_rows(episodes)
        if is_column(policy, batch):
            ratios = plain_ratios(episodes, target)
            probs, actions = (ratios > 1).astype(float), None
            favoured = float((mass * ratios) @ probs / (mass @ ratios or 1))
        else:
            probs, favoured = own.probabilities(), None
            actions = batch.frame.get_column("action", default=None)
        frame = _inputs(batch.features, step_numbers(episodes.offsets), probs, actions)
        encoder = Encoder(frame)
        model = learner.cross_fit(
            encoder, encoder.matrix(frame), episodes.returns, mass, groups_of_rows(episodes)
        )
        return cls(policy, encoder, model, favoured)

    def q_and_v(self, episodes: Episodes) -> tuple[Floats, Floats]:
        """q is left at 0 where the target never takes the logged action, as its ratio is 0 there."""
        batch, steps, groups = episodes.batch, step_numbers(episodes.offsets), groups_of_rows(episodes)
        q, v = np.zeros((2, batch.steps))
        for rows, probs, shares, actions in self._choices(batch):
            frame = _inputs(batch.features[rows], steps[rows], probs, actions)
            values = self.model.predict(self.encoder.matrix(frame), groups[rows])
            np.add.at(v, rows, shares * values)
            if actions is not None:
                logged = actions.eq_missing(batch.frame["action"].gather(rows).cast(actions.dtype)).to_numpy()
                q[rows[logged]] = values[logged]
        return q if self.favoured is None else v, v

    def _choices(self, batch: Batch) -> Iterator[tuple[Ints, Floats, Floats | float, pl.Series | None]]:
        """Row numbers, the feature `prob`, the share in v, and the actions."""
        for first in range(0, batch.steps, _STATES):
            part = _rows(batch, first, _STATES)
            if self.favoured is not None:
                for case, share in enumerate((1 - self.favoured, self.favoured)):
                    if share > 1e-9:
                        yield first + np.arange(part.steps), np.full(part.steps, float(case)), share, None
            elif (choices := self.policy.choices(part)) is not None:
                for some in choices.iter_slices(_CHOICES):
                    probs = some["prob"].to_numpy()
                    yield first + some["state"].to_numpy(), probs, probs, some["action"]


def _rows(batch: Batch, first: int, count: int) -> Batch:
    """Some rows, each as an episode of its own."""
    frame = batch.frame.slice(first, count)
    return Batch(frame, np.arange(frame.height + 1), batch.layout)


def is_column(policy: Policy, batch: Batch) -> bool:
    """Whether it gives only the logged action's probability."""
    return policy.choices(_rows(batch, 0, 1)) is None


def plain_ratios(episodes: Episodes, policy: int) -> Floats:
    """π/b, kept small enough to square."""
    if policy == BEHAVIOR:
        return np.ones(episodes.batch.steps)
    return np.fmin(episodes.weights(policy).ratios.floats(), 1e100)


def _q_and_v(models: Sequence[ReturnModel], episodes: Episodes, target: int) -> tuple[Floats, Floats]:
    return models[target].q_and_v(episodes)


class Deferred:
    """Sums nothing in the first pass. It only names the columns that the later passes read."""

    columns = ("features", "action")

    def __init__(self, targets: int) -> None:
        pass

    def update(self, episodes: Episodes) -> None:
        pass

    def merge(self, other: Self, recoding: Recoding) -> None:
        pass


class FittedBehaviorFit(PerDecisionIS):
    """With fitted probabilities. The models' errors leave a bias, which stops shrinking beyond their draw."""

    def interval(self, target: int, level: float, minus: int | None = None) -> Ends:
        ends = np.ravel(self.paired.interval(target, level, minus))
        if np.isfinite(ends).all():
            outgrown = max(self.log.extremes.steps / fitted_rows(self.log.sample), 1)
            ends = ends.mean() + (ends - ends.mean()) * _FOR_BIAS * outgrown**0.5
        if super().interval(target, level, minus) is None:
            # Importance sampling is biased here, so its interval may widen this one but not replace it.
            ends = np.append(ends, self.log.default_interval(target, level, minus))
        return ends.min(), ends.max()


def learner_for(sample: Sample) -> Learner:
    """Without the extra, the other estimators still answer, and a note says how to install it."""
    try:
        return Learner.of(sample)
    except UsageError:
        raise
    except MclogError as error:
        raise NoModel(f"the states hardly repeat, and {error}".removesuffix(".")) from None


def _fit(sums: Deferred, log: ScoredLog) -> PerDecisionIS:
    sample = log.sample
    learner, episodes = learner_for(sample), training_episodes(sample)
    models = [
        ReturnModel.fitted(learner, episodes, p, n, p.read(episodes)) for n, p in enumerate(sample.targets)
    ]
    (later,) = sample.reduce(partial(CorrectionSums, partial(_q_and_v, models), len(models)))
    return (FittedBehaviorFit if fitted_rows(sample) else PerDecisionIS)(later, log)


DOUBLY_ROBUST = plain_and_weighted("doubly_robust", Deferred, _fit)
