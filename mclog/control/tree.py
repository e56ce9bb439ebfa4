"""A shallow tree of rules on the features, for logs whose states never repeat.

Some of the learning episodes propose the rules and their actions, through a fitted model of q. The others
confirm each rule, by the doubly robust estimate of its gain over the logging policy.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.special import ndtri, stdtr

from mclog.compiled import Bools, Floats, Ints
from mclog.control.evidence import FALSE_MOVES
from mclog.control.policy import NO_EVIDENCE, OFFERS_VARY, LearnedTables
from mclog.control.training_set import ImproveOptions
from mclog.errors import MclogError, import_extra
from mclog.features.encoding import Encoder, scalars
from mclog.features.learners import FOLDS, PARTS, Learner, Model, groups_of_rows, weights_of_rows
from mclog.features.training import training_episodes
from mclog.log.codes import Codes
from mclog.log.episodes import Episodes
from mclog.log.sample import Sample
from mclog.log.workers import Threads
from mclog.policies.rules import Condition, Rule, first_met, rule_text
from mclog.results.frames import ranks

DEPTH, MOST_RULES, CONFIRMING = 4, 12, 0.3
# The tree is grown on at most so many predictions of q, and may cut a number at so many places.
MOST_PREDICTIONS, CUTS = 400_000, 100
# Noise passes each of the two tests that confirm a rule so often, given so many rows that took its action.
FALSE_RULES, FEWEST_ROWS = 0.02, 10


@dataclass(frozen=True)
class DrawnRows:
    """Steps of the learning episodes. `action` is a place among the sorted actions."""

    features: pl.DataFrame
    action: Ints
    returns: Floats
    behavior: Floats
    weights: Floats
    offered: Bools  # a column for each action
    groups: Ints
    units: Ints

    @classmethod
    def of(cls, episodes: Episodes) -> tuple[Self, pl.Series]:
        """With the sorted actions."""
        codes, batch = Codes(), episodes.batch
        logged = codes.encode(batch.frame.select("action"))
        places = ranks(codes.labels())
        actions = codes.labels()["action"].gather(np.argsort(places))
        units = np.arange(len(episodes)) if episodes.unit is None else episodes.unit
        rows = cls(
            features=batch.features,
            action=places[logged],
            returns=episodes.returns,
            behavior=episodes.behavior_probs.probabilities(),
            weights=weights_of_rows(episodes),
            offered=_offered(episodes, actions),
            groups=groups_of_rows(episodes),
            units=units.repeat(batch.lengths),
        )
        return rows, actions

    def __getitem__(self, kept: Bools | slice) -> Self:
        places = np.arange(len(self.action))[kept]
        return type(self)(*(column[places] for column in vars(self).values()))


@dataclass(frozen=True)
class ActionModels:
    """q(s, a) is a model of the return, plus one for each action of what that leaves.

    One model of both would seldom split on an action that is better here and worse there.
    """

    encoder: Encoder
    shared: Model
    own: list[Model]

    @classmethod
    def fitted(cls, learner: Learner, rows: DrawnRows) -> Self:
        encoder = Encoder(rows.features)
        matrix, own = encoder.matrix(rows.features), list[Model]()
        shared = learner.fit(encoder, matrix, rows.returns, rows.weights, rows.groups)
        arrays = matrix, rows.returns - shared.predict(matrix), rows.weights, rows.groups

        def fit(action: int) -> Model:
            return learner.fit(encoder, *(array[rows.action == action] for array in arrays))

        Threads().each(fit, range(rows.offered.shape[1]), own.append, "Fitting")
        return cls(encoder, shared, own)

    def advantages(self, features: pl.DataFrame) -> Floats:
        """Each action's q, less their mean."""
        matrix = self.encoder.matrix(features)
        own = np.column_stack([model.predict(matrix) for model in self.own])
        return own - own.mean(axis=1, keepdims=True)

    def q(self, features: pl.DataFrame, actions: Ints) -> Floats:
        matrix = self.encoder.matrix(features)
        q = self.shared.predict(matrix)
        for action in np.unique(actions):
            q[actions == action] += self.own[action].predict(matrix[actions == action])
        return q


