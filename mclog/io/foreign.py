"""Recognises another tool's log, and opens it as a table with one row a decision."""

import re
from contextlib import ExitStack

from mclog.errors import MclogError, UsageError
from mclog.io import minari, rllib, vw
from mclog.io.files import File, find_files, named_format, path_names
from mclog.io.parts import decoding
from mclog.io.source import Source, source_name
from mclog.io.spill import Spill, Staged
from mclog.io.staging import Reader, ReaderTable
from mclog.wording import listed, shown

_READERS = {"rllib": rllib.readers, "minari": minari.readers, "vw": vw.readers}
FORMATS = tuple(_READERS)

_HEAD_BYTES = 1 << 16
# Keys, not words: inside a JSON string the quotes would be escaped.
_SIGNS = {
    "rllib": re.compile(rb'[{,]\s*("type"\s*:\s*"(Sample|MultiAgent)Batch"|"eps_id"\s*:\s*\[)'),
    "vw": re.compile(rb'[{,]\s*"(_label_(cost|probability|Action|ca)|_outcomes)"\s*:'),
}


def detect_format(source: object) -> str | None:
    """One of FORMATS, or None for frames, plain tables and whatever cannot be opened.

    It lists the files, and looks at the start of one.
    """
    if not path_names(source):
        return None
    try:
        files = [file for file in find_files(source) if file.size]
        if minari.holds_episodes(files):
            return "minari"
        head = _json_head(files[0]) if files else b""
    except MclogError:
        # The table reader meets the same trouble, and reports it.
        return None
    return next((form for form, sign in _SIGNS.items() if sign.search(head)), None)


def _json_head(file: File) -> bytes:
    if named_format(file.name) not in (None, "JSON Lines"):
        return b""
    with decoding(file.name), file.stream() as stream:
        head = stream.read(_HEAD_BYTES)
    return head if re.match(rb"(\xef\xbb\xbf)?\s*[{[]", head) else b""


def open_foreign(source: object, format: str) -> Source:
    """The files of `source`, in one of FORMATS, as a source with mclog's default column names."""
    if format not in _READERS:
        raise UsageError(f"--format must be one of {listed(FORMATS)}, not {shown(format)}.")
    names = path_names(source)
    if names is None:
        raise UsageError("--format is for files and folders. A frame is read as the table that it is.")
    files = find_files(names)
    readers: list[Reader] = _READERS[format](files)
    with ExitStack() as on_error:
        spill = on_error.enter_context(Spill())
        name = readers[0].name if len(readers) == 1 else source_name(names, files)
        tables = [Staged(ReaderTable(reader, spill)) for reader in readers]
        opened = Source(name, [file.name for file in files], [(table, {}) for table in tables], spill)
        on_error.pop_all()
    return opened


def refuse_unreadable(columns: list[str], name: str) -> None:
    """Raise if these are the columns of a log that only the tool which wrote it can read."""
    if columns == ["item"]:
        raise MclogError(
            f"{name} has one column, item, as when RLlib writes each episode as a serialised object. "
            "Record it again with config.offline_data(output_write_episodes=False), which writes columns."
        )
