"""Monte Carlo control from a log: greedy improvement, policy iteration and off-policy control."""

from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from mclog.compiled import Floats, Ints, kernel
from mclog.control.policy import LearnedPolicy, policy_frame
from mclog.control.training_set import TrainingSet
from mclog.estimators.value_tables import Visits
from mclog.log.episodes import Blank, Episodes
from mclog.log.sample import Sample
from mclog.mdp.greedy import TIE, greedy_among
from mclog.policies.targets import PolicyTable
from mclog.results.values import Note
from mclog.simulators.episodes import weighted_update
from mclog.stats.growth import grown

MOST_ITERATIONS = 100


def visit_sums(sample: Sample) -> dict[str, Blank]:
    """For first-visit q(s, a), of the sample's target, or with none of the logging policy."""
    return {"visits": partial(Visits, off_policy=bool(sample.targets), states=False)}


def _greedy_probs(training: TrainingSet, q: Floats, visits: Floats | Ints) -> Floats:
    return training.greedy(np.where(visits >= training.options.min_visits, q, np.nan), visits)


def greedy(training: TrainingSet, visits: Visits | None = None) -> LearnedPolicy:
    """π′(s) = argmaxₐ q(s, a), by the `visits` of a later pass or else by those of the first."""
    sums, order = (visits or training.sums["visits"]).pairs, training.index.order
    assert sums is not None
    values, counts = training.evidence(sums.cells), grown(sums.cells, len(order))["visits"][order]
    return LearnedPolicy(_greedy_probs(training, values.q, counts), values, training.frequencies)


def iterate(training: TrainingSet) -> LearnedPolicy:
    """Evaluate the policy that would be written, improve it, and repeat."""
    learned, seen = greedy(training), {}
    for iteration in range(1, MOST_ITERATIONS):
        seen[_digest(learned)] = iteration
        target = PolicyTable("the policy", policy_frame(training, learned))
        sample = replace(training.sample, targets=[target])
        better = greedy(training, *sample.reduce(*visit_sums(sample).values()))
        # Where no logged episode follows the policy to its end, there is no reason to change it.
        informed = training.of_state(better.probs) > 0
        probs = np.where(informed, better.probs, learned.probs)
        learned = replace(better, probs=probs, iterations=iteration + 1)
        if (earlier := seen.get(_digest(learned))) == iteration:
            return learned
        if earlier is not None:
            message = f"Policy iteration stopped on a cycle of {iteration + 1 - earlier} policies."
            return replace(learned, notes=[Note("cycle", f"{message} This is one of them.")])
    message = (
        f"Policy iteration was still changing after {MOST_ITERATIONS} rounds, and gives its last policy."
    )
    return replace(learned, notes=[Note("not_converged", message)])


def _digest(learned: LearnedPolicy) -> bytes:
    return blake2b(learned.probs.tobytes()).digest()


class Control(NamedTuple):
    """What off-policy control keeps. State s may take the pairs menu[firsts[s] : firsts[s + 1]]."""

    pair_state: Ints
    menu: Ints
    firsts: Ints
    q: Floats
    log_c: Floats
    updates: Ints
    best: Ints  # each state's greedy pair, or −1
    highest: Floats  # and its highest q


@kernel
def learn_backwards(
    control: Control, pairs: Ints, returns: Floats, log_b: Floats, log_sampled: Floats, offsets: Ints
) -> None:
    """From each episode's last step back to one that is not greedy. W starts at its sample weight."""
    pair_state, menu, firsts, q, log_c, updates, best, highest = control
    for episode in range(len(offsets) - 1):
        log_w = log_sampled[episode]
        for t in range(offsets[episode + 1] - 1, offsets[episode] - 1, -1):
            pair, state = pairs[t], pair_state[pairs[t]]
            before = q[pair] if updates[pair] else -np.inf
            weighted_update(q, log_c, updates, pair, returns[t], log_w)
            if max(before, q[pair]) >= highest[state] - TIE:
                best[state], highest[state] = greedy_among(
                    q, updates, menu[firsts[state] : firsts[state + 1]]
                )
            if pair != best[state]:
                break
            log_w -= log_b[t]


def control(training: TrainingSet) -> LearnedPolicy:
    """Off-policy Monte Carlo control with weighted importance sampling."""
    index, menu = training.index, np.flatnonzero(training.available)
    states, pairs, places = len(index.ranks), len(index.order), index.places
    kept = Control(
        pair_state=index.state,
        menu=menu,
        firsts=index.state[menu].searchsorted(np.arange(states + 1)),
        q=np.full(pairs, np.nan),
        log_c=np.full(pairs, -np.inf),
        updates=np.zeros(pairs, np.int64),
        best=np.full(states, -1),
        highest=np.full(states, -np.inf),
    )

    def learn(episodes: Episodes) -> None:
        log_b, weights = np.array(episodes.behavior_probs.logarithms()), episodes.sample_weight
        log_sampled = np.zeros(len(episodes)) if weights is None else np.log(weights)
        taken = places[training.sample.codes.pairs_of(episodes.batch)]
        learn_backwards(kept, taken, episodes.returns, log_b, log_sampled, episodes.offsets)

    # Each episode's updates depend on those before it, so the log is taken in order.
    training.sample.each(learn)
    # The loop keeps no account of its errors, so the margins are those of the logging policy's q.
    return replace(greedy(training), probs=_greedy_probs(training, kept.q, kept.updates))
