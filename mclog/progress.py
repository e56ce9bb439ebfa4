"""How long work tells whoever is listening how far it has come. The library itself never prints."""

from collections.abc import Callable
from contextvars import ContextVar

Listener = Callable[[str, int, int | None], None]
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def announce(activity: str, done: int, total: int | None) -> None:
    """Say that `done` of `total` units of an activity are finished. Call it from the caller's thread."""
    if (listen := listener.get()) is not None:
        listen(activity, done, total)
