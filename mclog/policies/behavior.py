"""The logging policy: its logged probabilities, or with --estimate-behavior counted or fitted ones.

They are counted where states repeat. Where they hardly do, a classifier is fitted to the features.
"""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints, read_only
from mclog.errors import MclogError, UsageError
from mclog.features.encoding import Encoder, places_among
from mclog.features.learners import CrossFitted, Learner, groups_of_rows, weights_of_rows
from mclog.features.training import training_episodes
from mclog.log.codes import Recoding
from mclog.log.episodes import ActionProbs, Episodes
from mclog.log.layout import ROW
from mclog.log.log import View
from mclog.log.sample import Sample, hardly_repeat
from mclog.policies.targets import ColumnTarget, Policy, PolicyTable
from mclog.stats.growth import grown

# A classifier grows a tree for each action, and gives each row a probability of each.
MOST_ACTIONS = 200
# Counting gives a lone visit the probability 1, so at most this share of the states may be distinct.
COUNTABLE = 0.5
# An action is scarce in a state if its probability there is less than this part of its usual one.
SCARCE = 0.05
# So many rows are predicted at once.
_ROWS = 20_000
# The probabilities of about so many rows are kept for the later passes, at 8 bytes each.
REMEMBERED_ROWS = 2_000_000


def behavior_policy(view: View, seed: int = 0) -> Policy:
    log, roles = view.log, view.log.roles
    if not log.reading.get("estimate_behavior"):
        role = "behavior_prob" if "behavior_prob" in roles else "behavior_logp"
        return ColumnTarget(role, role, role == "behavior_logp")
    if log.reading.get("density"):
        raise UsageError("--estimate-behavior needs discrete actions. With --density, log the densities.")
    if "available" in roles and roles["available"] not in roles.columns.get("state", ()):
        raise MclogError(
            f"{log.name}: --estimate-behavior finds the actions' probabilities by state, but they also "
            f"depend on {roles['available']}. Add that column to --state, or use --available none."
        )
    return _fitted(view, seed) if fits_behavior(view) else _counted(view)


def fits_behavior(view: View) -> bool:
    """Whether --estimate-behavior needs a classifier. Bins would hide the numbers that the logger saw."""
    asked = view.log.reading.get("estimate_behavior") and view.log.has_states
    return bool(asked and (view.layout.bins or hardly_repeat(view, COUNTABLE) == "states"))


class PairCounts:
    """How many decisions had each pair. A row counts as its sample weight."""

    def __init__(self) -> None:
        self.counts: Floats = np.zeros(0)

    def update(self, episodes: Episodes) -> None:
        pairs, weights = episodes.pairs, episodes.batch.sample_weight
        self.counts = grown(self.counts, episodes.codes.pairs.count)
        np.add.at(self.counts, pairs, 1.0 if weights is None else weights.repeat(episodes.batch.lengths))

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.counts = grown(self.counts, int(recoding.pairs.max(initial=-1)) + 1)
        self.counts[recoding.pairs] += other.counts[: len(recoding.pairs)]


def _counted(view: View) -> PolicyTable:
    """How often each action was taken in each state."""
    view.log.admit(intake := Sample(view).examine({"pairs": PairCounts}))
    sums = intake.with_undecided()
    counts, states = sums["pairs"].counts[: sums.codes.pairs.count], sums.codes.state_of_pair
    probs = counts / np.bincount(states, counts)[states]
    return PolicyTable("counted", sums.codes.pair_labels().with_columns(prob=probs, keep_behavior=False))


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling: raise probabilities to a `power`, and mix in a `part` of the actions' `shares`."""

    power: float
    part: float
    shares: Floats

    def __call__(self, probs: Floats) -> Floats:
        raised = np.fmax(probs, 1e-12) ** self.power
        return (1 - self.part) * raised / raised.sum(axis=1, keepdims=True) + self.part * self.shares

    @classmethod
    def likeliest(cls, probs: Floats, actions: Ints, weights: Floats, shares: Floats) -> "Calibration":
        from scipy.optimize import minimize

        def log_loss(numbers: Floats) -> float:
            calibrated = cls(numbers[0], numbers[1], shares)(probs)
            return -np.average(np.log(calibrated[np.arange(len(actions)), actions]), weights=weights)

        power, part = minimize(log_loss, [1, 0.01], bounds=[(0.1, 4), (1e-4, 1)]).x
        return cls(power, part, shares)


