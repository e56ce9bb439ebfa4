"""Text files as blocks of UTF-8 lines, in any compression and encoding, and those blocks as frames."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from typing import TypeVar

import polars as pl

from mclog.errors import MclogError
from mclog.io.files import File
from mclog.io.tables import Kind, decoding
from mclog.io.values import plainly_typed
from mclog.pool import Pool, awaited

R = TypeVar("R")

MAX_LINE_BYTES = 64_000_000
BLOCK_BYTES = 1 << 22
_ENCODINGS = ["utf_16", "utf_32", "cp1252", "cp1251"]


def read_blocks(file: File) -> Iterator[bytes]:
    """Runs of whole lines, each with its line end."""
    held = b""
    with decoding(file.name, "text"), file.stream() as stream:
        for chunk in _utf8(iter(lambda: stream.read(BLOCK_BYTES), b""), file.name):
            if len(held) + len(first_line(chunk)) > MAX_LINE_BYTES:
                raise MclogError(
                    f"{file.name} has a line longer than the limit of {MAX_LINE_BYTES:,} bytes. "
                    "Write one row on each line, or use Parquet."
                )
            if end := chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1:
                yield held + memoryview(chunk)[:end]
                held = b""
            held += chunk[end:]
    if held:
        yield held + b"\n"


def read_lines(file: File) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, each with its number, counted from 1."""
    lines = (line for block in read_blocks(file) for line in block.splitlines())
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def first_line(text: bytes) -> bytes:
    return text[: end.start()] if (end := re.search(b"[\r\n]", text)) else text


def _utf8(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The first chunk that is not ASCII shows the encoding: all of them spell ASCII alike."""
    for chunk in chunks:
        if chunk.isascii():
            yield chunk
        else:
            yield from map(str.encode, codecs.iterdecode(chain([chunk], chunks), _encoding(chunk, name)))


def _encoding(sample: bytes, name: str) -> str:
    with suppress(UnicodeDecodeError):
        codecs.utf_8_decode(sample)
        return "utf-8-sig"
    from charset_normalizer import from_bytes

    if (match := from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1.0).best()) is None:
        raise MclogError(f"{name} is not text in an encoding that mclog knows. Save it as UTF-8.")
    return match.encoding


def in_parallel(work: Callable[[bytes], R], blocks: Iterable[bytes]) -> Iterator[tuple[bytes, R]]:
    """Each block with its result, in order, with only a few blocks in memory."""
    waiting: deque[tuple[bytes, Future[R]]] = deque()
    threads = min(pl.thread_pool_size(), 8)
    with Pool(threads) as pool:
        for block in blocks:
            waiting.append((block, pool.submit(work, block)))
            if len(waiting) > threads + 1:
                done, result = waiting.popleft()
                yield done, awaited(result)
        yield from ((done, awaited(result)) for done, result in waiting)


def typed_frames(
    blocks: Iterator[bytes],
    kinds: Mapping[str, Kind],
    parse: Callable[[bytes, Mapping[str, pl.DataType]], pl.DataFrame | None],
    parse_irregular: Callable[[bytes], pl.DataFrame],
) -> Iterator[pl.DataFrame]:
    """A frame for each block, whose columns have their types wherever they are plainly written.

    `parse` is polars' parser, which is told the types that the first block had, and gives None or an error
    where it cannot be trusted. Such a block goes to `parse_irregular`, which is slower and names any fault.
    """
    types: dict[str, pl.DataType] = {}

    def typed(frame: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame({column.name: plainly_typed(column, kinds[column.name]) for column in frame})

    def attempt(block: bytes) -> pl.DataFrame | None:
        for expected in (types, {}) if types else ({},):
            with suppress(pl.exceptions.PolarsError):
                return None if (frame := parse(block, expected)) is None else typed(frame)
        return None

    first = next(blocks, b"")
    for block, frame in chain([(first, attempt(first))], in_parallel(attempt, blocks)):
        frame = typed(parse_irregular(block)) if frame is None else frame
        if block is first:
            types.update(frame.schema)
        yield frame
