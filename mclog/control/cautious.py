"""Improvement that changes an action only as far as the evidence supports."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mclog.compiled import Floats
from mclog.control.evidence import ActionValues, Outcomes
from mclog.control.planning import ALMOST_ONE, Plan, TrainingModel, model_sums
from mclog.control.policy import NO_EVIDENCE, LearnedPolicy, policy_frame
from mclog.control.training_set import TrainingSet
from mclog.diagnostics.markov import MarkovTest
from mclog.estimators.base import BEHAVIOR
from mclog.estimators.counted_model import TransitionCounts
from mclog.estimators.evaluate import evaluate
from mclog.estimators.model_based import markov_test
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings
from mclog.log.batch import Batch
from mclog.log.codes import Recoding
from mclog.log.episodes import Blank, Episodes
from mclog.log.sample import Sample
from mclog.mdp.planning import discounted_models
from mclog.policies.specs import choose_table
from mclog.policies.table import load_policy
from mclog.results.values import Note
from mclog.stats.moments import effective_size

# About so many of a log's rows are kept. They stand for a longer log if they visit a pair so often.
KEPT_ROWS, ENOUGH_VISITS = 1_000_000, 30
# The shares of the supported change that `gradual` tries.
STEPS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)
# A step is judged only if its weights leave so many episodes' worth of evidence.
ENOUGH_EPISODES = 30
# Any other leaves some of the logging policy's randomness, so that it cannot be caught in a loop.
LONGEST_UNJUDGED = 3 / 4


def auto(training: TrainingSet) -> LearnedPolicy:
    """`cautious`, or where the state fails the Markov test, `gradual`.

    One-step episodes need no model, so a logger that may have seen more than the state is not left to a test.
    """
    failure: list[Note] = []
    if training.sums["counts"].extremes.longest > 1 or not training.logged_varies.any():
        learned = cautious(training)
        if not (failure := [note for note in learned.notes if note.code == "not_markov"]):
            return replace(learned, method="cautious")
    if training.sample.behavior is None:
        message = "With no logged probabilities, no change can be checked. Use --estimate-behavior."
        learned = _kept(training, learned.values, replace(NO_EVIDENCE, message=message))
    else:
        learned = gradual(replace(training, sums={"returns": training.sample.reduce(ActionReturns)[0]}))
    return replace(learned, method="gradual", notes=[*failure, *learned.notes])


def cautious_sums(sample: Sample) -> dict[str, Blank]:
    return model_sums(sample) | {"kept": partial(KeptEpisodes, sample.view.rows)}


def cautious(training: TrainingSet) -> LearnedPolicy:
    """Policy iteration in the counted model, where each step makes only the changes that are supported."""
    counted, notes = TrainingModel.of(training), []
    discounted = discounted_models(counted.mdp, ALMOST_ONE)[-1]
    values = counted.values(discounted, counted.rewards.shares(training.logged))
    # In episodes of one step, only a logger that saw more than the state can show that to be too little.
    if training.sums["counts"].extremes.longest > 1 or training.logged_varies.any():
        test, variances = training.sums["kept"].markov_test(counted)
        if variances is not None:  # exact, where `values` has a bound
            values = replace(values, squares=np.minimum(values.squares, variances * values.visits))
        if test.failed:
            message = f"The state is not Markov: {test.reason}. Put what is missing in --state to gain more."
            notes.append(Note("not_markov", message))
    if not values.actions_matter(training.logged):
        return _kept(training, values, *notes, NO_EVIDENCE)
    learned = counted.planned(_supported_plan)
    return replace(learned, notes=[*notes, *learned.notes])


def _supported_plan(counted: TrainingModel) -> Plan:
    """A state takes its newly supported probabilities only if they gain, so the iteration cannot cycle."""
    training, discounted = counted.training, discounted_models(counted.mdp, ALMOST_ONE)[-1]

    def acting(probs: Floats) -> Floats:
        return counted.rewards.shares(training.softened(training.unsoftened(probs)))

    probs, seen = training.logged, set[int]()
    while True:
        values = counted.values(discounted, acting(probs))
        supported = values.supported(training.logged, counted.free)
        gains = values.margins(acting(supported), acting(probs))[0][values.state] > values.rounding.max()
        # Rounding could still lead in a circle.
        if not gains.any() or (key := hash(probs.tobytes())) in seen:
            return replace(_learned(training, probs, values), iterations=len(seen) + 1), acting(probs)
        seen.add(key)
        probs = np.where(gains, supported, probs)


class KeptEpisodes:
    """Episodes kept for the Markov test, which spares it a pass. Of a long log, one unit in `parts`."""

    def __init__(self, rows: int) -> None:
        self.parts, self.batches = 1 + rows // KEPT_ROWS, list[Batch]()

    def update(self, episodes: Episodes) -> None:
        if (kept := episodes.groups(self.parts) == 0).any():
            self.batches.append(episodes.batch.take(kept))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.batches += other.batches

    def markov_test(self, counted: TrainingModel) -> tuple[MarkovTest, Floats | None]:
        """With the variance of each pair's outcomes, if all the model's episodes were tested."""
        sample, index, mdp = counted.training.sample, counted.training.index, counted.mdp
        kept = SampleInMemory(**vars(sample), batches=self.batches)
        if self.parts > 1 and sum(batch.steps for batch in self.batches) >= ENOUGH_VISITS * len(index.order):
            (counts,) = kept.reduce(TransitionCounts)
            return markov_test(kept, index, counts.mdp(index, sample.gamma, mdp)), None
        test = markov_test(kept if self.parts == 1 else sample, index, mdp)
        return test, test.squares / mdp.visits.clip(1e-300)


@dataclass(frozen=True)
class SampleInMemory(Sample):
    batches: Sequence[Batch] = ()

    def reduce(self, *blanks: Blank) -> list[Any]:
        sums = self._accumulators(dict(enumerate(blanks)))()
        sums.codes = self.codes
        for batch in self.batches:
            sums.add(batch)
        return [sums[place] for place in range(len(blanks))]


class ActionReturns(Outcomes):
    """The logging policy's every-visit q. A visit counts 1/b, which undoes whatever else the logger saw."""

    def update(self, episodes: Episodes) -> None:
        self.add(episodes, episodes.returns, 1 / np.maximum(episodes.behavior_probs.probabilities(), 1e-100))


def gradual_sums(sample: Sample) -> dict[str, Blank]:
    return {"returns": ActionReturns}


def gradual(training: TrainingSet) -> LearnedPolicy:
    """One step of supported improvement on Monte Carlo returns, which assumes nothing of the state.

    Where the state is not Markov only a short step is sure to gain, so several lengths are tried.
    """
    values, logged = training.evidence(training.sums["returns"].cells), training.logged
    change = values.supported(logged, training.choosable(values)) - logged
    if change.any() and values.actions_matter(logged) and (step := _step_length(training, change, values)):
        return _learned(training, logged + step * change, values)
    return _kept(training, values, NO_EVIDENCE)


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
