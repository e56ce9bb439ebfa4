"""When a log cannot answer, in plain words."""

from collections.abc import Iterator

import numpy as np

from mclog.results.page import figure
from mclog.results.values import Note
from mclog.stats.moments import WeightedMoments, effective_size, mean_weight
from mclog.wording import counted

FEW_EPISODES = 100
# Of the mean weight from 1.
FAR = 0.1


def weight_notes(cells: WeightedMoments, name: str, *, refuted: bool) -> Iterator[Note]:
    """What is wrong with the weights of one target. `refuted` ones cannot come from true probabilities."""
    size, mean, episodes = effective_size(cells)[0], mean_weight(cells)[0], int(cells["visits"][0])
    if not size:
        yield Note(
            "no_matching_episodes",
            f"No logged episode could have come from {name}: each has an action that it never takes.",
        )
        return
    if abs(mean - 1) > FAR:
        spelled = "beyond the range of a float" if mean in (0, np.inf) else figure(mean)
        cause = "it mostly acts in ways that the log lacks" if mean < 1 else "a few episodes weigh too much"
        yield Note(
            "mean_weight_far_from_one",
            f"The mean weight of {name} is {spelled}, far from 1"
            + ("." if refuted else f": {cause}. Trust the interval, not the value."),
        )
    if size < FEW_EPISODES:
        yield Note(
            "few_effective_episodes",
            f"For {name}, the log's {counted(episodes, 'episode')} count as only {figure(size, 1)}. "
            "Log more, or with a policy closer to it.",
        )
    if episodes > 1 and (share := cells["top"][0] / cells["w"][0]) > 0.5:
        yield Note("dominant_episode", f"One episode holds {share:.0%} of the weight of {name}.")


def open_interval(name: str) -> Note:
    return Note(
        "open_interval",
        f"The interval of {name} is open: episodes that the log lacks could earn any amount. "
        "Bound them with --return-range LOW HIGH.",
    )


def unknown_interval(episodes: int) -> Note:
    cause = "there is only one episode" if episodes == 1 else "every return is the same"
    return Note("unknown_interval", f"No interval can be known: {cause}. --return-range LOW HIGH gives one.")


TABLES_SKIPPED = {
    "states": Note(
        "tables_skipped",
        "The states hardly repeat, so the tables are skipped. "
        "Group states with --bins, or insist with --tables.",
    ),
    "actions": Note(
        "tables_skipped", "The actions hardly repeat, so their table is skipped. Insist with --tables."
    ),
}
TRY_MODEL = Note(
    "try_model",
    "States repeat in this log, so if they are Markov, `--estimator model` can give a much narrower "
    "interval. It tests that assumption.",
)
ESTIMATED_BEHAVIOR = Note(
    "estimated_behavior",
    "The logging policy's probabilities were estimated, by counting actions in each state. "
    "If it acted on anything that the state lacks, the values are biased.",
)
NO_TARGET = Note("no_target", "With no target, --estimator has nothing to estimate. Give one with --target.")
BOOTSTRAP = Note(
    "bootstrap", "A bootstrap cannot see weights that the log lacks, so its intervals are often too narrow."
)
