"""From what the user named (files, folders, globs, s3:// URLs) to the list of files to read."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from mclog.errors import MclogError, UsageError
from mclog.io.lakes import SCRATCH, refuse_dead_rows
from mclog.io.tables import decoding
from mclog.pool import Pool

T = TypeVar("T")

FORMATS = {
    "Parquet": (".parquet", ".parq", ".pq"),
    "CSV": (".csv", ".tsv", ".tab", ".psv"),
    "JSON Lines": (".jsonl", ".ndjson", ".json"),
    "Arrow IPC": (".arrow", ".arrows", ".feather", ".ipc"),
    "an Excel workbook": (".xlsx", ".xlsm"),
    "HDF5": (".hdf5", ".h5"),
    "npz": (".npz",),
}
_SUFFIXES = {suffix: form for form, suffixes in FORMATS.items() for suffix in suffixes}
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"} | {b"BZh%d1AY" % n: "bz2" for n in range(1, 10)}
# What Spark, Hive, an editor or a person leaves beside data.
_MARKER = re.compile(rf"_(SUCCESS|(common_)?metadata|(started|committed)_\w+)|{SCRATCH}")
_SIDE_FOLDER = re.compile(rf"(^|/)({SCRATCH}|__MACOSX|__pycache__|\.(?!\./)[^/]*)/")
_SIDE_FILE = re.compile(
    r"(\.|~\$).*|(readme|licen[cs]e|notice)(\.txt)?|.*(\.md|\.rst|\.crc|_\$folder\$)|thumbs\.db|desktop\.ini",
    re.I,
)


@dataclass
class File:
    """An input file as it was when listed. `name` is the user's spelling, and `path` its file system's."""

    name: str
    path: str
    system: FileSystem
    size: int
    modified: int | None
    partition: dict[str, str | None] = field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    def _refuse_change(self) -> None:
        now = self.system.get_file_info(self.path)
        if (now.size, _modified(now, self.system)) != (self.size, self.modified):
            raise MclogError(
                f"{self.name} was changed, replaced or removed during the run, so old and new rows would "
                "mix. Run again when its writer has finished. If a worker has a copy of its own, that must "
                "have the same time stamp (cp -p)."
            )

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """The bytes as stored, for random access. However the reading goes, a changed file is the error."""
        try:
            with self.system.open_input_file(self.path) as handle:
                yield handle
        except Exception:
            self._refuse_change()
            raise
        self._refuse_change()

    @contextmanager
    def stream(self) -> Iterator[pa.NativeFile]:
        """The bytes from the start, decompressed."""
        with self.open() as handle:
            start = handle.read_at(8, 0)
            codec = next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)
            with self.system.open_input_stream(self.path, compression=codec) as stream:
                yield stream

    def head(self, size: int) -> bytes:
        """The first bytes, decompressed."""
        with decoding(self.name), self.stream() as stream:
            return stream.read(size)


def _modified(info: FileInfo, system: FileSystem) -> int | None:
    """S3 may list a time to the millisecond, but gives that of one object in seconds."""
    return info.mtime_ns and info.mtime_ns // (1 if isinstance(system, LocalFileSystem) else 10**9)


def for_each_file(function: Callable[[File], T], files: Sequence[File]) -> list[T]:
    """Remote files are taken many at a time, as that is mostly waiting."""
    if all(file.is_local for file in files):
        return list(map(function, files))
    with Pool(32) as pool:
        return list(pool.map(function, files))


def named_format(name: str) -> str | None:
    """The format that a file's extension stands for."""
    stem = re.sub(r"\.(gz|gzip|zst|bz2)$", "", name.lower())
    return _SUFFIXES.get(stem[stem.rfind(".") :])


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


def find_files(names: Sequence[str]) -> list[File]:
    """Every data file under these names, in the order given. There is at least one."""
    if not names:
        raise UsageError("name at least one file, folder or glob.")
    files: list[File] = []
    roots = set()
    # A shell expands logs/* to the markers too. A table such as _tmp_day2.csv may have been named on purpose.
    wanted = [name for name in names if not _MARKER.fullmatch(Path(name).name)] or names
    if doubtful := sorted(filter(named_format, set(names) - set(wanted))):
        raise MclogError(
            f"{without_query(doubtful[0])} is named as a job's unfinished files are. "
            "Leave it out or, if it is data, rename it."
        )
    for name in wanted:
        with decoding(without_query(name)):
            root, found = _expand(name)
        roots.add(root)
        files += found
    levels = zip(*(root.split("/") for root in roots), strict=False)
    depth = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    for file in files:
        folders = file.path.split("/")[depth:-1]
        file.partition = _partition(folders)
        if scratch := next((folder for folder in folders if re.fullmatch(SCRATCH, folder)), None):
            raise MclogError(
                f"{file.name} lies in {scratch}, where a job keeps unfinished files. "
                "Name the folder above, or put the glob in quotes, and mclog leaves such files out."
            )
    _refuse_repeats(files)
    parts = [f for f in files if named_format(f.name) == "Parquet" or "/part-" in f.path]
    refuse_dead_rows([(file.name, file.system, file.path) for file in parts])
    return _in_series(files)


