"""Models on features, against true values.

    python benchmarks/features.py logged [--runs N] [PROBLEM ...]     doubly robust beside weighted
    python benchmarks/features.py fitted [--runs N] [PROBLEM ...]     the same with no logged probabilities
    python benchmarks/features.py price [--runs N]                    a continuous action
    python benchmarks/features.py scale [--rows N] [--target NAME]    time and memory

The settings of the models were chosen on the problems in TUNED. Those in FRESH were first run afterwards.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, softmax
from scipy.stats import norm

import mclog

ROWS, TRUTH_ROWS = 5_000, 500_000
# Fixed coefficients, so that each problem is the same in every run.
W = np.random.default_rng(0).normal(size=(4, 64, 100))


class Problem(NamedTuple):
    """`logger` and `target` map states to a probability for each action, and `means` to its mean reward.

    The last column of the states is a hidden one, which only `means` may read.
    """

    states: Callable
    means: Callable
    reward: Callable
    logger: Callable
    target: Callable


def normal(width):
    return lambda rng, n: rng.normal(size=(n, width + 1))


def linear(x, which, actions):
    """A score of unit variance for each action, from the first ten features."""
    return x[:, :10] @ W[which, :10, :actions] / 10**0.5


def greedy(scores, epsilon=0.0):
    return (1 - epsilon) * np.eye(scores.shape[1])[scores.argmax(axis=1)] + epsilon / scores.shape[1]


def uniform(actions):
    return lambda x: np.full((len(x), actions), 1 / actions)


def noisy(spread):
    return lambda rng, mean: rng.normal(mean, spread)


def click(rng, mean):
    return 1.0 * (rng.random(len(mean)) < mean)


def purchase(rng, mean):
    """One visit in ten buys, for a lognormal amount."""
    return click(rng, np.full(len(mean), 0.1)) * 10 * mean * rng.lognormal(-0.5, 1, len(mean))


def bumpy(x):
    return (2 * np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + np.abs(x[:, 3]) + x[:, 4])[:, None]


def friedman(x):
    u = expit(1.7 * x[:, :5])
    return (10 * np.sin(np.pi * u[:, 0] * u[:, 1]) + 20 * (u[:, 2] - 0.5) ** 2 + 10 * u[:, 3] + 5 * u[:, 4])[
        :, None
    ]


@cache
def digits():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return np.column_stack([images, labels]), np.array([images[labels == d].mean(axis=0) for d in range(10)])


def blurred_digits(rng, n):
    """Noise keeps an image that is drawn twice from repeating."""
    drawn = digits()[0][rng.integers(len(digits()[0]), size=n)]
    return drawn + np.append(np.ones(64), 0) * rng.normal(size=drawn.shape)


def likeness(x):
    centres = digits()[1]
    return x[:, :64] @ centres.T - (centres**2).sum(axis=1) / 2


TUNED = {
    "explained": Problem(
        normal(20),
        lambda x: bumpy(x) + 0.3 * linear(x, 0, 10),
        noisy(0.3),
        uniform(10),
        lambda x: greedy(linear(x, 0, 10) + linear(x, 1, 10)),
    ),
    "digits": Problem(
        blurred_digits,
        lambda x: np.eye(10)[x[:, -1].astype(int)],
        click,
        lambda x: softmax(likeness(x) / 400, axis=1),
        lambda x: greedy(likeness(x), 0.1),
    ),
    "rare-clicks": Problem(
        normal(20),
        lambda x: expit(-5.2 + x[:, :1] + 0.5 * linear(x, 0, 4)),
        click,
        lambda x: softmax(0.5 * linear(x, 1, 4), axis=1),
        lambda x: greedy(linear(x, 0, 4), 0.2),
    ),
    "skewed-revenue": Problem(
        normal(20),
        lambda x: np.exp(0.7 * x[:, :1] + 0.2 * linear(x, 0, 3)),
        purchase,
        lambda x: softmax(0.5 * linear(x, 1, 3), axis=1),
        lambda x: greedy(linear(x, 0, 3)),
    ),
    "100-actions": Problem(
        normal(20),
        lambda x: bumpy(x) + 0.2 * linear(x, 0, 100),
        noisy(0.5),
        uniform(100),
        lambda x: softmax(3 * linear(x, 0, 100), axis=1),
    ),
    "noise": Problem(
        normal(20),
        lambda x: np.full((len(x), 5), 3.0),
        noisy(1),
        lambda x: softmax(0.5 * linear(x, 1, 5), axis=1),
        lambda x: greedy(linear(x, 0, 5)),
    ),
    # In these four the action has no effect, and the logger reads what drives the reward.
    "confounded": Problem(
        normal(10),
        lambda x: (bumpy(x) + 2 * linear(x, 1, 1)).repeat(3, axis=1),
        noisy(1),
        lambda x: softmax(linear(x, 1, 3), axis=1),
        lambda x: np.eye(3)[np.zeros(len(x), int)],
    ),
    "threshold": Problem(
        normal(10),
        lambda x: (2 * x[:, :1] + x[:, 1:2]).repeat(2, axis=1),
        noisy(1),
        lambda x: greedy(x[:, :1] * [-1, 1], 0.2),
        lambda x: np.eye(2)[np.ones(len(x), int)],
    ),
    "wide": Problem(
        normal(50),
        lambda x: expit(x[:, :50] @ W[2, :50, :1] / 5).repeat(2, axis=1),
        click,
        lambda x: softmax(x[:, :50] @ (W[2, :50, :1] + W[3, :50, :1]) / 10 * [0, 1], axis=1),
        lambda x: np.eye(2)[np.ones(len(x), int)],
    ),
    "interactions": Problem(
        normal(15),
        lambda x: (x[:, :1] * x[:, 1:2] + np.cos(2 * x[:, 2:3]) + x[:, 3:4]).repeat(4, axis=1),
        noisy(1),
        lambda x: softmax(np.tanh(x[:, :1] * x[:, 1:2] + x[:, 3:4]) * np.linspace(-1, 1, 4), axis=1),
        lambda x: greedy(x[:, 4:5] * [-3, -2, -1, 0] + [0, 0, 0, 1]),
    ),
}
FRESH = {
    "friedman": Problem(
        normal(10),
        lambda x: friedman(x) + (x[:, 5:6] > 0) * np.arange(8) / 7,
        noisy(1),
        lambda x: softmax(0.1 * (friedman(x) - 14) * np.linspace(-1, 1, 8), axis=1),
        lambda x: greedy(x[:, 5:6] * np.arange(8), 0.1),
    ),
    "hidden-cause": Problem(
        normal(30),
        lambda x: expit(x[:, -1:] + x[:, :1] * x[:, 1:2] + 0.5 * linear(x, 2, 6)),
        click,
        lambda x: greedy(linear(x, 3, 6), 0.6),
        lambda x: softmax(2 * linear(x, 2, 6), axis=1),
    ),
    "ring": Problem(
        normal(8),
        lambda x: expit(np.hypot(x[:, :1], x[:, 1:2]) - 1 + 0.7 * np.maximum(x[:, 2:3], x[:, 3:4])).repeat(
            2, axis=1
        ),
        click,
        lambda x: softmax((np.hypot(x[:, :1], x[:, 1:2]) - 1.2 + (x[:, 2:3] > 0.5)) * [0, 1], axis=1),
        lambda x: np.tile([0.9, 0.1], (len(x), 1)),
    ),
    "soft-target": Problem(
        normal(12),
        lambda x: 0.5 * friedman(x) + x[:, 6:7] * [0, 1, -1] + [0, 0.5, 1],
        noisy(2),
        lambda x: softmax(0.2 * (friedman(x) - 14) * [-1, 0, 1], axis=1),
        lambda x: softmax(0.2 * (friedman(x) - 14) * [-1, 0, 1] + 0.3 * x[:, 6:7] * [0, 1, -1], axis=1),
    ),
}
PROBLEMS = TUNED | FRESH


def logged(problem, rows, seed):
    rng = np.random.default_rng(seed)
    x = problem.states(rng, rows)
    probs = problem.logger(x)
    taken = np.arange(rows), (probs.cumsum(axis=1) > rng.random((rows, 1))).argmax(axis=1)
    columns = {
        "action": taken[1],
        "reward": problem.reward(rng, problem.means(x)[taken]),
        "behavior_prob": probs[taken],
        "candidate": problem.target(x)[taken],
    }
    return pl.DataFrame({"state": x[:, :-1], **columns})


def truth(problem):
    """The target's value, and its difference from the logger's."""
    rng, sums = np.random.default_rng(2**32), []
    for _ in range(TRUTH_ROWS // ROWS):
        means = problem.means(x := problem.states(rng, ROWS))
        sums.append([(policy(x) * means).sum(axis=1).mean() for policy in (problem.target, problem.logger)])
    target, logger = np.mean(sums, axis=0)
    return target, round(target - logger, 12)


def holds(estimate, value):
    low, high = estimate.ci_low, estimate.ci_high
    return (low is None or low <= value) and (high is None or value <= high)


def trial(problem, seed, fitted):
    """Doubly robust, and weighted with the true probabilities. Odd seeds give the target as a column."""
    log, options = logged(problem, ROWS, seed), {"bandit": True, "tables": False}
    weighted = mclog.estimate(log, target="candidate", estimator="weighted", **options).target
    if fitted:
        log, options["estimate_behavior"] = log.drop("behavior_prob"), True
    else:
        options["estimator"] = "doubly_robust"
    target = "candidate" if seed % 2 else lambda states: problem.target(states["state"].to_numpy())
    return mclog.estimate(log, target=target, **options).target, weighted


def summary(name, trials, value, gain):
    """Widths are medians, as parts of weighted's, for the even runs and for the odd ones."""
    wrong = ["better"] * int(gain <= 0) + ["worse"] * int(gain >= 0)
    shares = np.mean([[holds(t, value), holds(t.difference, gain), t.verdict in wrong] for t, _ in trials], 0)
    widths = np.array([[x.width or np.inf for x in (t, t.difference, w, w.difference)] for t, w in trials])
    ratios = np.transpose([np.divide(*np.median(widths[odd::2], axis=0).reshape(2, 2)) for odd in (0, 1)])
    cells = [name, *(f"{share:.0%}" for share in shares), *(f"{a:.2f}, {b:.2f}" for a, b in ratios)]
    print("|", " | ".join(cells), "|", flush=True)


