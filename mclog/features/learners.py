"""Fitting a regressor or a classifier, so that no episode is predicted by a model that has seen its unit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from mclog.compiled import Bools, Floats, Ints
from mclog.errors import UsageError, import_extra
from mclog.features.encoding import Encoder
from mclog.log.episodes import Episodes
from mclog.log.sample import Sample
from mclog.log.workers import Threads, stop_if_cancelled

# One part in PARTS of each fold is kept from the trees, and tells when to stop adding them.
FOLDS, PARTS = 5, 8
# One thread to a model gives the same digits on any machine. The folds are fitted side by side.
_TREES = {
    "n_estimators": 500,
    "learning_rate": 0.1,
    "num_leaves": 15,
    "reg_lambda": 1.0,
    "max_bin": 63,
    "n_jobs": 1,
    "force_col_wise": True,
    "verbose": -1,
}
_PATIENCE = 10
# A linear fit needs few rows, and the plain form of many would take much memory.
_LINEAR_ROWS = 20_000


def groups_of_rows(episodes: Episodes) -> Ints:
    """A number for each row that its unit and the seed decide. Modulo FOLDS, it is the row's fold."""
    return episodes.groups(FOLDS * PARTS).repeat(episodes.batch.lengths)


def weights_of_rows(episodes: Episodes) -> Floats:
    """Each row's sample weight, relative to the mean."""
    weights = np.ones(len(episodes)) if episodes.sample_weight is None else episodes.sample_weight
    return (weights / weights.mean()).repeat(episodes.batch.lengths)


@dataclass(frozen=True)
class Model:
    """A fitted estimator, or with none, a constant. For a classifier, `mean` has each class's share."""

    estimator: Any
    mean: Floats
    inputs: Callable[[Floats], Floats] = np.asarray  # what the estimator takes in place of a matrix

    def predict(self, matrix: Floats) -> Floats:
        """A value for each row of `Encoder.matrix`, or a probability for each row and class."""
        predicted = np.zeros((len(matrix), *self.mean.shape))
        if self.estimator is None or not len(matrix):
            return predicted + self.mean
        inputs = self.inputs(matrix)
        if not self.mean.ndim:
            return predicted + np.ravel(self.estimator.predict(inputs))
        predicted[:, self.estimator.classes_] = self.estimator.predict_proba(inputs)
        return predicted


@dataclass(frozen=True)
class CrossFitted:
    """For each fold, a model that was fitted on the others."""

    models: Sequence[Model]

    def predict(self, matrix: Floats, groups: Ints) -> Floats:
        predicted = np.empty((len(matrix), *self.models[0].mean.shape))
        for fold, model in enumerate(self.models):
            rows = groups % FOLDS == fold
            predicted[rows] = model.predict(matrix[rows])
        return predicted


@dataclass(frozen=True)
class Learner:
    """The user's estimator, or with None, LightGBM. With `classes`, it learns labels 0 … classes − 1."""

    estimator: Any
    seed: int
    classes: int = 0

    @classmethod
    def of(cls, sample: Sample, classes: int = 0) -> Self:
        """The `regressor=` that was given, or with `classes`, the `classifier=`."""
        keyword, method = ("classifier", "predict_proba") if classes else ("regressor", "predict")
        estimator = sample.view.log.reading.get(keyword)
        if estimator is None:
            import_extra("lightgbm", "learn")
        elif isinstance(estimator, type) or not all(hasattr(estimator, n) for n in ("get_params", method)):
            raise UsageError(f"{keyword}= takes a scikit-learn estimator with {method}, not {estimator!r}.")
        import_extra("sklearn", "learn")
        return cls(estimator, sample.seed % 2**31, classes)

    def cross_fit(
        self, encoder: Encoder, matrix: Floats, labels: Floats | Ints, weights: Floats, groups: Ints
    ) -> CrossFitted:
        def without(fold: int) -> Model:
            rows = groups % FOLDS != fold
            return self.fit(encoder, matrix[rows], labels[rows], weights[rows], groups[rows])

        models: list[Model] = []
        Threads().each(without, range(FOLDS), models.append, "Fitting")
        return CrossFitted(models)

    def fit(
        self, encoder: Encoder, matrix: Floats, labels: Floats | Ints, weights: Floats, groups: Ints
    ) -> Model:
        """`matrix` is the encoder's, and `groups` are those of `groups_of_rows`."""
        totals = np.bincount(labels.astype(int), weights, self.classes) if self.classes else labels @ weights
        mean = np.asarray(totals / (weights.sum() or 1))
        fitted = (groups >= FOLDS) | (self.estimator is not None)
        if not matrix.size or len(np.unique(labels[fitted & (weights > 0)])) < 2:
            return Model(None, mean)
        if self.estimator is None:
            few = np.flatnonzero(fitted)[:_LINEAR_ROWS]
            outcomes = labels[few, None] == np.arange(self.classes) if self.classes else labels[few, None]
            slopes = _ridge(encoder.plain(matrix[few]), outcomes - mean, weights[few])
            inputs = partial(_with_scores, encoder, slopes)
            return Model(self._trees(encoder, inputs(matrix), labels, weights, fitted), mean, inputs)
        return Model(self._given(encoder.plain(matrix), labels, weights), mean, encoder.plain)

    def _trees(
        self, encoder: Encoder, matrix: Floats, labels: Floats | Ints, weights: Floats, fitted: Bools
    ) -> Any:
        lightgbm = import_extra("lightgbm", "learn")
        judged = ~fitted & (np.isin(labels, labels[fitted]) if self.classes else True)
        if not weights[judged].any():
            return None
        kind = lightgbm.LGBMClassifier if self.classes else lightgbm.LGBMRegressor
        return kind(**_TREES, random_state=self.seed).fit(
            matrix[fitted],
            labels[fitted],
            sample_weight=weights[fitted],
            eval_X=matrix[judged],
            eval_y=labels[judged],
            eval_sample_weight=[weights[judged]],
            categorical_feature=list(encoder.categories),
            callbacks=[lightgbm.early_stopping(_PATIENCE, verbose=False), lambda _: stop_if_cancelled()],
        )

    def _given(self, inputs: Floats, labels: Floats | Ints, weights: Floats) -> Any:
        """A seeded copy. An estimator that takes no weights is fitted on rows drawn in proportion to them."""
        from sklearn.base import clone
        from sklearn.utils.validation import has_fit_parameter

        estimator = clone(self.estimator)
        unseeded = [n for n, v in estimator.get_params().items() if n.endswith("random_state") and v is None]
        estimator.set_params(**dict.fromkeys(unseeded, self.seed))
        if has_fit_parameter(estimator, "sample_weight"):
            return estimator.fit(inputs, labels, sample_weight=weights)
        # Systematic resampling, which takes every row once if the weights are equal.
        rows = np.cumsum(weights / weights.mean()).searchsorted(np.arange(len(weights)) + 0.5)
        return estimator.fit(inputs[rows], labels[rows])


def _ridge(inputs: Floats, outcomes: Floats, weights: Floats) -> Floats:
    weighted = inputs.T * weights
    return np.linalg.solve(weighted @ inputs + 10 * np.eye(len(weighted)), weighted @ outcomes).astype(float)


def _with_scores(encoder: Encoder, slopes: Floats, matrix: Floats) -> Floats:
    """Trees follow a sum of many features badly, so a linear fit's predictions join the features."""
    parts = np.array_split(matrix, 1 + len(matrix) // _LINEAR_ROWS)
    return np.hstack([matrix, np.vstack([encoder.plain(part) @ slopes for part in parts])])
