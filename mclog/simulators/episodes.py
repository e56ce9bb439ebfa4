"""The loops that play episodes of a finite problem, and that learn from each as it ends."""

import math
from typing import NamedTuple

import numpy as np

from mclog.compiled import Floats, Ints, kernel, subroutine
from mclog.mdp.greedy import greedy_among

# How an agent learns, if it does.
NOTHING, ON_POLICY, OFF_POLICY = range(3)


class Lottery(NamedTuple):
    """Distributions over runs of items, drawn from in constant time by the guide-table method.

    `cumulative` sums up the probabilities within each run. A run of n items has n × `fineness` entries in
    `guide`, which cut [0, 1) evenly and name the item that each piece begins in.
    """

    offsets: Ints
    cumulative: Floats
    guide: Ints
    fineness: int


class Dynamics(NamedTuple):
    """A problem's arrays. `outcomes` has a run for each pair, and `start` one run of all the states."""

    first_pair: Ints
    outcomes: Lottery
    reward: Floats
    next_state: Ints
    start: Lottery
    time_limit: int
    exploring_starts: bool


class Agent(NamedTuple):
    """The policy in force, and what Monte Carlo control keeps for each pair. NaN marks a state it lacks."""

    policy: Floats
    learns: int
    epsilon: float
    gamma: float
    first_pair: Ints
    pair_state: Ints
    q: Floats
    visits: Ints
    # The return from each pair's first visit in the episode being learned from; otherwise NaN.
    pending: Floats
    log_c: Floats  # off policy, the logarithm of the sum of the weights


class StepArrays(NamedTuple):
    """Room for a batch of steps. `returns` has one entry for each of its finished episodes."""

    step: Ints
    pair: Ints
    next_state: Ints
    reward: Floats
    prob: Floats
    returns: Floats


@subroutine
def draw(lottery: Lottery, run: int, u: float) -> int:
    """The first item of a lottery's run whose cumulative probability exceeds u."""
    offsets, cumulative, guide, fineness = lottery
    low, high = offsets[run] * fineness, offsets[run + 1] * fineness
    item = guide[low + int(u * (high - low))]
    while cumulative[item] <= u:
        item += 1
    return item


@subroutine
def choose(policy: Floats, low: int, high: int, u: float) -> int:
    """Draw one of the pairs low … high − 1, and never one of probability 0."""
    chosen, below = low, 0.0
    for pair in range(low, high):
        chosen = pair if (below <= u) & (policy[pair] > 0) else chosen
        below += policy[pair]
    return chosen


@subroutine
def improve(agent: Agent, state: int) -> int:
    """Make the policy ε-greedy among the actions tried, and return the greedy pair."""
    low, high = agent.first_pair[state], agent.first_pair[state + 1]
    best, _ = greedy_among(agent.q, agent.visits, range(low, high))
    for pair in range(low, high):
        agent.policy[pair] = agent.epsilon / (high - low)
    agent.policy[best] += 1 - agent.epsilon
    return best


@subroutine
def learn_on_policy(agent: Agent, pairs: Ints, rewards: Floats, begin: int, end: int) -> None:
    """q(s, a) ← the mean of the returns from first visits to the pair (§5.3, §5.4)."""
    g = 0.0
    for t in range(end - 1, begin - 1, -1):
        g = rewards[t] + agent.gamma * g
        agent.pending[pairs[t]] = g
    for t in range(begin, end):
        pair = pairs[t]
        sample = agent.pending[pair]
        if not np.isnan(sample):
            agent.pending[pair] = np.nan
            agent.visits[pair] += 1
            mean = agent.q[pair] if agent.visits[pair] > 1 else 0.0
            agent.q[pair] = mean + (sample - mean) / agent.visits[pair]
            improve(agent, agent.pair_state[pair])


@subroutine
def weighted_update(q: Floats, log_c: Floats, visits: Ints, pair: int, g: float, log_w: float) -> None:
    """C ← C + W, and q ← q + (W / C)(G − q) (§5.7). A product of 1/b soon overflows, hence the logarithms."""
    mean = q[pair] if visits[pair] else 0.0
    visits[pair] += 1
    log_c[pair] = np.logaddexp(log_c[pair], log_w)
    q[pair] = mean + math.exp(log_w - log_c[pair]) * (g - mean)


@subroutine
def learn_off_policy(agent: Agent, pairs: Ints, rewards: Floats, probs: Floats, begin: int, end: int) -> None:
    """From the last step back to one that is not greedy."""
    g, log_w = 0.0, 0.0
    for t in range(end - 1, begin - 1, -1):
        g, pair = rewards[t] + agent.gamma * g, pairs[t]
        weighted_update(agent.q, agent.log_c, agent.visits, pair, g, log_w)
        if improve(agent, agent.pair_state[pair]) != pair:
            break
        log_w -= math.log(probs[t])


@kernel
def play(
    world: Dynamics, agent: Agent, out: StepArrays, row: int, episodes: int, rng: np.random.Generator
) -> tuple[int, int, int]:
    """Fill `out` with up to `episodes` episodes, the first of which already has `row` steps there.

    Returns the finished episodes, their rows, and a state that the policy lacks, or −1. Where fewer episodes
    were finished than asked for, the remaining rows hold the head of the next.
    """
    # Unpacked here, since numba counts references to arrays taken from a tuple inside a loop.
    first_pair, outcomes, reward, next_state, start, time_limit, exploring_starts = world
    steps, pairs, next_states, rewards, probs, returns = out
    policy, terminal, room = agent.policy, len(first_pair) - 1, len(steps)
    state = next_states[row - 1] if row else terminal
    begin = 0
    for episode in range(episodes):
        if row == room:
            return episode, begin, -1
        if row == begin:
            state = draw(start, 0, rng.random())
        while state != terminal and row - begin < time_limit:
            if row == room:
                return episode, begin, -1
            low, high = first_pair[state], first_pair[state + 1]
            if exploring_starts and row == begin:
                pair = low + int(rng.random() * (high - low))
                prob = 1 / (high - low)
            else:
                pair = choose(policy, low, high, rng.random())
                prob = policy[pair]
                if np.isnan(prob):
                    return episode, begin, state
            outcome = draw(outcomes, pair, rng.random())
            state = next_state[outcome]
            steps[row], pairs[row], next_states[row] = row - begin, pair, state
            rewards[row], probs[row] = reward[outcome], prob
            row += 1
        if agent.learns == ON_POLICY:
            learn_on_policy(agent, pairs, rewards, begin, row)
        elif agent.learns == OFF_POLICY:
            learn_off_policy(agent, pairs, rewards, probs, begin, row)
        g = 0.0
        for t in range(row - 1, begin - 1, -1):
            g = rewards[t] + agent.gamma * g
        returns[episode] = g
        begin = row
    return episodes, begin, -1
