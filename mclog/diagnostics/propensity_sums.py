"""What a pass gathers for the tests in `propensity`: a sample of the decisions, and sums of the weights."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, Self

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints, kernel, read_only, unsigned
from mclog.diagnostics import bets
from mclog.log.batch import Batch
from mclog.log.bins import element, is_vector
from mclog.log.codes import Recoding, plain_text
from mclog.log.episodes import Episodes
from mclog.log.ids import mixed
from mclog.log.layout import ROW, STATE
from mclog.log.stitching import detached

SAMPLED_ROWS = 200_000
# The sample keeps so many of the state's features.
FEATURES = 8
# Units are hashed into so many groups.
UNIT_GROUPS = 1024
# Weights are tested up to each of these, since a few huge ones would hide a steady excess in their variance.
CAPS = (20.0, 1e100)


class PropensitySums:
    """For each target, `steps` has the `_capped_sums` of its ratios, and `episodes` those of its weights."""

    def __init__(self, targets: int) -> None:
        self.sample, self.heaviest = DecisionSample(), 0.0  # the largest sample weight
        self.steps = [np.zeros((len(CAPS), 3, 1))] * targets
        self.episodes = self.steps.copy()

    def update(self, episodes: Episodes) -> None:
        batch, mass = episodes.batch, episodes.sample_weight
        self.heaviest = max(self.heaviest, 1.0 if mass is None else float(mass.max()))
        row_mass = None if mass is None else mass.repeat(batch.lengths)
        self.sample.add(episodes, row_mass)
        groups = row_groups = None
        if self.steps and batch.units is not None:
            groups = mixed(batch.units) & (UNIT_GROUPS - 1)
            row_groups = groups.repeat(batch.lengths) if len(batch) < batch.steps else groups
        for target in range(len(self.steps)):
            weights = episodes.weights(target)
            by_step = by_episode = _capped_sums(weights.episode.floats(), mass, groups)
            if len(batch) < batch.steps:
                by_step = _capped_sums(weights.ratios.floats(), row_mass, row_groups)
            self.steps[target] = self.steps[target] + by_step
            self.episodes[target] = self.episodes[target] + by_episode

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.sample.merge(other.sample)
        self.heaviest = max(self.heaviest, other.heaviest)
        self.steps = list(map(np.add, self.steps, other.steps))
        self.episodes = list(map(np.add, self.episodes, other.episodes))


def _capped_sums(values: Floats, weights: Any, groups: Any) -> Floats:
    """Σ 1, Σ X and Σ X², for each of the `CAPS` on X and each group of units."""
    sums: list[Any] = []
    largest = values.max()
    for cap in CAPS:
        x = np.minimum(values, cap) if largest > cap else values
        weighted = x if weights is None else weights * x
        if groups is None:
            count = len(x) if weights is None else weights.sum()
            sums.append([[count], [weighted.sum()], [np.einsum("i,i", weighted, x)]])
        else:
            sums.append(
                [np.bincount(groups, each, UNIT_GROUPS) for each in (weights, weighted, weighted * x)]
            )
        if largest <= cap:
            break
    return np.array(sums + sums[-1:] * (len(CAPS) - len(sums)), float)


@kernel
def _count_and_sample(
    levels: Floats, probs: Floats, weights: Floats, numbers: Ints, limit: int, sampled: Ints
) -> tuple[int, float]:
    """Add the rows to their levels, and list those whose numbers hash below `limit`: (how many, least b)."""
    found, least, top = 0, 1.0, len(levels) - 1
    for t in range(len(probs)):
        prob = probs[t] if probs[t] < 1 else 1.0
        levels[unsigned(prob * top + 0.5)] += weights[t] if len(weights) else 1.0
        if prob < least:
            least = prob
        if numbers[t] * np.int64(-0x61C8864680B583EB) <= limit:
            sampled[found] = t
            found += 1
    return found, least


class DecisionSample:
    """How many rows have each probability, and a sample from all over the log, whatever it is sorted by."""

    def __init__(self) -> None:
        self.numbers: list[dict[str, Any]] = []
        self.labels: list[pl.DataFrame] = []
        self.levels, self.rows, self.smallest = np.zeros(bets.LEVELS + 1), 0, 1.0
        self.from_treatment_prob = False

    def add(self, episodes: Episodes, weights: Floats | None) -> None:
        """`weights` has each row's sample weight."""
        batch, layout = episodes.batch, episodes.batch.layout
        if layout.reading.get("density") or layout.reading.get("estimate_behavior"):
            return
        probs, numbers = read_only(episodes.behavior_probs.probabilities()), batch.numbers(ROW)
        weights = np.empty(0) if weights is None else weights
        limit = min(2**64 * SAMPLED_ROWS // layout.rows - 2**63, 2**63 - 1)
        rows = np.empty(len(probs), np.int64)
        found, least = _count_and_sample(self.levels, probs, weights, numbers, limit, rows)
        self.rows += len(probs)
        self.smallest = min(self.smallest, float(least))
        if not len(rows := rows[:found]):
            return
        sampled = {ROW: numbers[rows], "prob": probs[rows]}
        for name, beside in (("previous", rows - 1), ("next", rows + 1)):
            sampled[name] = np.where(beside % len(probs) == beside, probs.take(beside, mode="clip"), np.nan)
        if len(weights):
            sampled["weight"] = weights[rows]
        if batch.units is not None:
            sampled["unit"] = batch.units[batch.episode_of(rows)]
        elif not layout.reading.get("bandit"):
            sampled["episode"] = numbers[batch.offsets[batch.episode_of(rows)]]
        self.numbers.append(sampled)
        self.labels.append(_labels(batch, rows))
        self.from_treatment_prob = "treatment_prob" in layout.roles.given_as.values()

    def frame(self) -> pl.DataFrame:
        """The sample, in the log's order."""
        self._join()
        (numbers,), (labels,) = self.numbers, self.labels
        order = numbers[ROW].argsort(kind="stable")
        for column in numbers.values():
            column[:] = column[order]
        self.labels = [labels[order] if labels.width else labels]
        return pl.DataFrame(numbers).hstack(self.labels[0].get_columns())

    def _join(self) -> None:
        """Small arrays from many batches would pin the memory between them."""
        if len(self.numbers) > 1:
            self.numbers = [
                {name: np.concatenate([n[name] for n in self.numbers]) for name in self.numbers[0]}
            ]
            self.labels = [pl.concat(self.labels, rechunk=True)]

    def merge(self, other: Self) -> None:
        other._join()
        self.numbers += other.numbers
        self.labels += other.labels
        self.levels += other.levels
        self.rows += other.rows
        self.smallest = min(self.smallest, other.smallest)
        self.from_treatment_prob |= other.from_treatment_prob


def _labels(batch: Batch, rows: Ints) -> pl.DataFrame:
    """These rows' actions, the first features of their states, and in `state` a key of the whole state."""
    places, columns = pl.Series(rows.astype(np.uint32)), batch.columns
    kept = [plain_text(columns["action"][places])] if "action" in columns else []
    if states := [plain_text(columns[name][places]) for name in columns if name.startswith(STATE)]:
        is_key = len(states) == 1 and states[0].dtype.is_integer()
        key = states[0] if is_key else pl.DataFrame(states).hash_rows().reinterpret(signed=True)
        kept += [*islice(_features(states), FEATURES), key.alias("state")]
    labels = pl.DataFrame(kept)
    return detached(labels) if pl.String in labels.dtypes else labels


def _features(states: list[pl.Series]) -> Iterator[pl.Series]:
    """The state's columns, and the elements of its vectors, as single values that take little room."""
    for column in states:
        parts = [column]
        if is_vector(column.dtype):
            parts = [element(column, i).alias(f"{column.name}[{i}]") for i in range(FEATURES)]
        for part in parts:
            if not part.dtype.is_nested() and part.dtype != pl.Binary:
                yield part.str.head(100) if part.dtype == pl.String else part
