"""Overlap: where a target wants actions that the log lacks, or seldom has."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats, Ints, kernel, prefetch, read_only, unsigned
from mclog.log.codes import Codes, Recoding, StateActionIndex
from mclog.log.episodes import Episodes
from mclog.policies.targets import Policy
from mclog.results.check import Coverage, Gap, ThinPair
from mclog.results.frames import ranks
from mclog.results.values import Note
from mclog.stats.growth import roomy
from mclog.stats.moments import AHEAD, CACHED_CELLS
from mclog.wording import counted, shown

MOST_GAPS, MOST_ACTIONS = 10, 5
# An action is thinly logged if the target takes it so many times as often.
THIN_RATIO = 4


@kernel
def _extend(sums: Floats, column: int, pairs: Ints, probs: Floats, behavior: Floats) -> None:
    """The first target's pass also counts the rows."""
    ahead = len(pairs) - AHEAD if len(sums) > CACHED_CELLS else 0
    high, rest = unsigned(column), unsigned(column + 1)
    for t in range(len(pairs)):
        if t < ahead:
            prefetch(sums, pairs[t + AHEAD] * sums.shape[1] + column)
        pair = unsigned(pairs[t])
        if probs[t] > sums[pair, high]:
            sums[pair, high] = probs[t]
        if 1 - probs[t] > sums[pair, rest]:
            sums[pair, rest] = 1 - probs[t]
        if column == 2:
            sums[pair, 0] += 1
            sums[pair, 1] += behavior[t]


@kernel
def _merge(sums: Floats, pairs: Ints, others: Floats) -> None:
    for place in range(min(len(pairs), len(others))):
        prefetch(sums, pairs[min(place + AHEAD, len(pairs) - 1)] * sums.shape[1])
        for column in range(sums.shape[1]):
            mine, theirs = sums[pairs[place], column], others[place, column]
            sums[pairs[place], column] = mine + theirs if column < 2 else max(mine, theirs)


class TargetProbs:
    """`sums` has a row for each pair: its count, the sum of its b, and three numbers for each target.

    Those are the highest π, 1 − the lowest, and 1 if the logging policy is kept.
    """

    def __init__(self, targets: int) -> None:
        self.sums = np.zeros((0, 2 + 3 * targets))

    def update(self, episodes: Episodes) -> None:
        pairs, behavior = episodes.pairs, read_only(episodes.behavior_probs.probabilities())
        self.sums = roomy(self.sums, episodes.codes.pairs.count)
        for target, column in enumerate(range(2, self.sums.shape[1], 3)):
            probs = episodes.weights(target).probs
            _extend(self.sums, column, pairs, read_only(probs.probabilities()), behavior)
            if probs.keep is not None:
                self.sums[pairs[probs.keep], column + 2] = 1

    def merge(self, other: Self, recoding: Recoding) -> None:
        self.sums = roomy(self.sums, int(recoding.pairs.max(initial=-1)) + 1)
        _merge(self.sums, recoding.pairs, other.sums)

    def __getstate__(self) -> dict[str, Floats]:
        return {"sums": self.sums[: len(np.trim_zeros(self.sums[:, 0], "b"))]}

    def of(self, target: int, codes: StateActionIndex) -> tuple[Floats, Bools, Bools]:
        """For each pair: π, whether it shows π to depend on more than the state, and whether b is kept."""
        high, rest, kept = self.sums[: codes.pairs.count, 2 + 3 * target : 5 + 3 * target].T
        totals = np.bincount(codes.state_of_pair, high)[codes.state_of_pair]
        return high, (kept == 0) & ((high + rest - 1 > 1e-4) | (totals > 1.02)), kept > 0

    def by_pair(self, target: int, codes: StateActionIndex) -> Floats | None:
        """π of each pair, or None if it depends on more than the state.

        It is 1 where the logging policy is kept, which takes no action that it never took.
        """
        probs, varies, kept = self.of(target, codes)
        return None if varies.any() else np.where(kept, 1.0, probs)

    def visits(self, codes: StateActionIndex) -> Floats:
        """The rows of each state."""
        rows = self.sums[: codes.pairs.count, 0]
        return np.bincount(codes.state_of_pair, rows, codes.state_count).astype(float)

    @np.errstate(all="ignore")
    def unsupported(self, target: int, codes: StateActionIndex) -> Floats:
        """For each state, the target's mass on actions that the logging policy never or hardly takes there.

        A state with few rows lacks some actions by chance, which the weights allow for. Those have no more of
        b than the logged ones leave over, nor much more than the pairs that were logged once (Good and
        Turing). They excuse that much of the target's mass, times the largest ratio seen.
        """
        if (probs := self.by_pair(target, codes)) is None:
            return np.zeros(codes.state_count)
        states, (rows, total) = codes.state_of_pair, self.sums[: len(probs), :2].T
        kept, by_state = self.of(target, codes)[2], partial(np.bincount, states, minlength=codes.state_count)
        missed = np.clip(1 - by_state(total / rows), 0, (by_state(rows == 1) + 3) / self.visits(codes))
        largest = (probs * rows / total)[~kept].max(initial=1)
        excess = unlogged_mass(probs, codes) - np.fmax(largest * missed, 0)
        return np.where(excess > 1e-6, excess, 0.0)

    def hazard(self, target: int, codes: StateActionIndex) -> float:
        """The mean of that over the log's rows."""
        return float(np.average(self.unsupported(target, codes), weights=self.visits(codes)))

    def notes(self, target: int, codes: StateActionIndex, name: str, held_out: bool) -> Iterator[Note]:
        if (probs := self.by_pair(target, codes)) is None or not (mass := unlogged_mass(probs, codes)).any():
            return
        visits, where = self.visits(codes), ""
        share = f"{100 * (mass @ visits) / visits.sum():.2g}".replace("1e+02", "100") + "% of its choices"
        if codes.states.count:
            worst = codes.state_labels(np.array([np.argmax(mass * visits)])).row(0, named=True)
            where = f", in {counted(int((mass > 0).sum()), 'state')} (most: {shown(worst)})"
        lack = "that the held-out episodes lack" if held_out else "that were never logged"
        subject = "The target" if name == "the target" else name
        yield Note("unlogged_actions", f"{subject} takes actions {lack}: {share}{where}.")