@dataclass(frozen=True)
class FittedBehavior(Policy):
    """b(a|s), from the model that has not seen the row's unit."""

    actions: pl.Series
    encoder: Encoder
    model: CrossFitted
    calibration: Calibration
    rows: int  # that it was fitted on
    report: str
    known: dict[bytes, Floats] = field(default_factory=dict)  # by a digest of the batch's row numbers

    def read(self, episodes: Episodes) -> ActionProbs:
        key = sha256(episodes.batch.numbers(ROW).tobytes()).digest()
        if (found := self.known.get(key)) is None:
            found = read_only(self._predicted(episodes))
            # Count on a copy, as other threads may be adding to it.
            if sum(map(len, self.known.copy().values())) < REMEMBERED_ROWS:
                self.known[key] = found
        return ActionProbs(found)

    def _predicted(self, episodes: Episodes) -> Floats:
        features, groups = episodes.batch.features, groups_of_rows(episodes)
        places = places_among(self.actions, episodes.batch.frame["action"])
        # An action that the draw lacks is taken to be as rare as its rarest.
        found = np.full(len(places), self.calibration.shares.min())
        for first in range(0, len(places), _ROWS):
            rows = first + np.flatnonzero(places[first : first + _ROWS] >= 0)
            probs = self.calibration(self.model.predict(self.encoder.matrix(features[rows]), groups[rows]))
            found[rows] = probs[np.arange(len(rows)), places[rows]]
        return found

    def note(self) -> tuple[str, str]:
        return "estimated_behavior", self.report


def fitted_rows(sample: Sample) -> int:
    """The rows that a classifier learned the logging policy from, or 0."""
    return sample.behavior.rows if isinstance(sample.behavior, FittedBehavior) else 0


def _fitted(view: View, seed: int) -> FittedBehavior:
    episodes = training_episodes(sample := Sample(view, seed=seed).finished())
    actions = episodes.batch.frame["action"].unique().sort()
    if len(actions) > MOST_ACTIONS:
        raise MclogError(
            f"{view.log.name}: --estimate-behavior fits at most {MOST_ACTIONS} actions, but the log has "
            f"{len(actions):,} or more. Group the actions, or log their probabilities."
        )
    encoder, taken = Encoder(episodes.batch.features), places_among(actions, episodes.batch.frame["action"])
    matrix = encoder.matrix(episodes.batch.features)
    groups, weights = groups_of_rows(episodes), weights_of_rows(episodes)
    model = Learner.of(sample, len(actions)).cross_fit(encoder, matrix, taken, weights, groups)
    shares = np.fmax(np.bincount(taken, weights), weights.min()) / weights.sum()
    probs, taken, weights = model.predict(matrix[:_ROWS], groups[:_ROWS]), taken[:_ROWS], weights[:_ROWS]
    calibration = Calibration.likeliest(probs, taken, weights, shares)
    report = _report(calibration(probs), taken, weights, shares)
    return FittedBehavior("fitted", actions, encoder, model, calibration, len(matrix), report)


def _report(probs: Floats, taken: Ints, weights: Floats, shares: Floats) -> str:
    """The calibration error sets probabilities against frequencies, in ten ranges of the probability."""
    surplus = (probs - (taken[:, None] == np.arange(len(shares)))) * weights[:, None]
    ranges = np.quantile(probs, np.linspace(0.1, 0.9, 9)).searchsorted(probs.ravel())
    error = np.abs(np.bincount(ranges, surplus.ravel())).sum() / weights.sum() / 2
    scarce = np.average((probs < SCARCE * shares).any(axis=1), weights=weights)
    return (
        "The logging policy's probabilities were fitted to the states. Calibration: they misplace "
        f"{error:.1%} of its choices. Overlap: in {scarce:.1%} of states it hardly ever takes some action. "
        "If it acted on anything that the state lacks, the values are biased. Only doubly robust estimates "
        "offset the fit's errors, so tables and segments have no intervals."
    )
