"""Counts, values and lists as messages spell them."""

from collections.abc import Iterable


def counted(count: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shown(value: object, width: int = 60) -> str:
    """One cell of a log, short enough for a message."""
    if isinstance(value, dict):
        text = ", ".join(f"{name}={shown(field)}" for name, field in value.items())
    elif isinstance(value, bool):
        text = str(value).lower()
    elif isinstance(value, bytes):
        text = value.hex()
    elif isinstance(value, float):
        text = f"{value:.9g}"
    else:
        text = "null" if value is None else str(value)
    return printable(text if len(text) <= width else text[: width - 1] + "…")


def listed(values: Iterable[object], most: int = 30) -> str:
    """`a, b, c and 4 more`."""
    items = list(values)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(shown(item) for item in items[:most]) + more
