"""Data lakes keep deleted, replaced and uncommitted rows among their files. Those are not data.

The folders above a file show whether it is part of a lake, so it does not matter how the file was named.
"""

import json
import os
import posixpath
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pyarrow.fs import FileSelector, FileSystem, LocalFileSystem

from mclog.errors import MclogError
from mclog.io.tables import decoding
from mclog.pool import Pool

# The folders in which Spark, Hive and Impala keep their own records, and files that they are still writing.
SCRATCH = r"_(spark_metadata|temporary|(task_)?tmp[^/=]*|(temp|scratch|\w*staging|_magic)([-_.\d][^/=]*)?)"
_SIGNS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_ICEBERG = re.compile(r"v?\d.*\.metadata\.json(\.gz)?")


def refuse_dead_rows(files: Sequence[tuple[str, FileSystem, str]]) -> None:
    """Raise if any of these files (name, file system, path) may hold rows that are not data.

    Delta's own reader passes: it lists the live files, in a file system that starts inside the table.
    """
    chains = cache(_folders_above)
    above = [
        chains(posixpath.dirname(path), isinstance(system, LocalFileSystem)) for _, system, path in files
    ]
    folders = {folder: file[:2] for file, chain in zip(files, above, strict=True) for folder in chain}
    # Folders are listed many at a time, as that is mostly waiting.
    with Pool(32) as pool:
        found = pool.map(lambda folder: _examine(*folders[folder], folder), folders)
        tests = dict(zip(folders, found, strict=True))
    for (name, _, path), chain in zip(files, above, strict=True):
        path = posixpath.join(*chain[:1], posixpath.basename(path))
        if not all(is_committed(path) for folder in chain for is_committed in tests[folder]):
            raise MclogError(
                f"{name} is not among the files that Spark has committed (see _spark_metadata or "
                "_committed_*): it was replaced, or its job failed or is still running. "
                "Remove it, or name only the other files."
            )


def _folders_above(folder: str, is_local: bool) -> list[str]:
    """A file's folder and those that hold it, through any links."""
    own = PurePosixPath(Path(folder).resolve().as_posix() if is_local else folder)
    return [str(each) for each in (own, *own.parents) if str(each) != "."]


def _examine(name: str, system: FileSystem, folder: str) -> list[Callable[[str], bool]]:
    """Refuse a table with versions. Where Spark records its commits, give tests of a path against them."""
    entries = _listing(system, folder)
    kind = next((kind for sign, kind in _SIGNS.items() if sign in entries), None)
    if "metadata" in entries and any(map(_ICEBERG.fullmatch, _listing(system, f"{folder}/metadata"))):
        kind = "Iceberg"
    if kind:
        raise MclogError(
            f"{name} belongs to a table in {kind} format, whose files include deleted and replaced rows. "
            f"Export it to plain Parquet elsewhere, or pass mclog the frame that a {kind} reader gives."
        )
    markers = [entry for entry in entries if entry.startswith(("_committed_", "_started_"))]
    with decoding(f"{name}: the record of commits in its folder", "Spark's JSON"):
        streamed = [_streaming_commits(system, folder)] if "_spark_metadata" in entries else []
        return streamed + ([_databricks_commits(system, folder, markers)] if markers else [])


def _streaming_commits(system: FileSystem, folder: str) -> Callable[[str], bool]:
    """Each batch of Structured Streaming has a line with its version, and then a line for each file."""
    log = f"{folder}/_spark_metadata"
    batches = [entry for entry in _listing(system, log) if re.fullmatch(r"\d+(\.compact)?", entry)]
    lines = [line for batch in batches for line in _read(system, f"{log}/{batch}").splitlines()[1:]]
    entries = [(unquote(posixpath.basename(e["path"])), e.get("action")) for e in map(json.loads, lines)]
    live = {name for name, _ in entries} - {name for name, action in entries if action == "delete"}
    return lambda path: posixpath.basename(path) in live


def _databricks_commits(system: FileSystem, folder: str, markers: list[str]) -> Callable[[str], bool]:
    """A transaction leaves _started_ID, and then _committed_ID with the files that it added and removed."""
    commits = [
        json.loads(_read(system, f"{folder}/{m}") or "{}") for m in markers if m.startswith("_committed_")
    ]
    added, removed = (
        {name for each in commits for name in each.get(key, [])} for key in ("added", "removed")
    )
    transactions = {marker.rpartition("_")[2] for marker in markers}

    def is_committed(path: str) -> bool:
        parent, base = posixpath.split(path)
        # A file whose transaction has no marker left is from an old commit.
        is_old = (transaction := re.search(r"tid-(\d+)", base)) and transaction[1] not in transactions
        return parent != folder or (base not in removed and bool(base in added or is_old))

    return is_committed


def _listing(system: FileSystem, folder: str) -> list[str]:
    try:
        if isinstance(system, LocalFileSystem):
            return os.listdir(folder)  # pyarrow would also look up each entry's size
        return [entry.base_name for entry in system.get_file_info(FileSelector(folder))]
    except OSError:  # leave to read one folder may not extend to those above
        return []


def _read(system: FileSystem, path: str) -> bytes:
    with system.open_input_stream(path) as stream:
        return stream.read()
