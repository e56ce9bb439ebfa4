"""How an option is declared and checked, and the options that say how to read a log."""

import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args, get_origin

from mclog.errors import UsageError
from mclog.wording import printable

Names = str | Sequence[str] | None
# These options are shown before the others.
_LEADING = ("target", "output", "method", "episodes", "policy")


class Help(NamedTuple):
    text: str
    metavar: str | None = "COL"  # None if only Python can give it
    default: object = None
    repeatable: bool = False
    python: str = ""  # what the docstring adds to the text


class Option(NamedTuple):
    """A keyword that is declared as `name: Annotated[kind, Help(...)]`."""

    name: str
    kind: Any
    help: Help

    @classmethod
    def of(cls, name: str, annotation: object) -> "Option":
        kind, about = get_args(annotation)
        return cls(name, getattr(kind, "__forward_arg__", kind), about)

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that it takes, if it takes only some."""
        parts = (self.kind, *get_args(self.kind))
        return next((get_args(part) for part in parts if get_origin(part) is Literal), ())


def declared(group: type) -> dict[str, Option]:
    """The options of a TypedDict, in the order in which they are shown."""
    names = sorted(group.__annotations__, key=lambda name: name not in _LEADING)
    return {name: Option.of(name, group.__annotations__[name]) for name in names}


class Reading(TypedDict, total=False):
    """How to read a log. A role that is not named is found by its usual column names."""

    episode: Annotated[Names, Help("The episode's id; several columns as a,b.", repeatable=True)]
    step: Annotated[str | None, Help("The step counter.")]
    time: Annotated[str | None, Help("Order an episode's rows by this, and set any step column aside.")]
    state: Annotated[Names, Help("The state; several columns as a,b,c.", repeatable=True)]
    action: Annotated[str | None, Help("The action.")]
    reward: Annotated[
        Names, Help("The reward that followed the action. Of several, the first leads.", repeatable=True)
    ]
    cost: Annotated[str | None, Help("A cost, in place of a reward: it is negated.")]
    behavior_prob: Annotated[
        str | float | None, Help("The logging policy's probability of the action: a column, or a number.")
    ]
    behavior_logp: Annotated[str | None, Help("The same, as a natural logarithm.")]
    treatment_prob: Annotated[
        str | float | None, Help("Of two actions, the probability of the second (1, true) on every row.")
    ]
    target_prob: Annotated[Names, Help("The target policy's probability of the action.")]
    target_logp: Annotated[Names, Help("The same, as a natural logarithm.")]
    target_action: Annotated[Names, Help("The action that the target policy would take.")]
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
        Help("The row that holds an action's reward; last for one outcome an episode. By default same."),
    ]
    bins: Annotated[
        Mapping[str, int | Sequence[float]] | Sequence[str] | str | None,
        Help("Cut a state column, or say obs[2], into N bins or at edges a,b,c.", "COL=N", repeatable=True),
    ]
    estimate_behavior: Annotated[bool, Help("Estimate the logging policy's probabilities from the states.")]
    clip: Annotated[float | None, Help("Cap each ratio. The weight that this removes counts as unseen.", "W")]
    bandwidth: Annotated[
        float | None, Help("With --density, how far from --target-action an action counts.", "H")
    ]
    regressor: Annotated[object, Help("A model in scikit-learn's style, to fit values on features.", None)]
    classifier: Annotated[object, Help("The same, to fit probabilities.", None)]
    format: Annotated[
        Literal["rllib", "minari", "vw"] | None, Help("Another tool's format, where it is not recognised.")
    ]


def option(keyword: str, value: object = None) -> str:
    """A keyword as a command-line option, with its value quoted for a shell: `--time 'Event time'`."""
    name = "--" + keyword.replace("_", "-")
    return name if value is None else f"{name} {shlex.quote(printable(str(value)))}"


def checked_reading(reading: Reading) -> Reading:
    """Refuse a number that is out of range, or has no use."""
    for name, least in (("clip", 1), ("bandwidth", 0)):
        if (number := reading.get(name)) is not None:
            check_number(name, number, least, math.inf, strict=True)
    if reading.get("bandwidth") and not reading.get("density"):
        raise UsageError("--bandwidth is for continuous actions, so it needs --density and --target-action.")
    return reading


def check_choice(name: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise UsageError(f"{option(name)} takes {', '.join(allowed)}, not {value!r}.")


def check_number(name: str, value: object, low: float, high: float, *, strict: bool = False) -> None:
    """Refuse what is not a number from `low` to `high`, or with `strict`, between them."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (low < number < high if strict else low <= number <= high):
        allowed = f"({low:g}, {high:g})" if strict else f"[{low:g}, {high:g}]"
        raise UsageError(f"{option(name)} must be in {allowed}, not {value!r}.")
