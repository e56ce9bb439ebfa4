"""Which estimators, which kind of interval and which measures of risk are asked for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mclog.errors import UsageError
from mclog.options import check_choice, check_number
from mclog.policies.provenance import Split
from mclog.results.values import ESTIMATORS, INTERVALS

PER_DECISION = ("per_decision", "weighted_per_decision")
DOUBLY_ROBUST = ("doubly_robust", "weighted_doubly_robust")


@dataclass(frozen=True)
class Request:
    """The first estimator is the headline. `q_columns` and `v_columns` have a name a target, or none."""

    estimators: tuple[str, ...] = ("weighted",)
    interval: str = "default"
    quantiles: tuple[float, ...] = ()
    cvar: tuple[float, ...] = ()
    seed: int = 0
    q_columns: tuple[str, ...] = ()
    v_columns: tuple[str, ...] = ()
    states_repeat: bool = True  # until a pass has shown otherwise

    @classmethod
    def checked(
        cls,
        estimator: object,
        interval: str,
        quantiles: object,
        cvar: object,
        seed: int,
        q: object,
        v: object,
    ) -> Self:
        """From the library's keywords, each of which may be one value or several."""
        q_columns, v_columns = (tuple(map(str, _several(names, split=False))) for names in (q, v))
        if len(q_columns) != len(v_columns):
            raise UsageError("--q-column and --v-column go together: give both, once for each target.")
        names: list[str] = []
        for name in _several(estimator) or ["doubly_robust" if q_columns else "weighted"]:
            name = name.lower().replace("-", "_") if isinstance(name, str) else name
            check_choice("estimator", name, (*ESTIMATORS, "all"))
            names += ESTIMATORS if name == "all" else [name]
        if q_columns and not set(names) & set(DOUBLY_ROBUST):
            raise UsageError("--q-column and --v-column serve only the doubly robust estimators. Name one.")
        check_choice("interval", interval, INTERVALS)
        if interval == "bootstrap" and names[0] == "model":
            raise UsageError(
                "--interval bootstrap does not refit the model. Leave it out: model has its own."
            )
        risks = _probabilities("quantiles", quantiles), _probabilities("cvar", cvar)
        return cls(
            tuple(dict.fromkeys(names)), interval, *risks, Split.checked(0, seed).seed, q_columns, v_columns
        )

    @property
    def headline(self) -> str:
        return self.estimators[0]

    def wants(self, *estimators: str) -> bool:
        return any(name in self.estimators for name in estimators)

    @property
    def cross_fits(self) -> bool:
        return self.wants(*DOUBLY_ROBUST) and not self.q_columns

    @property
    def counted(self) -> list[str]:
        """The estimators that need the counted model."""
        needing = ("model", *(DOUBLY_ROBUST if self.cross_fits else ()))
        return [name for name in self.estimators if name in needing]


def _several(given: object, *, split: bool = True) -> list[Any]:
    items = (
        []
        if given is None
        else [given]
        if isinstance(given, str) or not isinstance(given, Iterable)
        else given
    )
    parts = (item.split(",") if split and isinstance(item, str) else [item] for item in items)
    return [part.strip() if split and isinstance(part, str) else part for some in parts for part in some]


def _probabilities(name: str, given: object) -> tuple[float, ...]:
    numbers = []
    for item in _several(given):
        try:
            number = float(item[:-1]) / 100 if str(item).endswith("%") else float(item)
        except (TypeError, ValueError):
            raise UsageError(f"--{name} takes probabilities such as 0.05,0.5, not {item!r}.") from None
        check_number(name, number, 0, 1, strict=True)
        numbers.append(float(np.round(number, 15)))
    return tuple(dict.fromkeys(numbers))
