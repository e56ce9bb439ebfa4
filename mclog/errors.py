"""The errors that users see."""

from importlib import import_module
from types import ModuleType


class MclogError(Exception):
    """The input cannot give a right answer. The message names the place, the value and the way out."""


class UsageError(MclogError, ValueError):
    """An option is out of range, or contradicts another."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MclogError(
            f"this needs the package {module}, which the '{extra}' extra installs: "
            f'in a checkout of mclog, run pip install ".[{extra}]".'
        ) from error
