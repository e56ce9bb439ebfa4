"""The options of an evaluation, checked once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mclog.errors import UsageError
from mclog.estimators import ESTIMATORS, INTERVALS
from mclog.estimators.base import Estimator
from mclog.estimators.gate import Margin, Requirement, requirements
from mclog.estimators.importance_sampling import IMPORTANCE_SAMPLING
from mclog.estimators.per_decision import PER_DECISION
from mclog.log.log import Log
from mclog.options import check_choice, check_number
from mclog.policies.holdout import Holdout


@dataclass(frozen=True)
class Settings:
    """The first of the `estimators` is the headline. With none, `auto` is."""

    gamma: float = 1.0
    level: float = 0.95
    return_range: tuple[float, float] | None = None
    missing_states: str = "error"
    in_sample: bool = False
    interval: str = "default"
    seed: int = 0
    quantiles: tuple[float, ...] = ()
    cvar: tuple[float, ...] = ()
    estimators: tuple[Estimator, ...] = ()
    q_columns: int = 0  # how many were given
    requirements: tuple[Requirement, ...] = ()
    detect: Margin | None = None

    @classmethod
    def checked(
        cls,
        *,
        estimator: object = None,
        q_column: object = None,
        v_column: object = None,
        require_above: object = None,
        require_below: object = None,
        detect: object = None,
        **keywords: Any,
    ) -> Self:
        """From the library's keywords."""
        given = cls(**keywords)
        check_number("gamma", given.gamma, 0, 1)
        check_number("level", given.level, 0, 1, strict=True)
        check_choice("missing_states", given.missing_states, ("error", "behavior"))
        check_choice("interval", given.interval, INTERVALS)
        q, v = ([str(name) for name in several(names, split=False)] for names in (q_column, v_column))
        if len(q) != len(v):
            raise UsageError("--q-column and --v-column go together: give both, once for each target.")
        return replace(
            given,
            gamma=float(given.gamma),
            return_range=_return_range(given.return_range, given.interval),
            seed=Holdout.checked(0, given.seed).seed,
            quantiles=_probabilities("quantiles", given.quantiles),
            cvar=_probabilities("cvar", given.cvar),
            estimators=_estimators(estimator, list(zip(q, v, strict=True))),
            q_columns=len(q),
            requirements=(*requirements("above", require_above), *requirements("below", require_below)),
            detect=None if detect is None else Margin.checked("--detect", detect),
        )

    def refuse_clashes(self, log: Log, targets: int) -> None:
        """With this log, and with so many targets."""
        if self.q_columns not in (0, targets):
            raise UsageError(f"give --q-column and --v-column once for each target: {targets} here.")
        if len(log.reward_names) > 1 and (self.q_columns or self.interval == "bound"):
            option = "--q-column" if self.q_columns else "--interval bound"
            raise UsageError(f"{option} belongs to one reward. Score the rewards one at a time.")
        if self.interval == "bound" and "sample_weight" in log.roles:
            raise UsageError(
                f"--interval bound needs episodes that count alike, and {log.roles['sample_weight']} gives "
                "them sample weights. Use the default interval."
            )
        if self.detect and not (targets and self.detect.number):
            raise UsageError(
                "--detect takes a difference other than 0, between a --target and the logging policy."
            )
        if self.requirements and not targets:
            raise UsageError(
                "a requirement is of a target's difference from the logging policy. Give --target."
            )
        for requirement in self.requirements:
            requirement.reward_among(log.reward_names)


def several(given: object, *, split: bool = True) -> list[Any]:
    """A keyword that takes one value or a list. With `split`, text is cut at its commas."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    parts = (map(str.strip, item.split(",")) if split and isinstance(item, str) else [item] for item in items)
    return [part for some in parts for part in some if part is not None]


def built_in(name: str, *, rare_states: bool = False, fitted_behavior: bool = False) -> Estimator:
    """The estimator of this name, in the form that suits the log.

    Those that have a model are imported only when named, as scipy is slow to load.
    """
    # The errors of fitted probabilities bias importance sampling. A doubly robust estimate feels only their
    # product with the errors of q.
    if name == "auto" and fitted_behavior:
        name = "doubly_robust"
    if name == "model":
        from mclog.estimators import fitted_model, model_based

        return fitted_model.MODEL if rare_states else model_based.MODEL
    if name.endswith("doubly_robust"):
        from mclog.estimators import doubly_robust, fitted_reward

        return (fitted_reward if rare_states or fitted_behavior else doubly_robust).DOUBLY_ROBUST[name]
    return (IMPORTANCE_SAMPLING | PER_DECISION)[name]


def is_built_in(estimator: Estimator) -> bool:
    """Whether it is what its name means by default, and not a user's own or one with the user's q."""
    return estimator.name in ESTIMATORS and estimator is built_in(estimator.name)


def _estimators(given: object, columns: list[tuple[str, str]]) -> tuple[Estimator, ...]:
    found: dict[str, Any] = {}
    for item in several(given) or ["doubly_robust"] * bool(columns):
        if isinstance(item, Estimator):
            estimator = item() if isinstance(item, type) else item
            if estimator.name in ESTIMATORS or estimator.name in found:
                raise UsageError(f"there is another estimator named {estimator.name!r}. Give yours its own.")
            found[estimator.name] = estimator
        else:
            name = item.lower().replace("-", "_") if isinstance(item, str) else item
            check_choice("estimator", name, (*ESTIMATORS, "all"))
            found |= {each: built_in(each) for each in (ESTIMATORS if name == "all" else [name])}
    if columns:
        from mclog.estimators.doubly_robust import ColumnQ

        robust = {name: each for name, each in ColumnQ(columns).estimators().items() if name in found}
        if not robust:
            raise UsageError("--q-column and --v-column serve only the doubly robust estimators. Name one.")
        found |= robust
    return tuple(found.values())


def _return_range(given: tuple[float, float] | None, interval: str) -> tuple[float, float] | None:
    if interval == "bound" and (given is None or not np.isfinite(given).all()):
        raise UsageError("--interval bound needs finite bounds on any return: --return-range LOW HIGH.")
    if given is None:
        return None
    if np.shape(given) != (2,) or not given[0] < given[1]:
        raise UsageError(f"--return-range takes LOW HIGH, with LOW below HIGH, not {given}.")
    return float(given[0]), float(given[1])


def _probabilities(name: str, given: object) -> tuple[float, ...]:
    numbers = []
    for item in several(given):
        try:
            number = float(item[:-1]) / 100 if str(item).endswith("%") else float(item)
        except (TypeError, ValueError):
            raise UsageError(f"--{name} takes probabilities such as 0.05,0.5, not {item!r}.") from None
        check_number(name, number, 0, 1, strict=True)
        numbers.append(float(np.round(number, 15)))
    return tuple(dict.fromkeys(numbers))
