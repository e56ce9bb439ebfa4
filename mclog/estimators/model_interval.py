"""How far the truth may lie from a policy's value in the counted model.

Four things add up: the sampling error of what was seen, outcomes that rarely seen pairs have not yet shown,
whatever may follow an action that was never logged, and a time limit that no logged episode reached.
"""

from functools import cached_property

import numpy as np

from mclog.compiled import Floats
from mclog.diagnostics.markov import TESTED_VISITS, Residuals, ResidualTerms
from mclog.mdp.chains import DENSE_STATES
from mclog.mdp.tabular import Solved
from mclog.stats.intervals import UNSEEN_LIMIT, Interval, student_quantile
from mclog.stats.return_bounds import ReturnBounds

# Under a time limit a value depends on the step. For the error, so many stages stand for all the steps.
STAGES = 8


class Sensitivity:
    """How the value depends on each count."""

    def __init__(self, solved: Solved, episodes: int) -> None:
        self.solved, self.episodes = solved, episodes
        model = self.model = solved.model
        stages = 1 if model.limit is None else max(1, min(STAGES, model.limit - 1))
        self.occupancy, by_stage, steps = solved.chain.occupancy(model.start, stages)
        self.weight = self.occupancy[model.state] * solved.filled / np.maximum(model.visits, 1)
        later = solved.chain.values(solved.reward, [step + 1 for step in steps]).T.copy()
        share = np.zeros_like(later)
        share[:, 0] = 1
        np.divide(by_stage.T, self.occupancy[:, None], out=share, where=self.occupancy[:, None] > 0)
        ahead = (share[model.state] * (model.moves @ later)).sum(axis=1)
        onward = model.gamma * model.visits / np.maximum(model.followed, 1)
        q = model.reward + model.gamma * ahead
        advantage = q - model.by_state(solved.filled * q)[model.state]
        self.terms = ResidualTerms(
            *(model.state, model.reward, onward, onward * ahead, self.weight),
            advantage=np.where(solved.kept, self.weight * advantage, 0.0),
            tested=np.where(model.visits >= TESTED_VISITS, self.weight, 0.0),
            share=share,
            later=later,
            start=(solved.tables[0] - solved.value) / episodes,
            limit=model.limit or 0,
            length=float(model.visits.sum() / episodes),
        )

    @cached_property
    def duration_error(self) -> float:
        """The relative standard error of an episode's discounted length, with one more exit in each pair."""
        model = self.model
        if model.limit is not None:
            return 0.0
        steps = self.solved.chain.values(np.ones(model.size), [0], 1e-6)[0]
        mean, square = model.moves @ steps, model.moves @ steps**2
        variances = model.visits * np.maximum(square - mean**2, 0) + mean**2
        return model.gamma * float(np.sqrt(self.weight**2 @ variances) / self.occupancy.sum())

    def endless(self, longest: int) -> bool:
        """Whether the value rests on a loop whose exits the log has not shown."""
        trapped = self.solved.trapped.astype(float)
        if trapped.any():
            known = self.model.chain(self.solved.filled * (1 - trapped[self.model.state]))
            if self.model.start @ known.values(trapped, [0])[0] > UNSEEN_LIMIT:
                return True
        return bool(self.occupancy.sum() > longest and not self.duration_error < 1)