def learn_rules(sample: Sample, options: ImproveOptions, level: float) -> LearnedTables:
    learner, (rows, actions) = Learner.of(sample), DrawnRows.of(training_episodes(sample))
    confirming = rows.groups >= (1 - CONFIRMING) * FOLDS * PARTS
    if confirming.all():
        raise MclogError(
            f"{sample.view.log.name}: there are too few episodes, or units, to learn rules from."
        )
    models = ActionModels.fitted(learner, proposing := rows[~confirming])
    proposing = proposing[: MOST_PREDICTIONS // len(actions)]
    rules, proposed = _proposals(proposing, models.advantages(proposing.features), sample.seed)

    # Only a row that lacks a feature which all the proposing rows had can meet no rule.
    met, numbers = first_met(rules, rows.features), range(len(rules))
    always = np.array([rows.offered[met == rule].all(axis=0) for rule in numbers])
    shares = np.array([np.bincount(rows.action, rows.weights * (met == rule)) for rule in numbers])
    shares = shares / shares.sum(axis=1, keepdims=True)
    rows, met = rows[confirming & (met >= 0)], met[confirming & (met >= 0)]
    gains = RuleGains.of(rows, met, proposed, models.q(rows.features, proposed[met]))
    changed = gains.confirmed(
        always[numbers, proposed] & (gains.taken >= max(FEWEST_ROWS, options.min_visits))
    )

    texts = pl.Series("rule", [rule_text(rule) for rule in rules])
    changes = pl.DataFrame(texts).with_columns(
        action=actions.gather(proposed),
        margin=gains.mean - ndtri((1 + level) / 2) * gains.error,
        logged_share=shares[numbers, proposed],
        visits=np.bincount(met, minlength=len(rules)),
    )
    changes = changes.filter(changed, pl.col("margin") > 0).sort(-pl.col("margin") * pl.col("visits"))
    probs = np.where(changed[:, None], proposed[:, None] == np.arange(len(actions)), shares)
    policy = _table(texts, actions, probs, ~changed, always, options.epsilon)
    notes = [NO_EVIDENCE] * (not changed.any()) + [OFFERS_VARY] * (not always.all())
    return LearnedTables("rules", policy, changes, notes)


def _offered(episodes: Episodes, actions: pl.Series) -> Bools:
    """Whether each row surely had each action on offer. A mere number is sure only if it counts them all."""
    offer = episodes.batch.frame.get_column("available", default=None)
    if offer is not None and offer.dtype == pl.List:
        return np.column_stack([offer.list.contains(action).to_numpy() for action in actions])
    sure = np.ones(episodes.batch.steps, bool) if offer is None else offer.to_numpy() >= len(actions)
    return np.broadcast_to(sure[:, None], (len(sure), len(actions)))


@np.errstate(all="ignore")
def _table(
    rules: pl.Series, actions: pl.Series, probs: Floats, keep: Bools, always: Bools, epsilon: float
) -> pl.DataFrame:
    """The arrays have a row for each rule. A rule keeps to the actions that are `always` on offer, if any."""
    own, uniform = (each / each.sum(axis=1, keepdims=True) for each in (probs * always, 1.0 * always))
    soft = (1 - epsilon) * own + epsilon * uniform
    probs = np.where(np.isnan(soft), probs, soft)
    rule, action = np.nonzero(probs)
    columns = {"action": actions.gather(action), "prob": probs[rule, action], "keep_behavior": keep[rule]}
    return pl.DataFrame({"rule": rules.gather(rule), **columns})


@dataclass(frozen=True)
class RuleGains:
    """Each rule's `mean` gain a visit. `shifts[unit, rule]` is how far each unit moves that mean.

    `taken` counts the rows that took the rule's action. It is 0 where their ratios average below a half,
    which shows that the logger never takes the action in much of what the rule covers.
    """

    mean: Floats
    sizes: Floats
    shifts: Floats
    taken: Floats

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, rows: DrawnRows, met: Ints, proposed: Ints, q: Floats) -> Self:
        """Row t meets rule `met[t]`, whose action has the fitted value `q[t]` there."""

        def total(terms: Floats | Bools) -> Floats:
            return np.bincount(met, terms, len(proposed)).astype(float)

        ratios = (rows.action == proposed[met]) / rows.behavior
        gains = (ratios - 1) * (rows.returns - q)  # q + ρ (G − q), less G
        sizes, units = total(rows.weights), np.unique(rows.units, return_inverse=True)[1]
        mean = total(rows.weights * gains) / sizes
        shifts = np.zeros((units.max(initial=0) + 1, len(proposed)))
        np.add.at(shifts, (units, met), rows.weights * (gains - mean[met]) / sizes[met])
        taken = total(ratios > 0) * (total(rows.weights * ratios) > sizes / 2)
        return cls(np.nan_to_num(mean), sizes, shifts, taken)

    @property
    def error(self) -> Floats:
        return np.sqrt((self.shifts**2).sum(axis=0))

    @np.errstate(all="ignore")
    def confirmed(self, eligible: Bools) -> Bools:
        """A rule that gains beyond doubt; and if the rules gain together, any that seems to."""
        sizes = self.sizes * eligible
        p_values = _p_value(self.mean, self.shifts)
        together = _p_value(sizes @ self.mean, self.shifts @ sizes)
        return eligible & (p_values < (FALSE_MOVES if together < FALSE_RULES else FALSE_RULES / len(sizes)))


