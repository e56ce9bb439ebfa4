"""The draw of episodes, the encoding of features, and the fits."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from sklearn.neighbors import KNeighborsRegressor

from mclog.features.encoding import Encoder
from mclog.features.learners import FOLDS, Learner, groups_of_rows
from mclog.features.training import training_episodes
from mclog.log.layout import Needs
from mclog.log.log import open_log
from mclog.log.sample import Sample


def drawn(source, seed=0):
    with open_log(source, {}) as log:
        return training_episodes(Sample(log.view(Needs(features=True)), seed=seed), 100)


def test_the_draw_is_whole_episodes_whatever_the_order_and_the_split(tmp_path, monkeypatch):
    rows = np.arange(3000)
    log = pl.DataFrame({"episode": rows // 3, "step": rows % 3, "state": rows / 7, "reward": 1.0})
    log = log.with_columns(user=pl.col("episode") % 50)
    whole = drawn(log)
    assert whole.batch.lengths.tolist() == [3] * 34
    assert whole.batch.ids.max() > 900
    assert not drawn(log, seed=1).batch.ids.equals(whole.batch.ids)
    folds = pl.DataFrame({"unit": whole.batch.frame["unit"], "fold": groups_of_rows(whole) % FOLDS})
    assert folds.n_unique() == folds["unit"].n_unique()

    monkeypatch.setattr("mclog.log.passes.FEWEST_ROWS", 1)
    monkeypatch.setattr("mclog.log.passes.TASK_ROWS", (500, 500))
    for name, frame in {"split": log, "shuffled": log.sample(fraction=1, shuffle=True, seed=1)}.items():
        (tmp_path / name).mkdir()
        for place, part in enumerate(frame.iter_slices(700)):
            part.write_parquet(tmp_path / name / f"{place}.parquet")
        assert drawn(tmp_path / name).batch.features.equals(whole.batch.features)


def test_every_kind_of_column_is_encoded():
    frame = pl.DataFrame(
        {
            "x": [1.0, None, np.inf, 3.0],
            "city": ["b", "a", "a", "b"],
            "obs": [[1, 2], [3], None, [5, 6]],
            "day": [date(1970, 1, 3)] * 4,
            "member": [True, False, None, True],
        }
    )
    encoder, nan = Encoder(frame), np.nan
    assert encoder.names == ["x", "city", "obs[0]", "obs[1]", "day", "member"]
    expected = [[1, 1, 1, 2, 2, 1], [nan, 0, 3, nan, 2, 0], [nan, 0, nan, nan, 2, nan], [3, 1, 5, 6, 2, 1]]
    np.testing.assert_array_equal(encoder.matrix(frame), expected)
    later = frame[1].with_columns(city=pl.lit("new"))
    np.testing.assert_array_equal(encoder.matrix(later), [[nan, nan, 3, nan, 2, 0]])
    assert np.isfinite(plain := encoder.plain(encoder.matrix(frame))).all()
    assert plain[:, 0].tolist() == [-1, 0, 0, 1]
    assert plain[:, -2:].tolist() == [[0, 1], [1, 0], [1, 0], [0, 1]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("estimator", [None, KNeighborsRegressor(1)])
def test_a_fit_finds_the_signal_but_cannot_recall_a_row(estimator):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"x": rng.normal(size=1000), "city": rng.choice(["a", "b"], 1000)})
    signal, noise = 5.0 * (frame["city"] == "a").to_numpy(), rng.normal(size=1000)
    encoder, groups = Encoder(frame), np.arange(1000) % 40
    matrix = encoder.matrix(frame)
    fitted = Learner(estimator, 0).cross_fit(encoder, matrix, signal + noise, np.ones(1000), groups)
    predicted = fitted.predict(matrix, groups)
    assert np.corrcoef(predicted, signal)[0, 1] > 0.9
    assert abs(np.corrcoef(predicted - signal, noise)[0, 1]) < 0.15
