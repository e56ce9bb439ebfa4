"""The manual's own estimator works wherever a built-in one does."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import mclog

MANUAL = (Path(__file__).parents[2] / "docs" / "estimators.md").read_text("utf-8")


@pytest.fixture
def capped():
    namespace = {"__name__": "notebook"}
    exec(re.search(r"```python\n([^`]*class Capped:.*?)\n\n\nprint", MANUAL, re.S)[1], namespace)
    return namespace["Capped"]()


def shuffled_log():
    """Episodes of four steps, and the capped estimates of two targets, worked out apart."""
    random = np.random.default_rng(0)
    heads, reward = random.random((300, 4)) < 0.5, random.normal(size=(300, 4))
    targets = {name: np.where(heads, p, 1 - p) for name, p in (("a", 0.9), ("b", 0.2))}
    weights = {name: np.minimum((probs / 0.5).prod(axis=1), 5) for name, probs in targets.items()}
    episode, step = np.indices(heads.shape)
    columns = {"episode": episode, "step": step, "reward": reward, **targets}
    log = pl.DataFrame({name: values.ravel() for name, values in columns.items()})
    values = {name: np.average(reward.sum(axis=1), weights=w) for name, w in weights.items()}
    return log.with_columns(behavior_prob=0.5).sample(fraction=1, shuffle=True, seed=0), values


def assert_scores(estimator, **keywords):
    log, values = shuffled_log()
    target = mclog.estimate(log, target="a", estimator=[estimator, "ordinary"], **keywords).target
    assert (target.estimator, target.value) == ("capped", pytest.approx(values["a"]))
    assert target.ci_low < target.value < target.ci_high
    assert target.estimates["weighted"] != pytest.approx(target.value)
    compared = mclog.compare(log, target=["a", "b"], estimator=estimator, **keywords)
    assert {target.name: target.value for target in compared.targets} == pytest.approx(values)


def test_it_scores_a_shuffled_log(capped, tiny_batches):
    assert_scores(capped)


def test_it_runs_on_dask(capped):
    from dask.distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": None, "processes": True}
    with Client(n_workers=1, threads_per_worker=1, **local) as client:
        assert_scores(capped, scheduler=client)


def test_it_may_read_columns_and_states():
    class Sums:
        columns = ("state", "bonus")

        def __init__(self, targets):
            self.total = 0.0

        def update(self, episodes):
            self.total += episodes.column("bonus")[episodes.states == 0].sum()

        def merge(self, other, recoding):
            raise AssertionError("so small a log is one task")

    class Bonus(mclog.Fit):
        name, accumulator = "bonus", Sums

        def fit(self, sums, log):
            self.value = lambda target: sums.total
            return self

    columns = {"state": ["x", "y", "x"], "Bonus": [1.0, 2.0, 4.0], "reward": [0.0, 1.0, 0.0]}
    log = pl.DataFrame(columns).with_columns(behavior_prob=0.5, target_prob=0.5)
    assert mclog.estimate(log, bandit=True, estimator=Bonus(), tables=False).target.value == 5


def test_it_may_not_take_a_built_in_name(capped):
    capped.name = "weighted"
    with pytest.raises(mclog.UsageError, match="another estimator named 'weighted'"):
        mclog.estimate(shuffled_log()[0], target="a", estimator=capped)