def _natural(file: File) -> tuple[str, str]:
    """Sorts part-2 before part-10."""
    return re.sub(r"[0-9]+", lambda digits: f"\0{digits[0]:0>40}", file.path), file.path


def _in_series(files: list[File]) -> list[File]:
    """A shell puts part-10 before part-2, so names that differ only in their numbers go by those."""
    series = [re.sub(r"[0-9]+", "0", file.path) for file in files]
    members: dict[str, list[File]] = {}
    for name, file in zip(series, files, strict=True):
        members.setdefault(name, []).append(file)
    ordered = {name: iter(sorted(same, key=_natural)) for name, same in members.items()}
    return [next(ordered[name]) for name in series]


def _locate(name: str) -> tuple[FileSystem, str]:
    # Wildcards are not valid in a URL, so pyarrow sees only the bucket and the query.
    if url := re.fullmatch(r"((?:s3|file)://[^/?]*)(.*?)(\?\w+=.*)?", name, re.S):
        bucket, path, query = url.groups("")
        # Unless the URL has a region, pyarrow asks Amazon for it, whatever the environment says.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if name.startswith("s3://") and region and "region=" not in query:
            query += f"{'&' if query else '?'}region={region}"
        try:
            system, bucket = FileSystem.from_uri(f"{bucket}/{query}")
        except ValueError:
            # pyarrow's message would repeat the URL, keys and all.
            raise MclogError(
                f"{without_query(name)}: the URL's bucket, login or query is not valid."
            ) from None
        return system, bucket.rstrip("/") + path.rstrip("/")
    if re.match(r"\w\w+://", name):
        raise MclogError(f"{without_query(name)}: of URLs, only s3:// is read. Download the file first.")
    if not name:
        raise UsageError("a file's name is empty.")
    return LocalFileSystem(), Path(os.path.expanduser(name)).absolute().as_posix()


def _expand(given: str) -> tuple[str, list[File]]:
    """The folder below which key=value names are columns, and the files."""
    system, path = _locate(given)
    name = without_query(given)
    info = system.get_file_info(path)
    if info.type == FileType.File:
        return posixpath.dirname(path), [File(name, path, system, info.size, _modified(info, system))]
    if info.type == FileType.Unknown:
        raise MclogError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
    typed = name.replace(os.sep, "/").rstrip("/").split("/")
    fixed = len(typed)
    if info.type == FileType.NotFound:
        fixed = next((n for n, segment in enumerate(typed) if re.search(r"[*?[]", segment)), -1)
        if fixed < 0:
            raise MclogError(f"{name}: there is no such file or folder.")
    pattern = typed[fixed:]
    root = path.rsplit("/", len(pattern))[0]
    files = {}
    for info in _matches(system, root, pattern):
        below = info.path[len(root) :].lstrip("/")
        if not _is_side_file(below):
            shown = "/".join([*typed[:fixed], below])
            if info.type != FileType.File:
                raise MclogError(f"{shown} is a broken link or not a regular file. Mend or remove it.")
            files[below] = File(shown, info.path, system, info.size, _modified(info, system))
    if not files:
        raise MclogError(f"{name}: " + ("no file matches." if pattern else "the folder holds no data files."))
    return root, sorted(files.values(), key=_natural)


def _matches(system: FileSystem, folder: str, pattern: list[str]) -> Iterator[FileInfo]:
    """The files that a glob's segments match below a folder. A folder that matches stands for all in it."""
    entries = system.get_file_info(FileSelector(folder or "/", allow_not_found=True, recursive=not pattern))
    if not pattern:
        yield from (entry for entry in entries if entry.type != FileType.Directory)
        return
    head, *rest = pattern
    if head in ("**", ".."):
        yield from _matches(system, folder if head == "**" else f"{folder}/..", rest)
    for entry in entries:
        if entry.base_name == head or fnmatchcase(entry.base_name, head):
            if entry.type == FileType.Directory:
                yield from _matches(system, entry.path, pattern if head == "**" and rest else rest)
            elif not rest:
                yield entry


def _is_side_file(path: str) -> bool:
    name = posixpath.basename(path)
    is_marker = name.startswith("_") and (named_format(name) is None or _MARKER.fullmatch(name))
    return bool(is_marker or _SIDE_FILE.fullmatch(name) or _SIDE_FOLDER.search(path))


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
        if file.is_local and (status := os.stat(file.path)).st_ino:
            identity = (status.st_dev, status.st_ino)
        first = seen.setdefault(identity, file)
        if first is not file:
            also = "" if first.name == file.name else f" (also as {first.name})"
            raise MclogError(
                f"{file.name}: the same file is given twice{also}, so its rows would count twice. "
                "Name it once."
            )
