"""A policy's value, and the notes that go with it."""

import math
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["better", "worse", "inconclusive"]


def finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


@dataclass(frozen=True)
class Note:
    """Something that the reader should know. `code` is for programs."""

    code: str
    message: str


@dataclass(frozen=True)
class Value:
    """None stands for no evidence, or for an end of the interval that is open or unknown."""

    value: float | None
    ci_low: float | None
    ci_high: float | None

    @classmethod
    def of(cls, value: float, low: float, high: float) -> "Value":
        return cls(finite(value), finite(low), finite(high))

    def __neg__(self) -> "Value":
        return Value(
            *(None if number is None else -number for number in (self.value, self.ci_high, self.ci_low))
        )

    @property
    def sign(self) -> Verdict:
        """Of a difference: `better` or `worse` only when the interval excludes 0."""
        if self.ci_low is not None and self.ci_low > 0:
            return "better"
        return "worse" if self.ci_high is not None and self.ci_high < 0 else "inconclusive"

    @property
    def width(self) -> float | None:
        return None if self.ci_low is None or self.ci_high is None else self.ci_high - self.ci_low


@dataclass(frozen=True, kw_only=True)
class Risk:
    """Of the return, by probability. None unless asked for."""

    quantiles: dict[float, float | None] | None = None
    cvar: dict[float, float | None] | None = None


@dataclass(frozen=True)
class PolicyValue(Risk, Value):
    """A policy's value, and its risk."""


@dataclass(frozen=True)
class TargetValue(PolicyValue):
    """A target's value by the headline `estimator`. `difference` is that minus the logging policy's.

    `detectable` is the true difference that this log would show four times in five, and `episodes_needed` the
    size of log that would so show the one given as `detect`. They are None where the interval is open.
    """

    estimator: str
    verdict: Verdict
    difference: Value
    ess: float
    mean_weight: float | None
    estimates: dict[str, float | None]
    detectable: float | None
    episodes_needed: int | None


@dataclass(frozen=True)
class RewardValues:
    """The policies' values for one of several rewards. A comparison has `targets`, by name, for `target`."""

    behavior: PolicyValue
    target: TargetValue | None
    targets: dict[str, TargetValue] | None

    def named(self, name: str) -> list[tuple[str, TargetValue]]:
        """Each target with its name, or the only one with this name."""
        return [(name, self.target)] if self.target else list((self.targets or {}).items())


@dataclass(frozen=True)
class Outcome:
    """Whether the `bound` of a difference's interval lies on the required `side` of the `threshold`."""

    target: str
    reward: str
    side: Literal["above", "below"]
    threshold: float
    bound: float | None
    passed: bool
