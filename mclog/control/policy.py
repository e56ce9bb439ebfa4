"""What a method learned, as tables with the log's labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import ndtri

from mclog.compiled import Floats
from mclog.control.evidence import ActionValues
from mclog.control.training_set import TrainingSet
from mclog.errors import MclogError
from mclog.log.codes import MOST_PAIRS, Codes
from mclog.mdp.greedy import TIE
from mclog.results.frames import nullable, ranks
from mclog.results.values import Note

NO_EVIDENCE = Note(
    "no_evidence",
    "The learning episodes do not show a better policy, so the logging policy is kept. Log more episodes.",
)
OFFERS_VARY = Note(
    "offers_vary",
    "The actions on offer vary from row to row within a state, where a table can take only those always on "
    "offer. To use the others, put what decides the offer in --state.",
)


class LearnedTables(NamedTuple):
    """What was learned, whether on states or on rules."""

    method: str
    policy: pl.DataFrame
    changes: pl.DataFrame
    notes: list[Note]
    iterations: int = 1


@dataclass(frozen=True)
class LearnedPolicy:
    """π(a|s) before ε is added. A state whose `probs` are all 0 keeps the logging policy.

    What a state's `probs` lack of 1 is the `baseline`'s probability of actions that it never logged there.
    """

    probs: Floats
    values: ActionValues
    baseline: Floats  # the logging policy: as the method knows it
    notes: Sequence[Note] = ()
    iterations: int = 1
    method: str | None = None  # the one that `auto` chose

    def tables(self, training: TrainingSet, level: float) -> LearnedTables:
        notes = [*self.notes, *[OFFERS_VARY] * (not training.available.all())]
        frames = policy_frame(training, self), _changes_frame(training, self, level)
        return LearnedTables(self.method or training.options.method, *frames, notes, self.iterations)


def policy_frame(training: TrainingSet, learned: LearnedPolicy) -> pl.DataFrame:
    """The state's columns, `action`, `prob` and `keep_behavior`, sorted."""
    index, codes, epsilon = training.index, training.sample.codes, training.options.epsilon
    keep = training.of_state(learned.probs) == 0
    baseline = learned.baseline * (training.available | (training.choices == 0))
    probs, unlogged = _completed(training, np.where(keep, baseline, learned.probs), baseline)
    if not epsilon and not unlogged.any():
        rows = probs > 0
        return codes.pair_labels(index.order[rows]).with_columns(prob=probs[rows], keep_behavior=keep[rows])
    actions, offers = Codes(), training.offers
    logged = actions.encode(index.actions)
    offered = None if offers is None else actions.encode(offers.select("action"))
    if codes.state_count * actions.count > MOST_PAIRS:
        raise MclogError(
            f"with --epsilon, the policy would have a row for each of {actions.count:,} actions in each of "
            f"{codes.state_count:,} states, past the limit of {MOST_PAIRS:,}. Leave --epsilon out."
        )
    labels, firsts = actions.labels(), np.flatnonzero(np.diff(index.state, prepend=-1))
    action_ranks, table = ranks(labels), np.full((codes.state_count, actions.count), float(offers is None))
    if offers is not None:
        table[offers["state"].to_numpy(), action_ranks[offered]] = 1
    table *= ((1 - epsilon) * unlogged + epsilon / np.maximum(training.choices, 1))[firsts, None]
    table[index.state, action_ranks[logged]] = training.softened(probs)
    states, columns = np.nonzero(table)
    state_labels = codes.state_labels(np.argsort(index.ranks)[states])
    frame = pl.DataFrame([*state_labels, *labels[np.argsort(action_ranks)[columns]]])
    return frame.with_columns(prob=table[states, columns], keep_behavior=keep[firsts][states])


@np.errstate(all="ignore")
def _completed(training: TrainingSet, probs: Floats, baseline: Floats) -> tuple[Floats, Floats]:
    """For each pair: its probability, and that of each action that its state could have had but never did.

    What `probs` lack of 1 belongs to such actions. They share it evenly, unless the logging policy is seen to
    rule some action out, so that the log cannot name them. It is then spent as the baseline spends the rest.
    """
    rest, missing = 1 - training.of_state(probs), training.choices - training.of_state(training.available)
    rest, whole = np.where(rest > TIE, rest, 0), training.of_state(training.logged) > 1 - TIE
    rules_out = (whole & (missing > 0) & ~training.logged_varies).any()
    too_many = len(training.index.ranks) * training.index.actions.n_unique() > MOST_PAIRS
    named = (
        (missing > 0) & ((missing == 1) | (training.options.epsilon > 0 or not rules_out)) & (not too_many)
    )
    # ε may have taken up all of the baseline.
    baseline = np.where(training.of_state(baseline) > 0, baseline, training.available)
    spent = np.nan_to_num(rest * baseline / training.of_state(baseline))
    return np.where(named, probs, probs + spent), np.where(named, rest / missing, 0)


def _changes_frame(training: TrainingSet, learned: LearnedPolicy, level: float) -> pl.DataFrame:
    """The states where the log shows the policy to gain, most first: by `margin` times `visits`.

    `margin` is the low end of the interval of the learned policy's mean q less that of the logged actions.
    `logged_share` is how often the log has the action that gained the most probability.
    """
    values, frequencies = learned.values, training.frequencies
    margin, error = values.margins(learned.probs, frequencies)
    least = margin - ndtri((1 + level) / 2) * error
    margin = np.where(values.by_state(learned.probs) > 0, least, 0)[values.state]
    visits = training.of_state(values.visits).round().astype(np.int64)
    chosen = np.flatnonzero(training.greedy(learned.probs - learned.baseline, values.visits) * (margin > TIE))
    chosen = chosen[np.argsort(-(margin * visits)[chosen], kind="stable")]
    numbers = {"margin": margin[chosen], "logged_share": frequencies[chosen]}
    labels = training.sample.codes.pair_labels(training.index.order[chosen])
    labels = labels.rename({name: f"state_{name}" for name in numbers if name in labels})
    return labels.with_columns(*(nullable(*item) for item in numbers.items()), visits=visits[chosen])
