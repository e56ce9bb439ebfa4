"""The reading options, declared once for every command and library call that takes a log."""

import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Annotated, Literal, NamedTuple, TypedDict, get_args, get_origin

from mclog.errors import UsageError
from mclog.wording import printable


class Help(NamedTuple):
    text: str
    metavar: str = "COL"
    repeatable: bool = False


class Reading(TypedDict, total=False):
    """How to read a log. A role that is not named is found by its usual column names."""

    episode: Annotated[str | Sequence[str] | None, Help("The episode's id; several columns as a,b.")]
    step: Annotated[str | None, Help("The step counter.")]
    time: Annotated[str | None, Help("Order an episode's rows by this, and set any step column aside.")]
    state: Annotated[str | Sequence[str] | None, Help("The state; several columns as a,b,c.")]
    action: Annotated[str | None, Help("The action.")]
    reward: Annotated[
        str | Sequence[str] | None,
        Help("The reward that followed the action. Repeat it for several; the first leads.", repeatable=True),
    ]
    cost: Annotated[str | None, Help("A cost, in place of a reward: it is negated.")]
    behavior_prob: Annotated[
        str | float | None, Help("The logging policy's probability of the action: a column, or a number.")
    ]
    behavior_logp: Annotated[str | None, Help("The same, as a natural logarithm.")]
    treatment_prob: Annotated[
        str | float | None, Help("Of two actions, the probability of the second (1, true) on every row.")
    ]
    target_prob: Annotated[str | Sequence[str] | None, Help("The target policy's probability of the action.")]
    target_logp: Annotated[str | Sequence[str] | None, Help("The same, as a natural logarithm.")]
    target_action: Annotated[str | None, Help("The action that the target policy would take.")]
    available: Annotated[str | None, Help("The actions that could be taken: a list, or their number.")]
    unit: Annotated[str | None, Help("What is independent, such as a user; none for each episode.")]
    sample_weight: Annotated[str | None, Help("How many episodes this one stands for; none for one each.")]
    terminated: Annotated[str | None, Help("True on the last step of an episode that ended.")]
    truncated: Annotated[str | None, Help("True on the last step of an episode that a time limit cut off.")]
    bandit: Annotated[bool, Help("Each row is an episode of its own.")]
    density: Annotated[bool, Help("Probabilities are densities, and may exceed 1.")]
    ids_per_file: Annotated[bool, Help("The same episode id in two files means two episodes.")]
    unfinished: Annotated[
        Literal["drop", "keep"] | None, Help("What to do with episodes that lack their start or their end.")
    ]
    reward_row: Annotated[
        Literal["same", "next", "last"],
        Help("The row that holds an action's reward; last for one outcome an episode.  [default: same]"),
    ]
    bins: Annotated[
        Mapping[str, int | Sequence[float]] | Sequence[str] | str | None,
        Help(
            "Cut a state column, or an element such as obs[2], into N bins or at edges a,b,c.", "COL=N", True
        ),
    ]
    estimate_behavior: Annotated[bool, Help("Estimate the logging policy's probabilities from the states.")]
    clip: Annotated[float | None, Help("Cap each ratio. The weight that this removes counts as unseen.", "W")]
    bandwidth: Annotated[
        float | None, Help("With --density, how far from --target-action an action counts.", "H")
    ]
    # Estimators in scikit-learn's style, which only Python can give.
    regressor: Annotated[object, None]
    classifier: Annotated[object, None]
    format: Annotated[
        Literal["rllib", "minari", "vw"] | None, Help("Another tool's format, where it is not recognised.")
    ]


def option(keyword: str, value: object = None) -> str:
    """A keyword as a command-line option, with its value quoted for a shell: `--time 'Event time'`."""
    name = "--" + keyword.replace("_", "-")
    return name if value is None else f"{name} {shlex.quote(printable(str(value)))}"


def checked_reading(reading: Reading) -> Reading:
    """Refuse a keyword that is no reading option, and a value that is not among its choices."""
    for name, value in reading.items():
        if name not in Reading.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is not None and (allowed := choices(name)):
            check_choice(name, value, allowed)
    for name, least in (("clip", 1), ("bandwidth", 0)):
        if (number := reading.get(name)) is not None:
            check_number(name, number, least, math.inf, strict=True)
    if reading.get("bandwidth") and not reading.get("density"):
        raise UsageError("--bandwidth is for continuous actions, so it needs --density and --target-action.")
    return reading


def choices(name: str) -> tuple[str, ...]:
    """The words that a reading option takes, if it takes only some."""
    kind = get_args(Reading.__annotations__[name])[0]
    return next((get_args(part) for part in (kind, *get_args(kind)) if get_origin(part) is Literal), ())


def check_choice(name: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise UsageError(f"{option(name)} takes {', '.join(allowed)}, not {value!r}.")


def check_number(name: str, value: object, low: float, high: float, *, strict: bool = False) -> None:
    """Refuse what is not a number from `low` to `high`, or with `strict`, between them."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (low < number < high if strict else low <= number <= high):
        allowed = f"({low:g}, {high:g})" if strict else f"[{low:g}, {high:g}]"
        raise UsageError(f"{option(name)} must be in {allowed}, not {value!r}.")
