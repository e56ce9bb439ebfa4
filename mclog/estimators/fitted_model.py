"""The model-based estimator where states hardly repeat: each target is run in a simulator fitted to the log.

The simulator is tested where importance sampling is sharp. It has no interval of its own, as its errors are
mostly bias, so its value stands beside the default interval.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mclog.compiled import Floats, Ints
from mclog.estimators.base import BEHAVIOR, BuiltIn, Fit, NoModel, ScoredLog, sample_weights
from mclog.estimators.fitted_dynamics import WAVES, FittedDynamics, pick
from mclog.estimators.fitted_reward import Deferred, ReturnModel, is_column, learner_for, plain_ratios
from mclog.estimators.model_based import contradiction, time_limit_notes
from mclog.features.encoding import Encoder, places_among
from mclog.features.learners import Learner, Model, groups_of_rows
from mclog.features.training import training_episodes
from mclog.io.labels import canonical
from mclog.log.batch import Batch
from mclog.log.bins import binned
from mclog.log.episodes import Episodes
from mclog.log.layout import FEATURE, STATE
from mclog.policies.targets import ActionColumnTarget
from mclog.progress import announce
from mclog.results.page import figure
from mclog.results.values import Note
from mclog.stats.units import jackknife

# The features are counted with one for each category. Their matrix holds at most so many numbers.
MOST_ACTIONS, MOST_FEATURES, MOST_VALUES = 100, 1000, 30_000_000
# Each policy is run for about so many steps, and for at least so many episodes.
STEPS, FEWEST_EPISODES = 30_000, 200
# Where the log shows no time limit, a simulated episode may last so many times as long as the longest logged.
OUTLAST = 10
# The model fails its test at so many standard errors.
ERRORS = 4
# It gives no value if more than this share of a target's steps would be guesses.
MOST_GUESSED = 0.1


class Mixture(NamedTuple):
    """At each step, it follows the target with the probability `share`, and otherwise the logging policy."""

    target: int
    share: float


class Run(NamedTuple):
    """A simulated value, its standard error, and the shares of guessed steps and of unfinished episodes."""

    value: float
    error: float = 0.0
    guessed: float = 0.0
    outlasting: float = 0.0


def _one_step(learner: Learner, episodes: Episodes, log: ScoredLog, target: int) -> Run:
    policy = log.sample.targets[target]
    probs = policy.read(episodes)
    model = ReturnModel.fitted(learner, episodes, policy, target, probs)
    if model.favoured is not None and not np.isin(probs.probabilities(), (0, 1)).all():
        raise NoModel(
            f"{log.names[target]} gives only the logged action's probability, so it cannot be asked about "
            "other actions (give it as a function, a model or --target-action, or use doubly_robust)"
        )
    values = model.q_and_v(episodes)[1]
    values = values if probs.keep is None else np.where(probs.keep, episodes.reward, values)
    return _weighted_mean(episodes, values, sample_weights(episodes))


def _affordable(episodes: Episodes) -> Episodes:
    batch, encoder = episodes.batch, Encoder(episodes.batch.features)
    width = encoder.plain(encoder.matrix(batch.features.head(1))).size
    for count, most, what in (
        (batch.frame["action"].n_unique(), MOST_ACTIONS, "actions"),
        (width, MOST_FEATURES, "features and categories"),
    ):
        if count > most:
            raise NoModel(f"the states hardly repeat, and a fitted model takes at most {most:,} {what}")
    return episodes.where(batch.firsts * (width + WAVES) < MOST_VALUES)


def _weighted_mean(episodes: Episodes, values: Floats, weights: Floats) -> Run:
    units = np.arange(len(episodes)) if episodes.unit is None else episodes.unit
    mean = weights @ values / weights.sum()
    sums = (np.bincount(units, each).astype(float) for each in (weights * (values - mean), weights))
    return Run(float(mean), float(np.linalg.norm(jackknife(*sums))))


def _sharp_mixture(episodes: Episodes, target: int) -> Mixture:
    """The share α that gives an episode's weight a mean square of 2. That is about exp(α² Σₜ (π/b − 1)²).

    The weights' own spread would not do: a log tends to lack the largest.
    """
    batch = episodes.batch
    spread = np.add.reduceat((plain_ratios(episodes, target) - 1) ** 2, batch.firsts)
    return Mixture(target, np.sqrt(np.log(2) / max(np.average(spread, weights=batch.lengths), 1)))


def _importance_sampled(episodes: Episodes, mixture: Mixture) -> Run:
    """An episode's weight is the product of 1 − α + α π/b over its steps."""
    steps = np.log1p(mixture.share * (plain_ratios(episodes, mixture.target) - 1))
    logarithms = np.add.reduceat(steps, episodes.batch.firsts)
    weights = np.exp(logarithms - logarithms.max()) * sample_weights(episodes)
    return _weighted_mean(episodes, episodes.episode_returns, weights)


def _pile_up(lengths: Ints, longest: int) -> int | None:
    """The greatest length is a time limit if far more episodes have it than have the one before."""
    return longest if (lengths == longest).sum() > 4 + 2 * (lengths == longest - 1).sum() else None


