"""Several targets ranked beside the logging policy, with a winner only where the log shows one."""

import math

from mclog.analyses.evaluation import Scored
from mclog.analyses.notes import weight_notes
from mclog.analyses.values import BEHAVIOR
from mclog.results.comparison import LOGGING_POLICY, Candidate, Comparison


def comparison(scored: Scored) -> Comparison:
    """`scored` comes from a pass with `all_pairs`.

    Bonferroni's rule over k targets covers both claims: the k differences from the logging policy, and a
    winner, which to be false must beat the policy that is truly best in one of that policy's k pairs.
    """
    scores = scored.scores
    names = {BEHAVIOR: LOGGING_POLICY, **dict(enumerate(choice.name for choice in scored.evaluation.choices))}
    level = 1 - (1 - scores.level) / (len(names) - 1)
    values = {policy: scores.value(policy).value for policy in names}
    ranked = sorted(names, key=lambda policy: math.inf if (value := values[policy]) is None else -value)
    leader = ranked[0]
    shortfalls = {policy: scores.difference(policy, leader, level) for policy in ranked[1:]}
    targets = [
        Candidate(
            **vars(scores.target(policy, level)),
            name=names[policy],
            rank=rank,
            shortfall=shortfalls.get(policy),
        )
        for rank, policy in enumerate(ranked, 1)
        if policy != BEHAVIOR
    ]
    notes = [
        note
        for policy in ranked
        if policy != BEHAVIOR
        for note in weight_notes(scores, policy, names[policy])
    ]
    return Comparison(
        **scored.fields(notes),
        targets=targets,
        behavior_rank=ranked.index(BEHAVIOR) + 1,
        paired_level=level,
        winner=names[leader] if all(gap.sign == "worse" for gap in shortfalls.values()) else None,
    )
