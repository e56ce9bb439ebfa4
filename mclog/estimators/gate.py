"""`--require-above` and `--require-below`: what a target's difference must be shown to be, for it to ship."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

from mclog.errors import UsageError
from mclog.log.roles import matching
from mclog.results.values import Outcome, Value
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

    def outcome(self, target: str, reward: str, behavior: float, difference: Value) -> Outcome:
        """An end of the interval that is open or unknown meets no requirement."""
        threshold, above = self.margin.given(behavior), self.side == "above"
        end = difference.ci_low if above else difference.ci_high
        passed = end is not None and (end > threshold if above else end < threshold)
        return Outcome(target, reward, self.side, threshold, end, passed)


def requirements(side: Literal["above", "below"], given: object) -> list[Requirement]:
    """From `X`, `REWARD=X`, a list of those, or a dict."""
    items = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    pairs = (
        given.items() if isinstance(given, Mapping) else (str(item).rpartition("=")[::2] for item in items)
    )
    option = f"--require-{side}"
    return [Requirement(side, str(name).strip() or None, Margin.checked(option, x)) for name, x in pairs]