class Simulator:
    """Runs policies in the fitted dynamics.

    A column speaks only of the logged rows, and cannot be asked about a simulated state. So a classifier
    imitates the logging policy, and any target that is a column.
    """

    def __init__(self, learner: Learner, episodes: Episodes, log: ScoredLog) -> None:
        batch, self.episodes, self.log = episodes.batch, episodes, log
        logged = batch.frame["action"]
        self.actions = logged.unique().sort()
        self.limit = log.extremes.time_limit or _pile_up(batch.lengths, log.extremes.longest)
        self.dynamics = FittedDynamics(episodes, places_among(self.actions, logged), self.limit, learner)
        self.imitations = {BEHAVIOR: self._imitation(plain_ratios(episodes, BEHAVIOR))}
        for target, policy in enumerate(log.sample.targets):
            if isinstance(policy, ActionColumnTarget) or is_column(policy, batch):
                self.imitations[target] = self._faithful_imitation(target)

    def _imitation(self, ratios: Floats) -> Model:
        dynamics, learner = self.dynamics, Learner.of(self.log.sample, len(self.actions))
        weights, groups = dynamics.weights * ratios, groups_of_rows(self.episodes)
        return learner.fit(dynamics.encoder, dynamics.states, dynamics.taken, weights, groups)

    def _faithful_imitation(self, target: int) -> Model:
        """Its total variation distance from the target is ½ E[|π̂ − π| / b]."""
        dynamics, behavior = self.dynamics, self.episodes.behavior_probs.probabilities()
        ratios = plain_ratios(self.episodes, target)
        model = self._imitation(ratios)
        imitated = model.predict(dynamics.states)[np.arange(len(ratios)), dynamics.taken]
        distance = np.average(abs(imitated / behavior - ratios), weights=dynamics.weights) / 2
        if distance > MOST_GUESSED:
            raise NoModel(
                f"{self.log.names[target]} is a column, which cannot be asked about a simulated state, and a "
                f"classifier that imitates it differs in {distance:.0%} of its choices (give it as a "
                "function or a model)"
            )
        return model

    def run(self, mixtures: Sequence[Mixture]) -> list[Run]:
        """All are stepped together. Episode e of each has the same start and the same random numbers."""
        episodes, gamma = self.episodes, self.log.sample.gamma
        random = np.random.default_rng(self.log.sample.seed)
        count = max(FEWEST_EPISODES, min(4 * len(episodes), STEPS * len(episodes) // episodes.batch.steps))
        mass = np.cumsum(sample_weights(episodes))
        starts = episodes.batch.firsts[mass.searchsorted((np.arange(count) + 0.5) / count * mass[-1])]
        targets, shares = (np.repeat(each, count) for each in zip(*mixtures, strict=True))
        going, rows = np.arange(len(targets)), np.tile(starts, len(mixtures))
        states, (returns, guesses, lengths) = self.dynamics.states[rows], np.zeros((3, len(going)))
        horizon = self.limit or OUTLAST * self.log.extremes.longest
        for step in range(horizon):
            announce("Simulating", step, horizon)
            chance = random.random((5, count))[:, going % count]
            followed = np.where(chance[0] < shares[going], targets[going], BEHAVIOR)
            actions, guessed = self._act(followed, states, rows, chance[1])
            states, rows, reward, ended, strayed = self.dynamics.step(states, actions, step, chance[2:])
            returns[going] += gamma**step * reward
            guesses[going] += np.maximum(guessed, strayed)
            lengths[going] += 1
            going, states, rows = going[~ended], states[~ended], rows[~ended]
            if not len(going) or gamma**step < 1e-6:
                break
        outlasting = (lengths == horizon) & (self.limit is None)
        parts = zip(
            *(each.reshape(-1, count) for each in (returns, guesses, lengths, outlasting)), strict=True
        )
        return [Run(r.mean(), r.std() / np.sqrt(count), g.sum() / n.sum(), o.mean()) for r, g, n, o in parts]

    def _act(self, followed: Ints, states: Floats, rows: Ints, chance: Floats) -> tuple[Ints, Floats]:
        """The logging policy stands in where a target keeps it, or takes an action that was never logged."""
        probs = np.zeros((len(states), len(self.actions) + 1))
        for target in np.unique(followed[followed != BEHAVIOR]):
            own = followed == target
            probs[own] = self._choices(int(target), states[own], rows[own])
        guessed, probs = probs[:, -1], probs[:, :-1]
        if (rest := probs.sum(axis=1) < 1 - 1e-9).any():
            probs[rest] += (1 - probs[rest].sum(axis=1))[:, None] * self.imitations[BEHAVIOR].predict(
                states[rest]
            )
        return pick(probs, chance), guessed

    def _choices(self, target: int, states: Floats, rows: Ints) -> Floats:
        """A probability for each logged action, and last, that of a choice which cannot be simulated."""
        probs, batch = np.zeros((len(states), len(self.actions) + 1)), self.episodes.batch
        if target in self.imitations:
            probs[:, :-1] = self.imitations[target].predict(states)
            return probs
        features = self.dynamics.encoder.decoded(states, batch.features[rows])
        columns = [column.alias(FEATURE + column.name) for column in features]
        columns += [canonical(each).alias(STATE + each.name) for each in binned(features, batch.layout.bins)]
        simulated = Batch(batch.frame[rows].with_columns(columns), np.arange(len(rows) + 1), batch.layout)
        choices = self.log.sample.targets[target].choices(simulated)
        assert choices is not None
        places = places_among(self.actions, choices["action"])  # −1, the last, if never logged
        np.add.at(probs, (choices["state"].to_numpy(), places), choices["prob"].to_numpy())
        if self.episodes.weights(target).probs.keep is None:  # a table that has only the logged states
            probs[:, -1] += ~probs.any(axis=1)
        return probs


class FittedModel(Fit):
    """V is the mean return of simulated episodes. Where each episode is one step, it is Σ v(S₀) / n."""

    def __init__(self, sums: Deferred, log: ScoredLog) -> None:
        if log.sample.view.log.reading.get("density"):
            raise NoModel("the log has no discrete actions")
        learner, episodes = learner_for(log.sample), training_episodes(log.sample)
        # On one step, a target whose choices the log lacks has no value here either.
        self.log, self.uses_weights = log, log.extremes.longest == 1
        if self.uses_weights:
            self.runs = [_one_step(learner, episodes, log, target) for target in log.targets]
            checks, limit = [], None
        else:
            episodes = _affordable(episodes)
            tests = [Mixture(BEHAVIOR, 0), *(_sharp_mixture(episodes, target) for target in log.targets)]
            simulator = Simulator(learner, episodes, log)
            runs = simulator.run([*(Mixture(target, 1) for target in log.targets), *tests])
            self.runs, tested, limit = runs[: len(log.targets)], runs[len(log.targets) :], simulator.limit
            checks = [
                (t, run, _importance_sampled(episodes, t)) for t, run in zip(tests, tested, strict=True)
            ]
        self.objections = list(self._failures(checks))[:1]
        self.notes = [] if self.objections else list(self._cautions(limit))

    def value(self, target: int) -> float:
        return np.nan if self.runs[target].guessed > MOST_GUESSED else float(self.runs[target].value)

    def _failures(self, checks: Sequence[tuple[Mixture, Run, Run]]) -> Iterator[Note]:
        """`checks` have a mixture, its value in the model, and its value by importance sampling."""
        names = self.log.names
        remedy = "The state may lack something that matters, or the log may be too small to learn from."
        if all(run.guessed > MOST_GUESSED for run in self.runs):
            yield from self._gaps()
        if self.log.refuted:
            yield Note("model_untrusted", "The fitted model cannot be tested with these probabilities.")
        for (target, share), run, sampled in checks:
            if share and np.isnan(self.value(target)):
                continue
            if abs(run.value - sampled.value) > ERRORS * np.hypot(run.error, sampled.error) + _rounding(run):
                mixed = f" mixed with {100 * share:.2g}% of {names[target]}" if share else ""
                yield Note(
                    "model_failed",
                    f"The fitted model fails its test: it puts the logging policy{mixed} at "
                    f"{figure(run.value)}, where the log shows {figure(sampled.value)}. {remedy}",
                )
        for target, run in enumerate(self.runs):
            if interval := contradiction(
                self.log, target, self.value(target), 2 * run.error + _rounding(run)
            ):
                yield Note(
                    "model_failed",
                    f"The fitted model fails its test: it puts {names[target]} at {figure(run.value)}, "
                    f"where the 99.9% interval of importance sampling is {interval}. {remedy}",
                )

    def _gaps(self) -> Iterator[Note]:
        for name, run in zip(self.log.names, self.runs, strict=True):
            if run.guessed > MOST_GUESSED:
                yield Note(
                    "no_model",
                    f"The fitted model gives no value for {name}: {run.guessed:.0%} of its simulated steps "
                    "leave the range of the logged states, or have no action that was ever logged.",
                )

    def _cautions(self, limit: int | None) -> Iterator[Note]:
        yield from self._gaps()
        yield Note(
            "model_fitted",
            "The states hardly repeat, so a target's value is that of a model fitted to their columns. Its "
            "error is unknown, so the intervals and verdicts are those of importance sampling.",
        )
        yield from time_limit_notes(self.log, limit)
        for name, run in zip(self.log.names, self.runs, strict=True):
            if run.outlasting >= 0.01 and run.guessed <= MOST_GUESSED:
                yield Note(
                    "model_outlasts",
                    f"The log shows no time limit, and {run.outlasting:.0%} of the simulated episodes of "
                    f"{name} were still going after {OUTLAST * self.log.extremes.longest:,} steps. Its value "
                    "counts only those steps.",
                )


def _rounding(run: Run) -> float:
    return 1e-6 * abs(run.value)


MODEL = BuiltIn("model", Deferred, FittedModel)
