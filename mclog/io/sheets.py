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
    r"|st(d|d?\.? ?dev)|[Σ∑]|(gesamt)?(summe|ergebnis)|gesamt|mittelwert|somme|moyenne|totale?|totaal|suma"
    r"|итого|всего|合计|合計)( général| general| result)?\W*",
    re.I,
)
# `Sum of reward` or `North Total`, where only the figures can tell.
_SUMMARY_PHRASE = re.compile(r"\b(totals?|sum|average|mean)\b", re.I)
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
    words = _words(row).values()
    if not words:
        return any(row) and not row[0]
    return all(_SUMMARY.fullmatch(word) or _SUMMARY_PHRASE.search(word) for word in words)


def _words(row: Sequence[str | None]) -> dict[int, str]:
    """The cells that are no number, and no dash or n/a in place of one, by their positions."""
    cells = {
        at: cell for at, cell in enumerate(row) if cell and cell.strip("-–— ").lower() not in ("", "n/a")
    }
    return {at: cell for at, cell in cells.items() if not _NUMBER.fullmatch(cell.strip("$€£¥() "))}


def refuse_summary(rows: pl.DataFrame, name: str, skipped: int = 0) -> None:
    """Refuse a table of text if a row at either end sums up the others. `skipped` rows came before these."""
    ends = [n for n in range(rows.height)[-END_ROWS:] if may_be_summary(rows.row(n))]
    ends += [0] if rows.height and not skipped and may_be_summary(rows.row(0)) else []
    if not 0 < len(set(ends)) < rows.height:
        return
    numbers = pl.DataFrame([_rough_numbers(column) for column in rows])
    for n in ends:
        if _is_summary(rows, numbers, n, ends, skipped > 0) or _is_subtotal(rows, numbers, n):
            raise MclogError(
                f"{name}: row {skipped + n + 1:,} ({shown(', '.join(filter(None, rows.row(n))))}) sums up "
                "other rows, and is not data. Delete it, with any subtotals."
            )


def _is_summary(rows: pl.DataFrame, numbers: pl.DataFrame, n: int, ends: list[int], is_long: bool) -> bool:
    """A state or an action may be called `average` too, so the rest of the row must bear the word out."""
    row, words, is_other = rows.row(n), _words(rows.row(n)), ~pl.int_range(pl.len()).is_in(ends)
    others, columns = rows.filter(is_other), numbers.filter(is_other).get_columns()
    figures = [pair for pair in zip(numbers.row(n), columns, strict=True) if pair[0] is not None]
    gaps = [at for at, cell in enumerate(row) if not cell and not others[:, at].has_nulls()]
    if not words:
        is_last = ends == [rows.height - 1] and others.height > 1
        return is_last and bool(gaps) and _are_statistics(figures, "sum") and figures[0][0] != 0
    said = " ".join(words.values()).lower()
    if said.startswith("grand total"):
        return True
    if any((rows[:, at] == word).sum() > 1 for at, word in words.items()):
        return False
    is_odd = is_long or any(not columns[at].has_nulls() for at in words)
    if all(map(_SUMMARY.fullmatch, words.values())) and (is_odd or any(columns[g].has_nulls() for g in gaps)):
        return True
    named = [statistic for statistic in ("median", "min", "max") if statistic in said]
    return _are_statistics(figures, "sum", "mean", "count", *named)


def _is_subtotal(rows: pl.DataFrame, numbers: pl.DataFrame, n: int) -> bool:
    """Whether most rows that say `total` in the same column as this one add up the rows since the last."""
    at = next((at for at, word in _words(rows.row(n)).items() if "total" in word.lower()), None)
    figures = [pl.nth(at) for at, figure in enumerate(numbers.row(n)) if figure is not None]
    if at is None or not figures:
        return False
    marked = rows[:, at].str.contains("(?i)total").fill_null(False)
    run = marked.cum_sum() - marked
    # A run ends with its subtotal, and so adds up to twice that.
    add_up = pl.all_horizontal((each.sum().over(run) - 2 * each).abs() < 0.0051 for each in figures)
    telling = pl.any_horizontal(each != 0 for each in figures) & (pl.len().over(run) > 2)
    return bool(2 * numbers.select(add_up & telling & marked).sum().item() > marked.sum())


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