class ModelInterval:
    """`observed` is the range of the logged returns, and `bounds` what any episode could earn.

    `longest` is the length of the longest logged episode.
    """

    def __init__(
        self,
        sensitivity: Sensitivity,
        residuals: Residuals,
        observed: tuple[float, float],
        bounds: ReturnBounds,
        longest: int,
    ) -> None:
        self.sensitivity, self.residuals, self.bounds = sensitivity, residuals, bounds
        self.solved, self.model = sensitivity.solved, sensitivity.model
        q = self.solved.tables[1]
        self.observed = min(observed[0], q.min()), max(observed[1], q.max())
        self.outer = min(bounds.low, self.observed[0]), max(bounds.high, self.observed[1])
        # Where the target would be on outlasting every logged episode, if no limit is known.
        start = self.model.start
        self.beyond = np.zeros_like(start) if self.model.limit else self.solved.chain.after(start, longest)
        self.markov = residuals.markov_statistics(sensitivity.terms, self.model.visits)

    @cached_property
    def _surprises(self) -> Floats:
        """How far below and above its mean each pair's next outcome could fall."""
        q, value, bounds = self.solved.tables[1], self.solved.value, self.bounds
        extremes = np.array([-self.residuals.low, self.residuals.high])
        if bounds.given:
            extremes = np.maximum(extremes, [value - bounds.low, bounds.high - value])
        # A pair seen once shows no residual, so any other pair's value may stand in for its own.
        return np.hypot(extremes[:, None], np.array([q - q.min(), q.max() - q]) / np.sqrt(self.model.visits))

    @cached_property
    def _known(self) -> tuple[Floats, Floats]:
        """For states and for pairs, the return until the unknown is met, and the chance of meeting it."""
        model, solved = self.model, self.solved
        if not solved.unknown[:-1].any() and model.followed.all():
            v, q = (np.column_stack([values, np.zeros_like(values)]) for values in solved.tables)
            return v, q
        rewards = np.column_stack([model.by_state(solved.known * model.reward), solved.unknown])
        v, later = model.chain(solved.known).values(rewards)
        return v, np.column_stack([model.backup(later[:, 0]), model.gamma * (model.moves @ later[:, 1])])

    @property
    def unknown(self) -> float:
        """The discounted probability that an episode of the target leaves what the log has shown."""
        return float(self.model.start @ self._known[0][:, 1])

    @np.errstate(invalid="ignore")
    def _around(self, value: Floats, known: Floats, margins: Floats, level: float) -> Interval:
        (earned, chance), outer = known.T, self.outer
        wide = (chance > UNSEEN_LIMIT) | self.bounds.given
        floor, ceiling = (np.where(wide, far, near) for far, near in zip(outer, self.observed, strict=True))
        # A value is a ratio with the rate of exits below it, so as in Fieller's interval it may run off.
        firmness = 1 - self.errors(level) * self.sensitivity.duration_error
        margins = margins / firmness if firmness > 0 else np.full_like(margins, np.inf)
        low = np.minimum(value, earned + chance * floor) - margins[0]
        high = np.maximum(value, earned + chance * ceiling) + margins[1]
        return Interval(np.fmax(low, np.minimum(outer[0], value)), np.fmin(high, np.maximum(outer[1], value)))

    def errors(self, level: float) -> float:
        """The standard errors in a margin. A Markov statistic that is high, yet passes, adds its excess."""
        student = student_quantile(level, np.array(self.sensitivity.episodes - 1.0))
        return float(student + max(0, self.markov.max() - 2))

    def interval(self, variance: float, level: float) -> tuple[float, float]:
        """Of the value, whose `variance` over episodes is given. Each pair gets one surprise more."""
        surprises = self._surprises * self.sensitivity.weight
        margins = self.errors(level) * np.sqrt(variance + (surprises**2).sum(axis=1)) + surprises.max(axis=1)
        value, known = np.array([self.solved.value]), self.model.start @ self._known[0]
        ends = np.concatenate(self._around(value, known[None], margins, level))
        # The earliest limit that the log allows would cut off the rest of the value, and of its error.
        with np.errstate(invalid="ignore"):
            cut = value - self.beyond @ self.solved.tables[0] + (1 - self.beyond.sum()) * (ends - value)
        cut = np.clip(cut, *self.outer)
        return float(np.fmin(ends[0], cut[0])), float(np.fmax(ends[1], cut[1]))

    def table_intervals(self, level: float) -> tuple[Interval, Interval]:
        """Of v and of q. Their variances come from solving the model with noise for rewards."""
        model, solved = self.model, self.solved
        draws = 32 if model.size <= DENSE_STATES else 8
        noise = np.random.default_rng(0).standard_normal((2, len(model.visits), draws))
        spread = np.sqrt(self.residuals.squares + self._surprises.max(axis=0) ** 2) / model.visits
        own = spread[:, None] * noise[0]
        advantage = solved.kept * (solved.tables[1] - solved.tables[0][model.state]) / np.sqrt(model.visits)
        rewards = model.acting(solved.filled) @ (own + advantage[:, None] * noise[1])
        v, later = solved.chain.values(rewards, tolerance=1e-3)
        # With normal noise, Student's quantile allows exactly for the few draws.
        errors = student_quantile(level, np.array(min(draws, self.sensitivity.episodes - 1.0)))
        states, pairs = (
            self._around(value, known, np.stack([errors * np.sqrt((shifts**2).mean(axis=1))] * 2), level)
            for value, known, shifts in zip(
                solved.tables, self._known, (v, own + model.gamma * (model.moves @ later)), strict=True
            )
        )
        return states, pairs
