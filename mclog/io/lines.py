"""Text files as UTF-8 lines of bounded length, whatever their compression and encoding."""

import codecs
from collections.abc import Iterator

from mclog.errors import MclogError
from mclog.io.files import File
from mclog.io.parts import decoding

MAX_LINE_BYTES = 64_000_000
BLOCK_BYTES = 1 << 22
_ENCODINGS = ["utf_16", "utf_32", "cp1252", "cp1251"]


def read_blocks(file: File, limit: int | None = None) -> Iterator[bytes]:
    """Runs of whole lines, each with its line end. A line of over `limit` bytes is an error."""
    limit = limit or MAX_LINE_BYTES
    held: list[bytes] = []
    length = 0
    for chunk in _utf8(file):
        end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1
        if length + len(first_line(chunk)) > limit:
            raise MclogError(
                f"{file.name} has a line longer than the limit of {limit:,} bytes. "
                "Write one row on each line, or use Parquet."
            )
        if end:
            yield b"".join([*held, chunk[:end]])
            held, length = [], 0
        held.append(chunk[end:])
        length += len(chunk) - end
    if length:
        yield b"".join([*held, b"\n"])


def read_lines(file: File, limit: int | None = None) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, each with its number, counted from 1."""
    lines = (line for block in read_blocks(file, limit) for line in block.splitlines())
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def first_line(text: bytes) -> bytes:
    return text.partition(b"\n")[0].partition(b"\r")[0]


def _utf8(file: File) -> Iterator[bytes]:
    decoder: codecs.IncrementalDecoder = codecs.getincrementaldecoder("utf-8-sig")()
    only_ascii = True
    with decoding(file.name, "text"), file.stream() as stream:
        while chunk := stream.read(BLOCK_BYTES):
            try:
                text = decoder.decode(chunk)
            except UnicodeDecodeError:
                # All the candidates spell ASCII alike, so the choice can wait for the first other byte.
                if not only_ascii:
                    raise
                chunk = decoder.getstate()[0] + chunk
                decoder = codecs.getincrementaldecoder(_encoding(chunk, file.name))()
                text, only_ascii = decoder.decode(chunk), False
            only_ascii = only_ascii and text.isascii()
            yield text.encode()
        yield decoder.decode(b"", final=True).encode()


def _encoding(sample: bytes, name: str) -> str:
    from charset_normalizer import from_bytes

    match = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if match is None:
        raise MclogError(f"{name} is not text in an encoding that mclog knows. Save it as UTF-8.")
    return match.encoding
