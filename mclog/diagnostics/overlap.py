"""Overlap: where a target wants actions that the log lacks, or seldom has."""

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats, Ints, kernel, read_only
from mclog.log.codes import Codes, Recoding, StateActionIndex
from mclog.log.episodes import Episodes
from mclog.policies.targets import Policy
from mclog.results.check import Coverage, Gap, ThinPair
from mclog.results.frames import ranks
from mclog.results.values import Note
from mclog.stats.growth import grown
from mclog.wording import counted, shown

MOST_GAPS, MOST_ACTIONS = 10, 5
# An action is thinly logged if the target takes it so many times as often.
THIN_RATIO = 4


@kernel
def _extend(ranges: Floats, pairs: Ints, probs: Floats) -> None:
    for t in range(len(pairs)):
        ranges[pairs[t], 0] = max(ranges[pairs[t], 0], probs[t])
        ranges[pairs[t], 1] = max(ranges[pairs[t], 1], 1 - probs[t])


class TargetProbs:
    """For each target and pair: the highest π, 1 − the lowest, and 1 if the logging policy is kept."""

    def __init__(self, targets: int) -> None:
        self.ranges = [np.zeros((0, 3)) for _ in range(targets)]

    def update(self, episodes: Episodes) -> None:
        for target, ranges in enumerate(self.ranges):
            pairs, probs = episodes.pairs, episodes.weights(target).probs
            self.ranges[target] = ranges = grown(ranges, episodes.codes.pairs.count)
            _extend(ranges, pairs, read_only(probs.probabilities()))
            if probs.keep is not None:
                ranges[pairs[probs.keep], 2] = 1

    def merge(self, other: Self, recoding: Recoding) -> None:
        pairs = recoding.pairs
        for target, theirs in enumerate(other.ranges):
            self.ranges[target] = ranges = grown(self.ranges[target], int(pairs.max(initial=-1)) + 1)
            ranges[pairs] = np.maximum(ranges[pairs], theirs[: len(pairs)])

    def of(self, target: int, codes: StateActionIndex) -> tuple[Floats, Bools, Bools]:
        """For each pair: π, whether it shows π to depend on more than the state, and whether b is kept."""
        high, rest, kept = self.ranges[target][: codes.pairs.count].T
        totals = np.bincount(codes.state_of_pair, high)[codes.state_of_pair]
        return high, (kept == 0) & ((high + rest - 1 > 1e-4) | (totals > 1.02)), kept > 0

    def by_pair(self, target: int, codes: StateActionIndex) -> Floats | None:
        """π of each pair, or None if it depends on more than the state.

        It is 1 where the logging policy is kept, which takes no action that it never took.
        """
        probs, varies, kept = self.of(target, codes)
        return None if varies.any() else np.where(kept, 1.0, probs)


def unlogged_mass(probs: Floats, codes: StateActionIndex) -> Floats:
    """For each state, the probability that those of its logged pairs leave over."""
    mass = 1 - np.bincount(codes.state_of_pair, probs, codes.state_count)
    return np.where(mass > 0.005, mass, 0.0)  # less may be rounding


def unlogged_notes(probs: Floats, codes: StateActionIndex, visits: Ints, *, held_out: bool) -> Iterator[Note]:
    """`visits` are those of each state."""
    if not (mass := unlogged_mass(probs, codes)).any():
        return
    share = f"{100 * (mass @ visits) / visits.sum():.2g}".replace("1e+02", "100") + "% of its choices"
    where = ""
    if codes.states.count:
        worst = codes.state_labels(np.array([(mass * visits).argmax()])).row(0, named=True)
        where = f", in {counted(int((mass > 0).sum()), 'state')} (most: {shown(worst)})"
    lack = "that the held-out episodes lack" if held_out else "that were never logged"
    yield Note("unlogged_actions", f"The target takes actions {lack}: {share}{where}.")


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
