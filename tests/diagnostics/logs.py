"""Seeded logs whose probabilities are true, and ways to spoil them.

`python tests/diagnostics/logs.py 500` counts the alarms on 500 logs of each kind.
"""

import sys

import numpy as np
import polars as pl

import mclog


def drawn(rng, states, chances, target=None):
    """A row for each state, acting by that row of `chances`, in episodes of about four steps."""
    rows = np.arange(len(chances))
    actions = np.minimum(
        (rng.random(len(rows))[:, None] > chances.cumsum(axis=1)).sum(axis=1), chances.shape[1] - 1
    )
    columns = {
        "episode": np.cumsum(rng.random(len(rows)) < 0.25),
        "state": states,
        "action": actions,
        "reward": rng.normal(size=len(rows)),
        "behavior_prob": chances[rows, actions],
    }
    return pl.DataFrame(columns if target is None else columns | {"target_prob": target[rows, actions]})


def softmax(scores):
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def tabular(rng, rows=2000, states=None, actions=None, spread=1.0):
    states, actions = states or int(rng.choice([1, 5, 50, 400])), actions or int(rng.choice([2, 3, 8]))
    visited = rng.integers(states, size=rows)
    behavior, target = (rng.dirichlet(np.full(actions, a), states)[visited] for a in (spread, 1.0))
    return drawn(rng, visited, behavior, target)


def tiny(rng):
    return tabular(rng, int(rng.integers(1, 40)), int(rng.integers(1, 4)))


def heavy_tailed(rng):
    return tabular(rng, spread=0.15)


def many_actions(rng):
    chances = 1 / np.arange(1, 1001) ** rng.uniform(0, 2)
    return drawn(rng, rng.integers(200, size=1000), np.tile(chances / chances.sum(), (1000, 1)))


def drifting(rng):
    states = rng.integers(10, size=2000)
    scores = rng.normal(size=(10, 3))[states] + np.cumsum(rng.normal(size=(2000, 3)) * 0.1, axis=0)
    return drawn(rng, states, softmax(scores), np.full((2000, 3), 1 / 3))


def learner(rng):
    """It learns from its own log, which is stored newest first as often as not."""
    learn = str(rng.choice(["epsilon-greedy", "exploring-starts"]))
    log = mclog.simulate("blackjack", episodes=1500, learn=learn, seed=int(rng.integers(2**31))).log
    return log.sort("episode", "step", descending=[bool(rng.integers(2)), False])


def rounded(rng):
    """To two or three decimals, or to half precision. Only the last can round a taken action to 0."""
    log, chances = tabular(rng, spread=5.0), pl.col("behavior_prob", "target_prob")
    way = rng.integers(3)
    log = log.with_columns(chances.cast(pl.Float16).cast(pl.Float64) if way == 2 else chances.round(2 + way))
    return log.with_columns(pl.col("behavior_prob").clip(0.001))


def hidden_context(rng):
    states, hidden = rng.integers(5, size=2000), rng.integers(3, size=2000)
    return drawn(rng, states, rng.dirichlet(np.full(3, 0.5), (5, 3))[states, hidden])


def masked(rng):
    """Which actions are on offer is not in the state. At times there is only one."""
    offered = rng.random((2000, 6)) < 0.4
    offered[np.arange(2000), rng.integers(6, size=2000)] = True
    return drawn(rng, rng.integers(3, size=2000), offered / offered.sum(axis=1, keepdims=True))


def continuous(rng):
    states = rng.normal(size=(2000, 3))
    return drawn(rng, states, softmax(states @ rng.normal(size=(3, int(rng.integers(2, 5))))))


def sampled_by_outcome(rng):
    """Rewards follow the actions, and one in ten of the episodes that earn little is kept."""
    log = tabular(rng, 10_000, 5).with_columns(reward=(pl.col("action") == 0).cast(float))
    rich = pl.col("reward").mean().over("episode") > 0.6
    kept = pl.lit(rng.random(len(log) + 1)[log["episode"]] < 0.1)
    return log.with_columns(sample_weight=pl.when(rich).then(1).otherwise(10)).filter(rich | kept)


def sticky_users(rng):
    """Each user is put in one arm for good, and a few come very often. An arm is an action, or a model."""
    users, share = int(rng.choice([20, 200])), rng.choice([0.05, 0.5, 0.9])
    user = (
        np.minimum(rng.zipf(1.2, 4000), 10**6) % users if rng.integers(2) else rng.integers(users, size=4000)
    )
    arm = (rng.random(users) < share)[user]
    action = arm + 2 * rng.integers(rng.choice([1, 30]), size=4000)
    columns = {"episode": range(4000), "user": user, "action": action, "reward": rng.normal(size=4000)}
    return pl.DataFrame(
        columns | {"behavior_prob": np.where(arm, share, 1 - share), "target_prob": 1.0 * arm}
    )


def epsilon_greedy(rng, rows, epsilon, target, actions=7):
    """One step an episode. The target is ε-greedy too."""
    states = rng.integers(10, size=rows)
    greedy = np.arange(actions) == (states % actions)[:, None]
    chances = (e / actions + (1 - e) * greedy for e in (epsilon, target))
    return drawn(rng, states, *chances).with_columns(episode=pl.int_range(rows))


SOUND = [
    tabular,
    tiny,
    heavy_tailed,
    many_actions,
    drifting,
    learner,
    rounded,
    hidden_context,
    masked,
    continuous,
    sampled_by_outcome,
    sticky_users,
]


def shifted(log, by=1):
    return log.with_columns(behavior_prob=np.roll(log["behavior_prob"].to_numpy(), by))


def alarms(kind, count):
    return sum(not mclog.check(kind(np.random.default_rng(seed))).trusted for seed in range(count))


if __name__ == "__main__":
    for kind in SOUND:
        print(kind.__name__, alarms(kind, int(sys.argv[1])), flush=True)
