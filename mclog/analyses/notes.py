"""When a log cannot answer, in plain words."""

from collections.abc import Iterator

import numpy as np

from mclog.analyses.scores import Scores
from mclog.analyses.values import BEHAVIOR
from mclog.analyses.visits import Visits
from mclog.log.codes import StateActionIndex
from mclog.results.page import figure
from mclog.results.values import Note
from mclog.stats.moments import effective_size, mean_weight
from mclog.wording import counted, shown

FEW_EPISODES = 100
# Of the mean weight from 1.
FAR = 0.1
# An interval is wide at so many times the logging policy's, and states repeat at so many rows a pair.
WIDE, REPEATS = 4, 5


def behavior_notes(scores: Scores) -> Iterator[Note]:
    if scores.value(BEHAVIOR).width is None:
        cause = (
            "there is only one episode" if scores.values.reach.episodes == 1 else "every return is the same"
        )
        yield Note(
            "unknown_interval", f"No interval can be known: {cause}. --return-range LOW HIGH gives one."
        )
    if scores.values.segment_varies:
        message = f"{scores.values.by} changes within some episodes. Each counts under its first row's value."
        yield Note("segment_varies", message)


def weight_notes(scores: Scores, target: int, name: str = "the target") -> Iterator[Note]:
    cells = scores.values.overall[target]
    size, mean, episodes = effective_size(cells)[0], mean_weight(cells)[0], scores.values.reach.episodes
    if scores.estimator == "model":  # which uses no weights
        yield from _open_interval(scores, target, name)
        return
    if not size:
        yield Note(
            "no_matching_episodes",
            f"No logged episode could have come from {name}: each has an action that it never takes.",
        )
        return
    spelled = "beyond the range of a float" if mean in (0, np.inf) else figure(mean)
    if scores.impossible(target):
        yield Note(
            "impossible_probabilities",
            f"The mean weight of {name} is {spelled}, which true probabilities cannot give, so there is no "
            "interval and no verdict. The logged probabilities are not those that chose the actions, or the "
            "target's are wrong: see `mclog check`.",
        )
    if abs(mean - 1) > FAR:
        cause = "it mostly acts in ways that the log lacks" if mean < 1 else "a few episodes weigh too much"
        yield Note(
            "mean_weight_far_from_one",
            f"The mean weight of {name} is {spelled}, far from 1"
            + ("." if scores.impossible(target) else f": {cause}. Trust the interval, not the value."),
        )
    if size < FEW_EPISODES:
        yield Note(
            "few_effective_episodes",
            f"For {name}, the log's {counted(episodes, 'episode')} count as only {figure(size, 1)}. "
            "Log more, or with a policy closer to it.",
        )
    if episodes > 1 and (share := cells["top"][0] / cells["w"][0]) > 0.5:
        yield Note("dominant_episode", f"One episode holds {share:.0%} of the weight of {name}.")
    yield from _open_interval(scores, target, name)


def _open_interval(scores: Scores, target: int, name: str) -> Iterator[Note]:
    if (
        scores.value(target).width is None
        and scores.value(BEHAVIOR).width is not None
        and not scores.impossible(target)
    ):
        yield Note(
            "open_interval",
            f"The interval of {name} is open: episodes that the log lacks could earn any amount. "
            "Bound them with --return-range LOW HIGH.",
        )


def model_suggestion(codes: StateActionIndex, scores: Scores, targets: range) -> Iterator[Note]:
    """Where weights have spoiled an interval, and states repeat enough to count a model."""
    reach, usual = scores.values.reach, scores.value(BEHAVIOR).width
    repeat = codes.states.count and 0 < REPEATS * codes.pairs.count <= reach.steps
    if not (repeat and usual and reach.longest > 1):
        return
    widths = [scores.value(target).width for target in targets if not scores.impossible(target)]
    if any(width is None or width > WIDE * usual for width in widths):
        yield Note(
            "try_model",
            "States repeat in this log, so if they are Markov, `--estimator model` of estimate and compare "
            "can give a much narrower interval. It tests that assumption.",
        )


def coverage_notes(visits: Visits, codes: StateActionIndex, *, held_out: bool) -> Iterator[Note]:
    mass = visits.unlogged_mass(codes)
    if mass is None or not mass.any():
        return
    counts = visits.states.cells["visits"][: len(mass)]
    share = f"{100 * (mass @ counts) / counts.sum():.2g}".replace("1e+02", "100") + "% of its choices"
    where = ""
    if codes.states.count:
        worst = codes.state_labels((mass * counts).argmax(keepdims=True)).row(0, named=True)
        where = f", in {counted(int((mass > 0).sum()), 'state')} (most: {shown(worst)})"
    lack = "that the held-out episodes lack" if held_out else "that were never logged"
    yield Note("unlogged_actions", f"The target takes actions {lack}: {share}{where}.")
