"""Monte Carlo control from a log: greedy improvement, policy iteration and off-policy control."""

import math
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import count
from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Floats, Ints, kernel
from mclog.control.evidence import ActionValues
from mclog.control.policy import policy_frame
from mclog.control.training_set import LearnedPolicy, TrainingSet
from mclog.estimators.value_tables import Visits
from mclog.log.batch import Batch
from mclog.log.codes import CodedBatch
from mclog.log.sample import passing
from mclog.mdp.greedy import TIE, greedy_among
from mclog.policies.table import PolicyTable
from mclog.policies.targets import TableTarget
from mclog.results.values import Note
from mclog.stats.growth import grown
from mclog.stats.weights import discounted_returns

MOST_ITERATIONS = 100


def action_values(targets: int) -> Visits:
    """The sums for first-visit q(s, a), of the first target or with none of the logging policy."""
    return Visits(off_policy=bool(targets), states=False)


def _greedy_by(training: TrainingSet, visits: Visits) -> LearnedPolicy:
    assert visits.pairs is not None
    cells = grown(visits.pairs.cells, len(training.counts))[training.index.order]
    values = ActionValues.of(training.index.state, cells).thinned(training.design_effects)
    return LearnedPolicy(_greedy_probs(training, values.q, cells["visits"]), values)


def _greedy_probs(training: TrainingSet, q: Floats, visits: Floats | Ints) -> Floats:
    return training.greedy(np.where(visits >= training.options.min_visits, q, np.nan), visits)


def greedy(training: TrainingSet) -> LearnedPolicy:
    """π′(s) = argmaxₐ q(s, a)."""
    return _greedy_by(training, training.sums)


def iterate(training: TrainingSet) -> LearnedPolicy:
    """Evaluate the policy that would be written, improve it, and repeat."""
    learned, seen = greedy(training), {}
    for iteration in count(1):
        seen[_digest(learned)] = iteration
        target = TableTarget("the policy", PolicyTable("the policy", policy_frame(training, learned)))
        better = _greedy_by(
            training, *replace(training.sample, targets=[target]).reduce(partial(action_values, 1))
        )
        # Where no logged episode follows the policy to its end, there is no reason to change it.
        informed = training.of_state(better.probs) > 0
        probs = np.where(informed, better.probs, learned.probs)
        learned = replace(better, probs=probs, iterations=iteration + 1)
        if (earlier := seen.get(_digest(learned))) == iteration:
            return learned
        if earlier is not None:
            message = f"Policy iteration stopped on a cycle of {iteration + 1 - earlier} policies."
            return replace(learned, notes=[Note("cycle", f"{message} This is one of them.")])
        if learned.iterations == MOST_ITERATIONS:
            break
    message = (
        f"Policy iteration was still changing after {MOST_ITERATIONS} rounds, and gives its last policy."
    )
    return replace(learned, notes=[Note("not_converged", message)])


def _digest(learned: LearnedPolicy) -> bytes:
    return blake2b(learned.probs.tobytes()).digest()


class Control(NamedTuple):
    """By pair: q, log C and the number of updates. By state: the greedy pair, or −1, and the highest q.

    W and C are held as logarithms, since a product of 1/b soon overflows.
    """

    q: Floats
    log_c: Floats
    updates: Ints
    best: Ints
    highest: Floats

    @classmethod
    def blank(cls, states: int, pairs: int) -> "Control":
        by_pair = np.full(pairs, np.nan), np.full(pairs, -np.inf), np.zeros(pairs, np.int64)
        return cls(*by_pair, np.full(states, -1), np.full(states, -np.inf))


@kernel
def learn_backwards(
    control: Control,
    menu: Ints,
    spans: Ints,
    states: Ints,
    pairs: Ints,
    returns: Floats,
    log_b: Floats,
    log_sampled: Floats,
    offsets: Ints,
) -> None:
    """State s has the pairs menu[spans[s, 0] : spans[s, 1]], in the order of their actions.

    W starts at the episode's sample weight.
    """
    q, log_c, updates, best, highest = control
    for episode in range(len(offsets) - 1):
        log_w = log_sampled[episode]
        for t in range(offsets[episode + 1] - 1, offsets[episode] - 1, -1):
            state, pair = states[t], pairs[t]
            before = q[pair] if updates[pair] else -math.inf
            log_c[pair] = np.logaddexp(log_c[pair], log_w)
            mean = q[pair] if updates[pair] else 0.0
            q[pair] = mean + math.exp(log_w - log_c[pair]) * (returns[t] - mean)
            updates[pair] += 1
            if max(before, q[pair]) >= highest[state] - TIE:
                best[state], highest[state] = greedy_among(
                    q, updates, menu[spans[state, 0] : spans[state, 1]]
                )
            if pair != best[state]:
                break
            log_w -= log_b[t]


class _Controller:
    """Each episode's updates depend on those before it, so one of these takes the whole log, in order."""

    def __init__(self, training: TrainingSet) -> None:
        assert training.sample.behavior is not None
        self.training, self.read_behavior = training, training.sample.behavior.reader()
        self.control = Control.blank(len(training.index.ranks), len(training.counts))
        index, available = training.index, training.available
        self.menu = index.order[available]
        self.spans = index.state[available].searchsorted(np.column_stack([index.ranks, index.ranks + 1]))

    def add(self, batch: Batch) -> None:
        training = self.training
        if len(batch := passing(batch, training.sample.filters)):
            coded = CodedBatch(batch, training.sample.codes)
            returns = discounted_returns(batch.reward, batch.offsets, training.sample.gamma)
            steps = coded.states, coded.pairs, returns, np.array(self.read_behavior(coded).logarithms())
            sampled = np.zeros(len(batch)) if batch.sample_weight is None else np.log(batch.sample_weight)
            learn_backwards(self.control, self.menu, self.spans, *steps, sampled, batch.offsets)

    def merge(self, other: Self) -> None:
        raise TypeError("control cannot be split into parts")


def control(training: TrainingSet) -> LearnedPolicy:
    """Off-policy Monte Carlo control with weighted importance sampling."""
    state = training.sample.view.reduce(partial(_Controller, training), sequential=True).summary.control
    probs = _greedy_probs(training, state.q[training.index.order], state.updates[training.index.order])
    # The loop keeps no account of its errors, so the margins are those of the logging policy's q.
    return replace(greedy(training), probs=probs)