def _p_value(mean: Floats, shifts: Floats) -> Floats:
    """Of a gain. Where a few heavy rows make up the variance, Student's t has few degrees of freedom."""
    variance = (shifts**2).sum(axis=0)
    return stdtr(variance**2 / (shifts**4).sum(axis=0), -mean / np.sqrt(variance))


@dataclass(frozen=True)
class FeatureScale:
    """A feature as whole numbers in order, so that a range of them is a rule.

    Numbers are cut at round `levels`, and missing ones are −1. For text, `levels` are the common values, in
    an order that puts those with like actions together, and None stands for all others.
    """

    name: str
    levels: list[Any]
    codes: Ints
    is_text: bool = False

    @classmethod
    def of_numbers(cls, column: pl.Series) -> Self:
        values = column.to_numpy()
        finite = np.sort(values[np.isfinite(values)])
        cuts = np.unique(finite[:: max(len(finite) // CUTS, 1)])
        # Each cut moves up to a number of few digits that lies before the next.
        digits = np.ceil(-np.log10(np.diff(cuts))).astype(int).tolist()
        rounded = [
            round(float(np.ceil(cut * 10.0**d) / 10.0**d), d) for cut, d in zip(cuts, digits, strict=False)
        ]
        levels = np.unique(rounded)
        return cls(column.name, levels.tolist(), np.where(np.isnan(values), -1, levels.searchsorted(values)))

    @classmethod
    def of_text(cls, column: pl.Series, preferences: Floats) -> Self:
        counts = column.drop_nulls().alias("value").value_counts().filter(pl.col("count") >= FEWEST_ROWS)
        common = counts.sort("count", "value", descending=[True, False])["value"].head(CUTS).to_list()
        places = column.cast(pl.Enum(common), strict=False).to_physical()
        codes = places.cast(pl.Int64).fill_null(len(common)).to_numpy()
        totals = np.zeros((len(common) + 1, preferences.shape[1]))
        np.add.at(totals, codes, preferences - preferences.mean(axis=0))
        means = totals / np.maximum(np.bincount(codes, minlength=len(totals)), 1)[:, None]
        order = np.argsort(np.linalg.svd(means, full_matrices=False).U[:, 0], kind="stable")
        return cls(column.name, [[*common, None][place] for place in order], np.argsort(order)[codes], True)

    def conditions(self, low: int, high: int) -> Iterator[Condition]:
        """That the code is above `low`, and at most `high`."""
        if self.is_text:
            inside = [level for code, level in enumerate(self.levels) if low < code <= high]
            outside = [level for level in self.levels if level not in inside]
            yield Condition(
                self.name, *(("not in", sorted(outside)) if None in inside else ("in", sorted(inside)))
            )
            return
        if low >= 0:
            yield Condition(self.name, ">", self.levels[low])
        if high < 0 or (low == -1 and high >= len(self.levels)):
            yield Condition(self.name, "is missing" if high < 0 else "is present")
        elif high < len(self.levels):
            yield Condition(self.name, "<=", self.levels[high], low < -1 and bool(self.codes.min() < 0))


def _proposals(rows: DrawnRows, advantages: Floats, seed: int) -> tuple[list[Rule], Ints]:
    """Rules that cover the states, and for each the action with the highest mean q among those on offer.

    The tree sorts rows by which actions beat their mean q. A row counts for as much as it has at stake.
    """
    features, offered, weights = rows.features, rows.offered, rows.weights
    above = np.maximum(advantages, 0) ** 2 * offered
    stakes = weights * np.sqrt(above.sum(axis=1))
    if not stakes.any():
        return [[]], np.zeros(1, np.int64)
    stakes /= stakes.mean()
    preferences = above / np.maximum(above.sum(axis=1, keepdims=True), 1e-300)
    scales = [
        FeatureScale.of_text(column, preferences)
        if column.dtype == pl.String
        else FeatureScale.of_numbers(column)
        for column in scalars(features)
    ]
    grower = import_extra("sklearn.tree", "learn").DecisionTreeRegressor
    codes, seed = np.column_stack([scale.codes for scale in scales]), seed % 2**31
    # A feature may matter only together with another. A deep tree finds that, and a shallow one is then told.
    deep = grower(max_leaf_nodes=200, min_samples_leaf=0.002, random_state=seed).fit(
        codes, preferences, stakes
    )
    codes = codes * (deep.feature_importances_ >= deep.feature_importances_.max() / 10)
    options = {"max_depth": DEPTH, "max_leaf_nodes": MOST_RULES, "min_samples_leaf": 0.01}
    tree = grower(**options, random_state=seed).fit(codes, preferences, stakes).tree_
    # A split must add a hundredth of what the best action of each row would gain.
    least = 0.01 * weights @ advantages.max(axis=1)

    def leaves(node: int, inside: Bools, ranges: dict[int, tuple[int, int]]) -> list[tuple[Rule, int, float]]:
        totals = np.where(offered[inside].all(axis=0), weights[inside] @ advantages[inside], -np.inf)
        below: list[tuple[Rule, int, float]] = []
        if (feature := int(tree.feature[node])) >= 0:
            cut, (low, high) = int(np.floor(tree.threshold[node])), ranges.get(feature, (-2, 2 * CUTS + 1))
            left = codes[:, feature] <= cut
            below += leaves(tree.children_left[node], inside & left, ranges | {feature: (low, cut)})
            below += leaves(tree.children_right[node], inside & ~left, ranges | {feature: (cut, high)})
        if below and sum(total for *_, total in below) > totals.max() + least:
            return below
        rule = [each for feature, ends in ranges.items() for each in scales[feature].conditions(*ends)]
        return [(rule, int(totals.argmax()), float(totals.max()))]

    rules, actions, _ = zip(*leaves(0, np.ones(len(codes), bool), {}), strict=True)
    return list(rules), np.array(actions)
