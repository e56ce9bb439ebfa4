"""From the state's columns, whatever their types, to a matrix of numbers."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from mclog.compiled import Floats, Ints
from mclog.log.bins import as_lists, is_vector

# Of a column of text, only so many of the commonest values are told apart: in `matrix`, and in `plain`.
MOST_CATEGORIES, MOST_INDICATORS = 1000, 50


def scalars(frame: pl.DataFrame) -> Iterator[pl.Series]:
    """Each column as numbers or as text. A vector `obs` gives `obs[0]`, `obs[1]`, …, and a time its count."""
    for column in map(as_lists, frame):
        if column.dtype == pl.List:
            places = range(int(column.list.len().fill_null(0).to_numpy().max(initial=0)))
            elements = {f"{column.name}[{i}]": column.list.get(i, null_on_oob=True) for i in places}
            yield from scalars(pl.DataFrame(elements))
        elif column.dtype == pl.Struct:
            yield from scalars(column.struct.unnest().select(pl.all().name.prefix(f"{column.name}.")))
        elif column.dtype.is_temporal():
            yield column.to_physical().cast(pl.Float64)
        elif column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
            yield column.cast(pl.Float64)
        else:
            yield column.bin.encode("hex") if column.dtype == pl.Binary else column.cast(pl.String)


class Encoder:
    """Learns from one frame how to encode others like it. Column j of a matrix is the feature `names[j]`.

    For a feature of text, `categories[j]` lists the values, commonest first.
    """

    def __init__(self, frame: pl.DataFrame) -> None:
        columns = list(scalars(frame))
        self.names = [column.name for column in columns]
        self.categories: Mapping[int, pl.Series] = {
            place: _commonest(column) for place, column in enumerate(columns) if column.dtype == pl.String
        }
        self._numeric = [place for place in range(len(columns)) if place not in self.categories]
        numbers = np.ma.masked_invalid(self.matrix(frame)[:, self._numeric], copy=False)
        self._mean, self._spread = numbers.mean(axis=0).filled(0), numbers.std(axis=0).filled(0)
        self._gappy = np.ma.getmaskarray(numbers).any(axis=0)

    def matrix(self, frame: pl.DataFrame) -> Floats:
        """For trees. Text is its place among the categories. What is missing, infinite or rare is NaN."""
        columns = {column.name: column for column in scalars(frame)}
        matrix = np.full((frame.height, len(self.names)), np.nan, order="F")
        for place, name in enumerate(self.names):
            if (column := columns.get(name)) is not None:
                if (known := self.categories.get(place)) is not None:
                    column = column.cast(pl.Enum(known), strict=False).to_physical().cast(pl.Float64)
                matrix[:, place] = column.to_numpy()
        matrix[np.isinf(matrix)] = np.nan
        return matrix

    def plain(self, matrix: Floats) -> Floats:
        """For any other model: standard scores, and a column of 0 and 1 for each category and for gaps."""
        numbers = (matrix[:, self._numeric] - self._mean) / np.where(self._spread > 0, self._spread, 1)
        indicators = [
            matrix[:, [place]] == np.arange(min(len(known), MOST_INDICATORS))
            for place, known in self.categories.items()
        ]
        return np.hstack([np.nan_to_num(numbers), np.isnan(numbers[:, self._gappy]), *indicators])

    def decoded(self, matrix: Floats, like: pl.DataFrame) -> pl.DataFrame:
        """The reverse of `matrix`. `like` gives the types, and the values that a matrix cannot hold."""
        places = {name: place for place, name in enumerate(self.names)}

        def restored(column: pl.Series, name: str) -> pl.Series:
            if is_vector(column.dtype):
                lists = as_lists(column)
                names = [f"{name}[{i}]" for i in range(lists.list.len().fill_null(0).to_numpy().max())]
                parts = [
                    restored(lists.list.get(i, null_on_oob=True), n).alias(n) for i, n in enumerate(names)
                ]
                joined = pl.concat_list(pl.all()).list.head(pl.lit(lists.list.len()))
                return pl.DataFrame(parts).select(joined).to_series().cast(column.dtype) if parts else column
            if name not in places or column.dtype in (pl.Binary, pl.Null):
                return column
            values = pl.Series(
                matrix[:, places[name]], nan_to_null=not column.dtype.is_float() or column.has_nulls()
            )
            if (known := self.categories.get(places[name])) is not None:
                rare = column.set(column.is_in(known.implode()).fill_null(False), None)
                return known.gather(values.cast(pl.UInt32)).fill_null(rare)
            counts = values.cast(pl.Int64) if column.dtype.is_temporal() else values
            return counts.cast(column.dtype, strict=False)

        return pl.DataFrame([restored(column, column.name).alias(column.name) for column in like])


def places_among(known: pl.Series, labels: pl.Series) -> Ints:
    """Each label's place in `known`, or −1."""
    places = pl.DataFrame({"label": known}).with_row_index()
    found = pl.DataFrame({"label": labels.cast(known.dtype)})
    found = found.join(places, "label", "left", maintain_order="left")
    return found["index"].cast(pl.Int64).fill_null(-1).to_numpy()


def _commonest(column: pl.Series) -> pl.Series:
    counts = column.drop_nulls().alias("value").value_counts().filter(pl.col("count") > 1)
    return counts.sort("count", "value", descending=[True, False])["value"].head(MOST_CATEGORIES)
