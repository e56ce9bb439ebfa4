"""From what the user named (files, folders, globs, s3:// URLs) to the list of files to read."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from mclog.errors import MclogError, UsageError
from mclog.io.folders import is_marker, is_side_file, refuse_enclosing_table, refuse_versioned
from mclog.io.parts import decoding

FORMATS = {
    "Parquet": (".parquet", ".parq", ".pq"),
    "CSV": (".csv", ".tsv", ".tab", ".psv"),
    "JSON Lines": (".jsonl", ".ndjson", ".json"),
    "Arrow IPC": (".arrow", ".arrows", ".feather", ".ipc"),
    "an Excel workbook": (".xlsx", ".xlsm"),
}
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"} | {b"BZh%d1AY" % n: "bz2" for n in range(1, 10)}
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class File:
    """An input file. `name` is the user's spelling, and `path` is that of its file system."""

    name: str
    path: str
    system: FileSystem
    size: int
    partition: dict[str, str | None] = field(default_factory=dict)

    def open(self) -> pa.NativeFile:
        """The bytes as stored, for random access."""
        return self.system.open_input_file(self.path)

    def stream(self) -> pa.NativeFile:
        """The bytes from the start, decompressed."""
        with self.open() as file:
            start = file.read(8)
        codec = next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)
        return self.system.open_input_stream(self.path, compression=codec)


def named_format(name: str) -> str | None:
    """The format that a file's extension stands for."""
    stem = re.sub(r"\.(gz|gzip|zst|bz2)$", "", name.lower())
    return next((form for form, suffixes in FORMATS.items() if stem.endswith(suffixes)), None)


def path_names(source: object) -> list[str] | None:
    """The paths that a source consists of, or None if it is something else, such as a frame."""
    items = source if isinstance(source, list | tuple) else [source]
    names = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    return names if len(names) == len(items) else None


def without_query(name: str) -> str:
    """A path or URL as messages show it: a URL's query and login may hold keys."""
    if "://" not in name:
        return name
    return re.sub(r"(?<=://)[^/]*@", "", re.sub(r"\?\w+=.*", "", name))


def natural_key(name: str) -> list[tuple[str, int]]:
    """Sorts part-2 before part-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]{0,200})", name)]


def find_files(source: object) -> list[File]:
    """Every data file of a path or a list of paths, in the order given. There is at least one."""
    names = path_names(source)
    if not names:
        raise UsageError("name at least one file, folder or glob.")
    files: list[File] = []
    roots = []
    # A shell expands logs/* to the side files too.
    for name in [name for name in names if not is_marker(Path(name).name)] or names:
        with decoding(without_query(name)):
            root, found = _expand(name)
        roots.append(root)
        files += sorted(found, key=_natural)
    _refuse_repeats(files)
    levels = zip(*(root.split("/") for root in roots), strict=False)
    depth = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    files = [replace(file, partition=_partition(file.path.split("/")[depth:-1])) for file in files]
    # A shell puts part-10 before part-2, so names that differ only in their numbers go by those.
    series = [re.sub(r"[0-9]+", "0", file.path) for file in files]
    waiting: dict[str, list[File]] = {}
    for name, file in sorted(
        zip(series, files, strict=True), key=lambda item: _natural(item[1]), reverse=True
    ):
        waiting.setdefault(name, []).append(file)
    return [waiting[name].pop() for name in series]


def _natural(file: File) -> tuple[list[tuple[str, int]], str]:
    return natural_key(file.path), file.path


def _locate(name: str) -> tuple[FileSystem, str]:
    if name.startswith(("s3://", "file://")):
        # Wildcards are not valid in a URL, so pyarrow sees only the bucket and the query.
        match = re.fullmatch(r"(\w+://[^/?]*)(.*?)(\?\w+=.*)?", name, re.S)
        assert match is not None
        try:
            system, bucket = FileSystem.from_uri(f"{match[1]}/{_with_region(name, match[3] or '')}")
        except ValueError:
            # pyarrow's message would repeat the URL, keys and all.
            raise MclogError(
                f"{without_query(name)}: the URL's bucket, login or query is not valid."
            ) from None
        return system, bucket.rstrip("/") + match[2].rstrip("/")
    if re.match(r"\w\w+://", name):
        raise MclogError(f"{without_query(name)}: of URLs, only s3:// is read. Download the file first.")
    if not name:
        raise UsageError("a file's name is empty.")
    return LocalFileSystem(), Path(os.path.expanduser(name)).absolute().as_posix()


def _with_region(url: str, query: str) -> str:
    """Unless the URL has a region, pyarrow asks Amazon for it, whatever the environment says."""
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not url.startswith("s3://") or not region or "region=" in query:
        return query
    return f"{query}{'&' if query else '?'}region={region}"


def _expand(given: str) -> tuple[str, list[File]]:
    """The folder below which key=value names are columns, and the files."""
    system, path = _locate(given)
    name = without_query(given)
    info = system.get_file_info(path)
    if info.type == FileType.File:
        return posixpath.dirname(path), [File(name, path, system, info.size)]
    if info.type == FileType.Unknown:
        raise MclogError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
    typed = name.replace(os.sep, "/").rstrip("/").split("/")
    fixed = len(typed)
    if info.type == FileType.NotFound:
        fixed = next((n for n, segment in enumerate(typed) if _WILDCARD.search(segment)), -1)
        if fixed < 0:
            raise MclogError(f"{name}: there is no such file or folder.")
    pattern = typed[fixed:]
    root = path.rsplit("/", len(pattern))[0]
    refuse_enclosing_table(system, root, name)
    files = {}
    for info in _matches(system, root, pattern, name):
        below = info.path[len(root) :].lstrip("/")
        if not is_side_file(below, named_format(below) is not None):
            shown = "/".join([*typed[:fixed], below])
            if info.type != FileType.File:
                raise MclogError(f"{shown} is a broken link or not a regular file. Mend or remove it.")
            files[below] = File(shown, info.path, system, info.size)
    if not files:
        raise MclogError(f"{name}: " + ("no file matches." if pattern else "the folder holds no data files."))
    return root, list(files.values())


def _matches(system: FileSystem, folder: str, pattern: list[str], name: str) -> Iterator[FileInfo]:
    """The files that a glob's segments match below a folder. A folder that matches stands for all in it."""
    entries = system.get_file_info(FileSelector(folder or "/", allow_not_found=True, recursive=not pattern))
    refuse_versioned(entries, folder, name)
    if not pattern:
        yield from (entry for entry in entries if entry.type != FileType.Directory)
        return
    head, *rest = pattern
    if head in ("**", ".."):
        yield from _matches(system, folder if head == "**" else f"{folder}/..", rest, name)
    for entry in entries:
        if entry.base_name == head or fnmatchcase(entry.base_name, head):
            if entry.type == FileType.Directory:
                yield from _matches(system, entry.path, pattern if head == "**" and rest else rest, name)
            elif not rest:
                yield entry


def _partition(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
    return {
        unquote(key): None if value in ("", "__HIVE_DEFAULT_PARTITION__") else unquote(value)
        for key, value in pairs
    }


def _refuse_repeats(files: list[File]) -> None:
    seen: dict[object, File] = {}
    for file in files:
        identity: object = file.path
        if isinstance(file.system, LocalFileSystem) and (status := os.stat(file.path)).st_ino:
            identity = (status.st_dev, status.st_ino)
        first = seen.setdefault(identity, file)
        if first is not file:
            also = "" if first.name == file.name else f" (also as {first.name})"
            raise MclogError(
                f"{file.name}: the same file is given twice{also}, so its rows would count twice. "
                "Name it once."
            )
