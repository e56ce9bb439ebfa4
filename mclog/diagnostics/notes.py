"""When a log cannot answer, in plain words."""

from collections.abc import Iterator, Mapping

import numpy as np

from mclog.results.page import figure
from mclog.results.values import Note
from mclog.stats.paired import Support
from mclog.wording import counted

FEW_EPISODES, FEW_UNITS = 100, 10
# Of the mean weight from 1.
FAR = 0.1


def _spelled(mean: float) -> str:
    return "beyond the range of a float" if mean in (0, np.inf) else figure(mean)


def _small_share(share: float) -> str:
    return f"only {share:.1%}" if share >= 0.001 else "under 0.1%"


def weight_notes(support: Support, name: str, *, lacking: bool, refuted: bool) -> Iterator[Note]:
    """What is wrong with the weights of one target.

    They are `lacking` if they fall short of 1 by more than chance, and `refuted` if they cannot come from
    true probabilities.
    """
    mean, size, share, episodes = (float(numbers[0]) for numbers in support)
    if not size:
        yield Note(
            "no_matching_episodes",
            f"No logged episode could have come from {name}: each has an action that it never takes.",
        )
        return
    if abs(mean - 1) > FAR:
        cause = "it often acts in ways that the log lacks" if mean < 1 else "a few episodes weigh too much"
        yield Note(
            "mean_weight_far_from_one",
            f"The mean weight of {name} is {_spelled(mean)}, far from 1"
            + ("." if refuted else f": {cause}. Trust the interval, not the value."),
        )
    elif lacking:
        yield Note(
            "missing_weight",
            f"The mean weight of {name} is {figure(mean)}, below 1 by more than chance: on some rows it "
            "takes actions that the logging policy could not. Only the interval allows for that.",
        )
    if size < FEW_EPISODES:
        yield Note(
            "few_effective_episodes",
            f"For {name}, the log's {counted(int(episodes), 'episode')} count as only {figure(size, 1)}. "
            "Log more, or with a policy closer to it.",
        )
    if episodes > 1 and share > 0.5:
        yield Note("dominant_episode", f"One episode holds {share:.0%} of the weight of {name}.")


def no_value(supports: Mapping[str, Support]) -> Note:
    """Of all the targets, by name, whose values would rest on nothing."""
    causes = [
        f"No value is given for {name}: "
        + (f"the log holds {_small_share(mean)}" if mean < 0.1 else f"one episode holds {share:.0%}")
        + " of its weight."
        for name, ((mean,), _, (share,), _) in supports.items()
    ]
    return Note(
        "no_value", f"{' '.join(causes)} The raw estimates are not to be trusted. Log with a closer policy."
    )


def unit_notes(column: str, units: int, *, tables: bool) -> Iterator[Note]:
    """Of a log in which some units have several episodes."""
    if units < FEW_UNITS:
        yield Note(
            "few_units",
            f"The intervals go by {column}, which has only {counted(units, 'value')}. If episodes that "
            "share one are independent, use --unit none.",
        )
    if tables:
        yield Note(
            "unit_tables",
            f"Episodes that share a {column} are not independent, so the tables' rows have no intervals. "
            "--by gives intervals that allow for it.",
        )


def truncated_tables(gamma: float) -> Note:
    meaning = (
        "Episodes were cut off, but the tables' values and intervals are those of the task that goes on."
        if gamma < 1
        else "Episodes were cut off, so at γ = 1 a table's row is the return from a visit until the cut."
    )
    return Note("truncated_tables", meaning)


def heavy_tail(side: str) -> Note:
    return Note(
        "heavy_tail",
        f"The {side} tail of the returns is so long that their variance looks infinite, so that end of each "
        "value's interval is open. Cap the rewards, or bound the returns with --return-range LOW HIGH.",
    )


def outside_range(name: str, value: float, low: float, high: float) -> Note:
    message = f"The value of {name}, {figure(value)}, lies outside every return seen: {low:g} to {high:g}."
    return Note("outside_range", message)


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
        "The states hardly repeat, so there are no tables of values by state. "
        "Group states with --bins, or insist with --tables.",
    ),
    "actions": Note(
        "tables_skipped",
        "The actions hardly repeat, so there is no table of their values. Insist with --tables.",
    ),
}
ALL_TRUNCATED = Note(
    "all_truncated",
    "Every episode was cut off, so the policies' values count only the rewards up to the cut.",
)
TRY_MODEL = Note(
    "try_model",
    "States repeat in this log, so if they are Markov, --estimator model can give a much narrower "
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
