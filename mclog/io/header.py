"""Finds the row of column names in a sheet or a text file, below any title and notes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

HEAD_ROWS = 200
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?%?", re.I)


def commonest(counts: Iterable[int]) -> int:
    """The most frequent count; of several, the largest."""
    return max(Counter(counts).items(), key=lambda item: item[::-1], default=(0, 0))[0]


def header_row(rows: Sequence[Sequence[str]]) -> int | None:
    """The index of the header among a table's first rows of stripped cells, or None if all are empty.

    It is the first row that is as wide and as full as the rows usually are.
    """
    used = [n for n, row in enumerate(rows) if any(row)]
    if not used:
        return None
    body = [n for n in used if not rows[n][0].startswith("#")] or used
    width = commonest(len(rows[n]) for n in body)
    full = commonest(_filled(rows[n]) for n in body if len(rows[n]) == width)
    full = max(full, min(2, max(_filled(rows[n]) for n in body if len(rows[n]) == width)))
    first = next(n for n in body if len(rows[n]) == width and _filled(rows[n]) >= full)
    # Numbers there mean data, if just above it are names: a header that is commented or leaves some out.
    # Rows of data with an empty cell may lie between the two.
    sparse = {
        n for n in used if len(rows[n]) == width and _has_number(rows[n]) and 2 * _filled(rows[n]) > full
    }
    above = max((n for n in used if n < first and n not in sparse), default=None)
    if above is not None and _has_number(rows[first]) and not _has_number(rows[above]):
        return above if _filled(rows[above]) > max(1, full / 2) else first
    return first


def column_names(header: Sequence[str]) -> dict[int, str]:
    """The name at each position that has one. An unnamed column, such as pandas' index, is left out."""
    names = [header[0].removeprefix("# "), *header[1:]]
    return {position: name for position, name in enumerate(names) if name}


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _has_number(row: Sequence[str]) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in row)
