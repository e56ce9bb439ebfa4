#!/usr/bin/env python3
"""Write a log of make_log.py's in another form: reshape_log.py FORM LOG.parquet OUT

text         text states and UUID episodes
columns      the state as three columns a, b, c
policy       the target as a policy table
targets      ten columns of target probabilities, p0 … p9
shuffled     rows in random order
interleaved  rows in the order in which 1,000 parallel players would write them
events       the text form, with times in place of steps, in the order of those times
csv, jsonl   a CSV file, or JSON Lines
many         200 columns of target probabilities, p0 … p199
production   with a column `person` of a million users, and two more rewards, `clicks` and `revenue`
pairs        half as many distinct pairs as rows
episode      all rows as one episode
files        a folder with a file for each 2,000 rows
"""

import sys
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

rng = np.random.default_rng(0)


def text(log: pl.DataFrame) -> pl.DataFrame:
    places = log["episode"] - log["episode"][0]
    ids = pl.Series([str(uuid.UUID(bytes=rng.bytes(16), version=4)) for _ in range(places[-1] + 1)])
    return log.with_columns(episode=ids.gather(places), state=pl.format("state-{}", "state"))


def columns(log: pl.DataFrame) -> pl.DataFrame:
    state = pl.col("state")
    return log.with_columns(a=state // 100, b=state // 10 % 10, c=state % 10).drop("state")


def policy(log: pl.DataFrame) -> pl.DataFrame:
    table = log.select("state", "action", prob="target_prob").unique().sort("state", "action")
    return table.with_columns(pl.col("prob") / pl.col("prob").sum().over("state"))


def targets(log: pl.DataFrame, count: int = 10) -> pl.DataFrame:
    gap = pl.col("target_prob") - pl.col("behavior_prob")
    return log.with_columns(
        **{f"p{n}": pl.col("behavior_prob") + gap * (n + 1) / count for n in range(count)}
    )


def many(log: pl.DataFrame) -> pl.DataFrame:
    return targets(log, 200)


def production(log: pl.DataFrame) -> pl.DataFrame:
    people, reward = pl.Series(rng.integers(1_000_000, size=log["episode"][-1] + 1)), pl.col("reward")
    more = {"clicks": (reward > 2).cast(pl.Float64), "revenue": (reward > 2.5) * reward.exp().round(2)}
    return log.with_columns(person=people.gather(log["episode"]), **more)


def interleaved(log: pl.DataFrame) -> pl.DataFrame:
    return log.sort(pl.int_range(pl.len()).over(pl.col("episode") % 1000), maintain_order=True)


def events(log: pl.DataFrame) -> pl.DataFrame:
    moments = pl.from_epoch(log["episode"] + 50 * log["step"])
    return text(log).with_columns(timestamp=moments).drop("step").sort("timestamp", maintain_order=True)


def pairs(log: pl.DataFrame) -> pl.DataFrame:
    pair = rng.permutation(log.height) // 2
    return log.with_columns(state=pair // 4, action=pair % 4)


def episode(log: pl.DataFrame) -> pl.DataFrame:
    return log.with_columns(episode=0, step=pl.int_range(pl.len()))


def shuffled(path: str) -> Iterator[pl.DataFrame]:
    """Rows are dealt into heaps, of which one at a time is in memory."""
    file = pq.ParquetFile(path)
    heaps = -(-file.metadata.num_rows // 25_000_000)
    for heap in range(heaps):
        dealer = np.random.default_rng(0)
        batches = map(pl.DataFrame, file.iter_batches(1_000_000))
        rows = pl.concat(batch.filter(dealer.integers(heaps, size=len(batch)) == heap) for batch in batches)
        yield rows.sample(fraction=1, shuffle=True, seed=heap)


def write(form: str, path: str, out: str) -> None:
    if form == "files":
        Path(out).mkdir()
        for number, part in enumerate(pl.read_parquet(path).iter_slices(2000)):
            part.write_parquet(Path(out, f"part-{number}.parquet"))
        return
    if form == "csv":
        return pl.scan_parquet(path).sink_csv(out)
    if form == "jsonl":
        return pl.scan_parquet(path).sink_ndjson(out)
    makers = (text, columns, policy, targets, many, production, interleaved, events, pairs, episode)
    forms = {maker.__name__: maker for maker in makers}
    writer = None
    for frame in shuffled(path) if form == "shuffled" else [forms[form](pl.read_parquet(path))]:
        table = frame.to_arrow()
        writer = writer or pq.ParquetWriter(out, table.schema, compression="zstd")
        writer.write_table(table, row_group_size=250_000)
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:])