def price_trial(seed):
    """Revenue is 4 + 2x − (price − x)², logged prices are normal about x / 2, and the target asks x."""
    rng = np.random.default_rng(seed)
    x, jitter, noise = rng.normal(size=(3, ROWS))
    price = x / 2 + jitter
    columns = {"state": x, "action": price, "reward": 4 + 2 * x - (price - x) ** 2 + noise / 2}
    log = pl.DataFrame({**columns, "behavior_prob": norm.pdf(jitter), "target_action": x})
    options = {"bandit": True, "density": True, "bandwidth": 0.5, "tables": False}
    return [mclog.estimate(log, estimator=name, **options).target for name in ("doubly_robust", "weighted")]


def write_log(folder, rows):
    problem = TUNED["explained"]._replace(states=normal(50))
    for part in range(rows // 100_000):
        log = logged(problem, 100_000, part).cast({"state": pl.Array(pl.Float32, 50)})
        log = log.with_columns(pl.col("state").arr.to_struct([f"x{i}" for i in range(50)]))
        log.write_parquet(Path(folder, f"{part:03}.parquet"))


def scale(rows, target):
    """CPU time in all, and inside LightGBM's fits and predictions. Another process writes the log."""
    import lightgbm

    inside = []

    def timed(method):
        def run(*arguments, **keywords):
            start = time.thread_time()
            result = method(*arguments, **keywords)
            inside.append(time.thread_time() - start)
            return result

        return run

    model = lightgbm.LGBMRegressor
    model.fit, model.predict = timed(model.fit), timed(model.predict)
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_log, folder, rows).result()
        start = time.process_time()
        mclog.estimate(folder, bandit=True, target=target, estimator="doubly_robust")
        total = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{rows:,} rows: {total:.0f} CPU s, {total / sum(inside):.2f} times LightGBM's own; {peak:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["logged", "fitted", "price", "scale"])
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--target", default="always:3")
    given = parser.parse_intermixed_args()
    if given.study == "scale":
        return scale(given.rows, given.target)
    print("| problem | holds value | holds difference | false verdicts | width | of difference |")
    if given.study == "price":
        # The kernel's variance, h² / 5, is lost to the square.
        return summary("price", [price_trial(seed) for seed in range(given.runs)], 3.95, 1.2)
    for name in given.problems:
        trials = [trial(PROBLEMS[name], seed, given.study == "fitted") for seed in range(given.runs)]
        summary(name, trials, *truth(PROBLEMS[name]))


if __name__ == "__main__":
    main()