def unlogged_mass(probs: Floats, codes: StateActionIndex) -> Floats:
    """For each state, the probability that those of its logged pairs leave over."""
    mass = 1 - np.bincount(codes.state_of_pair, probs, codes.state_count)
    return np.where(mass > 0.005, mass, 0.0)  # less may be rounding


def coverage(
    target: Policy, probs: Floats, codes: StateActionIndex, counts: Ints, pair_counts: Ints
) -> Coverage:
    """The worst of the target's gaps and thinly logged pairs. The counts are of first visits."""
    mass = unlogged_mass(probs, codes)
    shares, lacking = mass * counts / counts.sum(), np.flatnonzero(mass)
    gaps = []
    for state in _worst(lacking, shares, codes.state_labels):
        labels = codes.state_labels(np.array([state]))
        logged = codes.pairs.labels(np.flatnonzero(codes.state_of_pair == state))["action"]
        wanted = _wanted(target, labels, codes).filter(~pl.col("action").is_in(logged.implode()))
        actions = wanted.sort("prob", descending=True, maintain_order=True)["action"]
        gaps.append(
            Gap(
                labels.row(0, named=True) if labels.width else {},
                actions.head(MOST_ACTIONS).to_list(),
                len(actions),
                int(counts[state]),
                float(mass[state]),
            )
        )
    return Coverage(len(mass), len(lacking), float(shares.sum()), gaps, _thin(probs, pair_counts, codes))


def _worst(candidates: Ints, harm: Floats, labels: Callable[[Ints], pl.DataFrame]) -> Ints:
    """Ties go by label, so that the order of the log's rows does not matter."""
    if len(candidates) < 2:
        return candidates
    return candidates[
        np.lexsort((ranks(labels(candidates)), -harm[candidates].astype(np.float32)))[:MOST_GAPS]
    ]


def _thin(probs: Floats, counts: Ints, codes: StateActionIndex) -> list[ThinPair]:
    """The logged pairs that add most to the variance of the ratios."""
    states = codes.state_of_pair
    totals = np.bincount(states, counts)[states]
    ratios = probs * totals / counts
    # Where the target keeps the logging policy, every logged action has a probability of 1.
    own = np.bincount(states, probs)[states] < 1.01
    pairs = np.flatnonzero(own & (ratios >= THIN_RATIO))
    pairs = _worst(pairs, totals * probs * ratios, codes.pair_labels)
    labels = codes.pair_labels(pairs).to_dicts()
    return [
        ThinPair(row, row.pop("action"), float(probs[pair]), float(counts[pair] / totals[pair]))
        for row, pair in zip(labels, pairs, strict=True)
    ]


def _wanted(target: Policy, state: pl.DataFrame, codes: StateActionIndex) -> pl.DataFrame:
    """The `action` and `prob` of what the target may do in one state."""
    if (wanted := target.distribution(state)) is None:
        # A column does not name the actions that it wants. Any that were logged elsewhere may be meant.
        everywhere = Codes()
        everywhere.encode(codes.pairs.held())
        wanted = everywhere.labels().with_columns(prob=1.0)
    return wanted.select("action", "prob").drop_nulls().sort("action")
