"""Chapter 5 as slow loops over exact fractions, and random logs to try them on."""

from collections import defaultdict
from fractions import Fraction

import numpy as np
import polars as pl


def random_log(seed, episodes=40, states=5, actions=3, longest=8, deterministic=False):
    rng = np.random.default_rng(seed)
    behavior = rng.dirichlet(np.full(actions, 3.0), states)
    target = rng.dirichlet(np.ones(actions), states)
    if deterministic:
        target = np.eye(actions)[target.argmax(axis=1)]
    lengths = rng.integers(1, longest + 1, episodes)
    state = rng.integers(states, size=lengths.sum())
    action = (rng.random(len(state))[:, None] > behavior.cumsum(axis=1)[state, :-1]).sum(axis=1)
    return pl.DataFrame(
        {
            "episode": np.repeat(np.arange(episodes), lengths),
            "step": np.concatenate([np.arange(length) for length in lengths]),
            "state": state,
            "action": action,
            "reward": rng.normal(size=len(state)) + 0.3 * action,
            "behavior_prob": behavior[state, action],
            "target_prob": target[state, action],
        }
    )


def episodes_of(log):
    return [rows.to_dicts() for rows in log.sort("episode", "step").partition_by("episode")]


def samples(log, gamma=1.0, every=False):
    """(w, G) for the policy, for each state and for each pair, and each episode's per-decision return."""
    gamma, policy, by_state, by_pair, per_decision = (
        Fraction(gamma),
        [],
        defaultdict(list),
        defaultdict(list),
        [],
    )
    for rows in episodes_of(log):
        g, w, weighted_return = Fraction(0), Fraction(1), Fraction(0)
        for t in reversed(range(len(rows))):
            row, earlier = rows[t], [] if every else rows[:t]
            ratio = Fraction(row["target_prob"]) / Fraction(row["behavior_prob"])
            g = Fraction(row["reward"]) + gamma * g
            if all((e["state"], e["action"]) != (row["state"], row["action"]) for e in earlier):
                by_pair[row["state"], row["action"]].append((w, g))
            w *= ratio
            if all(e["state"] != row["state"] for e in earlier):
                by_state[row["state"],].append((w, g))
            weighted_return = ratio * (Fraction(row["reward"]) + gamma * weighted_return)
        policy.append((w, g))
        per_decision.append(weighted_return)
    return policy, by_state, by_pair, per_decision


def with_baseline(log, gamma=1.0):
    """`per_decision_baseline`, for episodes that vary in length and have no time limit."""
    gamma, episodes = Fraction(gamma), []
    for rows in episodes_of(log):
        rewards, steps, w = [gamma**t * Fraction(row["reward"]) for t, row in enumerate(rows)], [], 1
        for t, row in enumerate(rows):
            before, w = w, w * Fraction(row["target_prob"]) / Fraction(row["behavior_prob"])
            steps.append((w - before, sum(rewards[t:]), sum(gamma**k for k in range(t)), gamma**t))
        episodes.append(steps)
    steps = [step for episode in episodes for step in episode]
    a = sum(episode[0][1] for episode in episodes) / len(episodes)
    b = sum(a - g for _, g, _, _ in steps) / sum(h for _, _, h, _ in steps)
    gain = sum(change * (g - a + b * h) for change, g, h, _ in steps)
    return float(a + gain / (len(episodes) + sum(change * discount for change, _, _, discount in steps)))


def estimates(pairs):
    n, total, product = len(pairs), sum(w for w, _ in pairs), sum(w * g for w, g in pairs)
    return {
        "visits": n,
        "mean_return": float(sum(g for _, g in pairs) / n),
        "ordinary": float(product / n),
        "weighted": float(product / total) if total else None,
        "ess": float(total**2 / sum(w * w for w, _ in pairs)) if total else 0.0,
    }


def best_action(values, visits):
    """Of {action: value}: within 1e-9 the one with more visits, then the smaller."""
    tied = [action for action, value in values.items() if value >= max(values.values()) - 1e-9]
    return min(tied, key=lambda action: (-visits[action], action), default=None)


def control(log, gamma=1.0):
    """The greedy action of each state after §5.7's algorithm."""
    q, c, updates = (defaultdict(lambda: defaultdict(Fraction)) for _ in range(3))
    for rows in episodes_of(log):
        g, w = 0.0, Fraction(1)
        for row in reversed(rows):
            s, a = row["state"], row["action"]
            g = gamma * g + row["reward"]
            c[s][a] += w
            updates[s][a] += 1
            q[s][a] += float(w / c[s][a]) * (g - q[s][a])
            if a != best_action(q[s], updates[s]):
                break
            w /= Fraction(row["behavior_prob"])
    return {s: best_action(q[s], updates[s]) for s in q}
