"""`--require-above`, `--require-below` and `--detect`: the difference that a log must show."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mclog.errors import UsageError
from mclog.estimators.base import BEHAVIOR, ScoredLog
from mclog.log.roles import matching
from mclog.results.values import Outcome, RewardValues, Value
from mclog.stats.intervals import detectable, doubt, growth_needed, sequential_level
from mclog.wording import listed, shown


class Margin(NamedTuple):
    """A size of difference: a number, or a share of the size of the logging policy's value."""

    number: float
    relative: bool

    @classmethod
    def checked(cls, option: str, given: object) -> Self:
        text = str(given).strip().replace("−", "-")
        try:
            number = float(text.removesuffix("%"))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise UsageError(
                f"{option} takes a number or a percentage, such as 0.01 or -2%, not {shown(given)}."
            )
        return cls(number / 100, True) if text.endswith("%") else cls(number, False)

    def given(self, behavior: float) -> float:
        """In the reward's own units."""
        return self.number * abs(behavior) if self.relative else self.number


class Requirement(NamedTuple):
    """The interval of the difference must lie wholly on this `side` of the margin."""

    side: Literal["above", "below"]
    reward: str | None  # None for the first
    margin: Margin

    def reward_among(self, names: Sequence[str]) -> str:
        found = names[:1] if self.reward is None else matching(self.reward, names)
        if len(found) != 1:
            raise UsageError(
                f"--require-{self.side} names {shown(self.reward)}, but the rewards are: {listed(names)}. "
                "Name each with --reward."
            )
        return found[0]


def requirements(side: Literal["above", "below"], given: object) -> list[Requirement]:
    """From `X`, `REWARD=X`, a list of those, or a dict."""
    items = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    pairs = (
        given.items() if isinstance(given, Mapping) else (str(item).rpartition("=")[::2] for item in items)
    )
    option = f"--require-{side}"
    return [Requirement(side, str(name).strip() or None, Margin.checked(option, x)) for name, x in pairs]


def outcomes(
    required: Sequence[Requirement], rewards: Mapping[str, RewardValues], names: Sequence[str]
) -> Iterator[Outcome]:
    """Of each requirement and target. An end of the interval that is open or unknown meets none."""
    for requirement in required:
        values, side = rewards[reward := requirement.reward_among(list(rewards))], requirement.side
        threshold = requirement.margin.given(values.behavior.value or 0.0)
        for name, target in values.named(names[0]):
            end = target.difference.ci_low if side == "above" else target.difference.ci_high
            met = end is not None and (end > threshold if side == "above" else end < threshold)
            yield Outcome(name, reward, side, threshold, end, met)


def passed(judged: Sequence[Outcome]) -> bool | None:
    """Whether some target meets every requirement. As it must meet all, their number needs no allowance."""
    failing = {outcome.target for outcome in judged if not outcome.passed}
    return any(outcome.target not in failing for outcome in judged) if judged else None


def sensitivity(
    log: ScoredLog, target: int, difference: Value, level: float, detect: Margin | None
) -> dict[str, Any]:
    """The difference that this log could show, and the size of log that would show the one to `detect`."""
    if not difference.width:
        return {"detectable": None, "episodes_needed": None}
    margin, now, episodes, needed = difference.width / 2, log.single_look(level), log.extremes.episodes, None
    error = float(np.fmin(log.paired.errors(target, BEHAVIOR).error[0], np.inf))
    # No size of log shows what its unlogged actions earn.
    unlogged = float(log.paired.unlogged(target)[0])
    blind = unlogged and unlogged * float(doubt(log.paired.evidence(target), log.bounds).reach.mean())
    is_asked = detect and not (log.sample.reward and not detect.relative)
    if detect and is_asked and (wanted := abs(detect.given(log.behavior_value)) - blind) > 0:
        # A small log's own error is uncertain, which costs power on average.
        needed, wanted = episodes, wanted / (1 + max(log.paired.evidence(target).size[0], 1) ** -0.5)
        for _ in range(4):  # a sequential level depends on the size of log
            later = sequential_level(level, needed) if log.sequential else level
            needed = math.ceil(episodes * growth_needed(wanted, max(margin - blind, 0), error, now, later))
    return {"detectable": detectable(margin, error, now), "episodes_needed": needed}
