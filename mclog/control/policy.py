"""What a method learned, as tables with the log's labels."""

import numpy as np
import polars as pl
from scipy.special import ndtri

from mclog.compiled import Floats
from mclog.control.training_set import LearnedPolicy, TrainingSet
from mclog.errors import MclogError
from mclog.log.codes import MOST_PAIRS, Codes
from mclog.mdp.greedy import TIE
from mclog.results.frames import nullable, ranks


def policy_frame(training: TrainingSet, learned: LearnedPolicy) -> pl.DataFrame:
    """The state's columns, `action`, `prob` and `keep_behavior`, sorted."""
    index, codes, epsilon = training.index, training.sample.codes, training.options.epsilon
    keep = training.of_state(learned.probs) == 0
    baseline = training.frequencies if learned.baseline is None else learned.baseline
    baseline = baseline * (training.available | (training.choices == 0))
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


def changes_frame(training: TrainingSet, learned: LearnedPolicy, level: float) -> pl.DataFrame:
    """The states where the log shows the policy to gain, most first: by `margin` times `visits`.

    `margin` is the low end of the interval of the learned policy's mean q less that of the logged actions.
    `logged_share` is how often the log has the action that gained the most probability.
    """
    values, frequencies = learned.values, training.frequencies
    margin, error = values.margins(learned.probs, frequencies)
    margin = np.where(values.by_state(learned.probs) > 0, margin - ndtri((1 + level) / 2) * error, 0)[
        values.state
    ]
    visits = training.of_state(values.visits).round().astype(np.int64)
    gained = learned.probs - (frequencies if learned.baseline is None else learned.baseline)
    chosen = np.flatnonzero(training.greedy(gained, values.visits) * (margin > TIE))
    chosen = chosen[np.argsort(-(margin * visits)[chosen], kind="stable")]
    numbers = {"margin": margin[chosen], "logged_share": frequencies[chosen]}
    labels = training.sample.codes.pair_labels(training.index.order[chosen])
    labels = labels.rename({name: f"state_{name}" for name in numbers if name in labels})
    return labels.with_columns(*(nullable(*item) for item in numbers.items()), visits=visits[chosen])
