"""What a method learned, as tables with the log's labels."""

import numpy as np
import polars as pl

from mclog.control.training_set import LearnedPolicy, TrainingSet
from mclog.errors import MclogError
from mclog.log.codes import MOST_PAIRS, Codes
from mclog.mdp.greedy import TIE, greedy_pairs
from mclog.results.frames import nullable, ranks


def policy_frame(training: TrainingSet, learned: LearnedPolicy) -> pl.DataFrame:
    """The state's columns, `action`, `prob` and `keep_behavior`, sorted. ε covers all the log's actions."""
    codes, epsilon = training.codes, training.options.epsilon
    keep = training.of_state(learned.probs) == 0
    probs = np.where(keep, training.frequencies, learned.probs)
    if not epsilon:
        rows = training.order[probs[training.order] > 0]
        return codes.pair_labels(rows).with_columns(prob=probs[rows], keep_behavior=keep[rows])
    actions = Codes()
    action_codes = actions.encode(codes.pairs.held())
    if codes.state_count * actions.count > MOST_PAIRS:
        raise MclogError(
            f"with --epsilon, the policy would have a row for each of {actions.count:,} actions in each of "
            f"{codes.state_count:,} states, past the limit of {MOST_PAIRS:,}. Leave --epsilon out."
        )
    labels = actions.labels()
    action_ranks = ranks(labels)
    table, kept = np.zeros((codes.state_count, actions.count)), np.zeros(codes.state_count, bool)
    table[codes.state_of_pair, action_ranks[action_codes]] = probs
    kept[codes.state_of_pair] = keep
    table = (1 - epsilon) * table + epsilon / actions.count
    in_order = codes.state_of_pair[training.order]
    in_order = in_order[np.append(True, np.diff(in_order) != 0)]
    places, columns = np.nonzero(table[in_order])
    states = in_order[places]
    frame = pl.DataFrame([*codes.state_labels(states), *labels[np.argsort(action_ranks)[columns]]])
    return frame.with_columns(prob=table[states, columns], keep_behavior=kept[states])


def changes_frame(training: TrainingSet, learned: LearnedPolicy) -> pl.DataFrame:
    """The states where the policy expects to gain, most first: by `margin` times `visits`.

    `margin` is the learned policy's mean q less that of the logged actions. `logged_share` is how often the
    log has the action chosen.
    """
    codes, known = training.codes, ~np.isnan(learned.q)
    with np.errstate(all="ignore"):
        new, old = (
            training.of_state(np.where(known, shares * learned.q, 0)) / training.of_state(shares * known)
            for shares in (learned.probs, training.frequencies)
        )
    margin, visits = new - old, training.of_state(learned.visits).astype(np.int64)
    chosen = greedy_pairs(
        learned.probs, learned.visits, codes.state_of_pair, training.order, codes.state_count
    )
    chosen = chosen[margin[chosen] > TIE]
    chosen = chosen[np.argsort(-(margin * visits)[chosen], kind="stable")]
    numbers = {"margin": margin[chosen], "logged_share": training.frequencies[chosen]}
    labels = codes.pair_labels(chosen)
    labels = labels.rename({name: f"state_{name}" for name in numbers if name in labels})
    return labels.with_columns(*(nullable(*item) for item in numbers.items()), visits=visits[chosen])
