"""Off-policy evaluation and Monte Carlo estimates from episode logs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mclog.errors import MclogError, UsageError

if TYPE_CHECKING:
    from mclog.api.check import check as check
    from mclog.api.compare import compare as compare
    from mclog.api.convert import convert as convert
    from mclog.api.estimate import estimate as estimate
    from mclog.api.improve import improve as improve
    from mclog.api.report import report as report
    from mclog.api.simulate import simulate as simulate
    from mclog.api.solve import solve as solve
    from mclog.estimators.base import Estimator as Estimator
    from mclog.estimators.base import Fit as Fit
    from mclog.simulators.writer import LogWriter as LogWriter

__version__ = "0.2.1"

_COMMANDS = ("estimate", "compare", "improve", "check", "report", "convert", "simulate", "solve")
# Loaded on first use, so that `mclog --help` pays for no numerical library.
_HOMES = {
    **{name: f"api.{name}" for name in _COMMANDS},
    "LogWriter": "simulators.writer",
    **dict.fromkeys(("Estimator", "Fit"), "estimators.base"),
}
__all__ = ["MclogError", "UsageError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mclog' has no attribute {name!r}")
    return getattr(import_module(f"mclog.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
