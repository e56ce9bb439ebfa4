"""What people and spreadsheets put around a table: a title above it, totals below it, formulas in it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import polars as pl

from mclog.errors import MclogError
from mclog.wording import shown

HEAD_ROWS = 200
END_ROWS = 8
_SUMMARY = re.compile(
    r"(grand |sub-?(?=total))?(totals?|sum|average|avg|mean|median|count|min(imum)?|max(imum)?|overall|all"
    r"|(gesamt)?(summe|ergebnis)|gesamt|mittelwert|somme|moyenne|totale?|totaal|suma|итого|всего|合计|合計)"
    r"( général| general| result)?\W*",
    re.I,
)
# Apostrophes before the sign count too, or text that really starts with one could not be told apart.
_FORMULA = r"'*[=+\-@\t\r]"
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


def header_hint(columns: Sequence[str]) -> str:
    """For a message about a missing column: a sentence if the names look like a row of data, or else ""."""
    cells = [cell for name in columns for cell in re.split(r"[\s,;]+", name.strip())]
    values = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    if 3 * len(values) < len(cells) or not values:
        return ""
    return " The file seems to have no header, as its first row holds values. Add a row of column names."


def may_be_summary(row: Sequence[str | None]) -> bool:
    """Whether a row is only numbers, with a word such as Total or after an empty first cell."""
    words = [cell for cell in row if cell and not _NUMBER.fullmatch(cell.strip("$€£¥() "))]
    return all(map(_SUMMARY.fullmatch, words)) if words else any(row) and not row[0]


def refuse_summary(rows: pl.DataFrame, name: str, skipped: int = 0) -> None:
    """Refuse a table of text if a row at either end sums up the others. `skipped` rows came before these.

    A state or an action may be called `average` too, so the rest of the row must bear the word out.
    """
    ends = [n for n in range(rows.height)[-END_ROWS:] if may_be_summary(rows.row(n))]
    ends += [0] if rows.height and not skipped and may_be_summary(rows.row(0)) else []
    others = rows.filter(~pl.int_range(pl.len()).is_in(ends))
    for n in ends if others.height else []:
        row, numbers = rows.row(n), [_rough_numbers(column) for column in others]
        figures = [(_rough_numbers(c[n : n + 1])[0], rest) for c, rest in zip(rows, numbers, strict=True)]
        figures = [(figure, rest) for figure, rest in figures if figure is not None]
        gaps = [at for at, cell in enumerate(row) if not cell and not others[:, at].has_nulls()]
        words = {at: word for at, cell in enumerate(row) if (word := _SUMMARY.fullmatch(cell or ""))}
        if words:
            is_summary = any(word[1] for word in words.values()) or (
                all((rows[:, at] == row[at]).sum() == 1 for at in words)
                and (
                    skipped > 0
                    or any(not numbers[at].has_nulls() for at in words)
                    or any(numbers[at].has_nulls() for at in gaps)
                    or _are_statistics(figures, "sum", "mean", "median", "count", "min", "max")
                )
            )
        else:
            is_last = ends == [rows.height - 1] and others.height > 1
            is_summary = is_last and bool(gaps) and _are_statistics(figures, "sum") and figures[0][0] != 0
        if is_summary:
            raise MclogError(
                f"{name}: row {skipped + n + 1:,} ({shown(', '.join(filter(None, row)))}) sums up other "
                "rows, and is not data. Delete it, with any subtotals."
            )


def _rough_numbers(text: pl.Series) -> pl.Series:
    digits = text.str.replace_all(r"[$€£¥% ]|,(\d{3}[.,])", "$1").str.replace(",", ".", literal=True)
    return digits.cast(pl.Float64, strict=False)


def _are_statistics(figures: list[tuple[float, pl.Series]], *statistics: str) -> bool:
    """Whether each figure is one of these of its column, to the two decimals that a sheet may show."""
    return bool(figures) and all(
        column.count() and any(abs(getattr(column, name)() - figure) < 0.0051 for name in statistics)
        for figure, column in figures
    )


def guarded(text: pl.Series) -> pl.Series:
    """Keep text in a CSV file from running as a formula: `=1+1` becomes `'=1+1`, and `-3` stays as it is."""
    risky = text.str.contains("^" + _FORMULA) & ~text.str.contains(r"^[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$")
    return ("'" + text).zip_with(risky.fill_null(False), text).alias(text.name)


def unguarded(text: pl.Series) -> pl.Series:
    """The inverse of `guarded`."""
    return text.str.replace(f"^'({_FORMULA})", "${1}")


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _has_number(row: Sequence[str]) -> bool:
    return any(_NUMBER.fullmatch(cell) for cell in row)
