"""Improvement that changes an action only as far as the evidence supports."""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from mclog.compiled import Bools, Floats
from mclog.control import planning
from mclog.control.evidence import ActionValues
from mclog.control.outcomes import Outcomes
from mclog.control.policy import policy_frame
from mclog.control.training_set import LearnedPolicy, TrainingSet
from mclog.estimators.base import BEHAVIOR
from mclog.estimators.evaluate import evaluate
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings
from mclog.log.codes import Recoding
from mclog.log.episodes import Episodes
from mclog.mdp.planning import discounts_to_plan_with
from mclog.mdp.tabular import TabularMDP
from mclog.policies.specs import choose_table
from mclog.policies.table import load_policy
from mclog.results.values import Note
from mclog.stats.moments import effective_size

# The shares of the supported change that `gradual` tries.
STEPS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
# A step is judged only if its weights leave so many episodes' worth of evidence.
ENOUGH_EPISODES = 30
# Any other leaves some of the logging policy's randomness, so that it cannot be caught in a loop.
LONGEST_UNJUDGED = 3 / 4
NO_EVIDENCE = Note(
    "no_evidence",
    "The learning episodes do not show a better policy, so the logging policy is kept. Log more episodes.",
)


def auto(training: TrainingSet) -> LearnedPolicy:
    """`cautious`, or where the state fails the Markov test, `gradual`.

    One-step episodes need no model, so a logger that may have seen more than the state is not left to a test.
    """
    failure: list[Note] = []
    if training.sums.counts.extremes.longest > 1 or not training.logged_varies.any():
        learned = cautious(training)
        if not (failure := [note for note in learned.notes if note.code == "not_markov"]):
            return replace(learned, method="cautious")
    if training.sample.behavior is None:
        message = "With no logged probabilities, no change can be checked. Use --estimate-behavior."
        learned = _kept(training, learned.values, replace(NO_EVIDENCE, message=message))
    else:
        learned = gradual(replace(training, sums=training.sample.reduce(ActionReturns)[0]))
    return replace(learned, method="gradual", notes=[*failure, *learned.notes])


def cautious(training: TrainingSet) -> LearnedPolicy:
    """Policy iteration in the counted model, where each step makes only the changes that are supported."""
    counted, rewards = planning.counted_model(training)
    values = planning.model_values(training, _discounted(counted), rewards.shares(training.logged), rewards)
    notes = []
    # In episodes of one step, only a logger that saw more than the state can show that to be too little.
    if training.sums.counts.extremes.longest > 1 or training.logged_varies.any():
        assert training.kept is not None
        test, variances = training.kept.markov_test(training.sample, training.index, counted)
        if variances is not None:  # exact, where `values` has a bound
            values = replace(values, squares=np.minimum(values.squares, variances * values.visits))
        if test.failed:
            message = f"The state is not Markov: {test.reason}. Put what is missing in --state to gain more."
            notes.append(Note("not_markov", message))
    if not values.actions_matter(training.logged):
        return _kept(training, values, *notes, NO_EVIDENCE)
    free = planning.choosable(training, counted, rewards)
    plan, loops = planning.planned(training, counted, partial(_supported_plan, training, rewards, free))
    learned = _learned(training, plan.probs, plan.values)
    return replace(learned, notes=notes + loops, iterations=plan.iterations)


def _discounted(counted: TabularMDP) -> TabularMDP:
    """A time limit is planned for as a random one of the same mean."""
    return replace(counted, gamma=discounts_to_plan_with(counted, planning.ALMOST_ONE)[-1], limit=None)


def _supported_plan(
    training: TrainingSet, rewards: ActionValues, free: Bools, counted: TabularMDP
) -> planning.Plan:
    """A state takes its newly supported probabilities only if they gain, so the iteration cannot cycle."""

    def acting(probs: Floats) -> Floats:
        return rewards.shares(training.softened(training.unsoftened(probs)))

    discounted, probs, seen = _discounted(counted), training.logged, set[int]()
    while True:
        values = planning.model_values(training, discounted, acting(probs), rewards)
        supported = values.supported(training.logged, free)
        gains = values.margins(acting(supported), acting(probs))[0][values.state] > values.rounding.max()
        # Rounding could still lead in a circle.
        if not gains.any() or (key := hash(probs.tobytes())) in seen:
            return planning.Plan(probs, acting(probs), values, len(seen) + 1)
        seen.add(key)
        probs = np.where(gains, supported, probs)


class ActionReturns:
    """The logging policy's every-visit q. A visit counts 1/b, which undoes whatever else the logger saw."""

    def __init__(self, targets: int = 0) -> None:
        self.returns = Outcomes()

    def update(self, episodes: Episodes) -> None:
        weights = 1 / np.maximum(episodes.behavior_probs.probabilities(), 1e-100)
        self.returns.add(episodes, episodes.returns, weights)

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.returns.merge(other.returns, recoding)


def gradual(training: TrainingSet) -> LearnedPolicy:
    """One step of supported improvement on Monte Carlo returns, which assumes nothing of the state.

    Where the state is not Markov only a short step is sure to gain, so several lengths are tried.
    """
    values, logged = (
        training.sums.returns.values(training.index).thinned(training.design_effects),
        training.logged,
    )
    change = values.supported(logged, training.choosable(values)) - logged
    if not (change.any() and values.actions_matter(logged)):
        return _kept(training, values, NO_EVIDENCE)
    if not (step := _step_length(training, change, values)):
        return _kept(training, values, NO_EVIDENCE)
    return _learned(training, logged + step * change, values)


def _step_length(training: TrainingSet, change: Floats, values: ActionValues) -> float:
    """The best share of the change by importance sampling on the learning episodes, or 0 if none gains."""
    log, options = training.sample.view.log, training.options
    plain = replace(training, options=replace(options, epsilon=0))
    tables = [policy_frame(plain, _learned(plain, plain.logged + step * change, values)) for step in STEPS]
    targets = [choose_table(log, load_policy(table)) for table in tables]
    tried = evaluate(log, targets, Settings(training.sample.gamma), Extras(keep=options.split.learning))
    judged = {
        step: tried.estimate(target, 0.9, BEHAVIOR)
        for target, step in enumerate(STEPS)
        if effective_size(tried.log.moments[target])[0] >= ENOUGH_EPISODES
    }
    if not any(difference.sign == "better" for difference in judged.values()):
        return 0.0
    gains = {step: difference.value or 0.0 for step, difference in judged.items()}
    best = max(gains, key=gains.__getitem__)
    # On a parabola, a gain that grew 1.6 times with the last doubling is as large after the next.
    if best == max(gains) < 1 and gains[best] >= 1.6 * gains.get(best / 2, np.inf):
        return min(2 * best, LONGEST_UNJUDGED)
    return best


def _kept(training: TrainingSet, values: ActionValues, *notes: Note) -> LearnedPolicy:
    return replace(_learned(training, training.logged, values), notes=notes)


def _learned(training: TrainingSet, probs: Floats, values: ActionValues) -> LearnedPolicy:
    """What `probs` explore already counts towards ε, so that rounds of logging do not pile it up."""
    changed = training.of_state(probs != training.logged) > 0
    return LearnedPolicy(
        training.playable(training.unsoftened(probs) * changed), values, training.unsoftened(training.logged)
    )
