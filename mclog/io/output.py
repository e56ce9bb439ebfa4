"""Output files, which appear whole or not at all and never replace an input."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import polars as pl

from mclog.errors import MclogError, UsageError, import_extra
from mclog.io.writers import WRITERS

StrPath = str | os.PathLike[str]
_Key = TypeVar("_Key", bound=StrPath)
TABLE_SUFFIXES = tuple(WRITERS)


def check_output(path: StrPath, inputs: Iterable[str], suffixes: Collection[str] = TABLE_SUFFIXES) -> None:
    """Refuse, before any work, a path that cannot or must not be written."""
    name, target = os.fspath(path), _target(path)
    if "://" in name:
        raise UsageError("an output must be a local file, not a URL.")
    suffix = Path(name).suffix.lower()
    if suffix not in suffixes:
        raise UsageError(f"{name}: the name of this output must end in one of {', '.join(suffixes)}.")
    if not target.parent.is_dir():
        raise MclogError(f"cannot write {name}: its folder does not exist. Create it first.")
    if target.exists():
        if not target.is_file():
            raise MclogError(f"cannot write {name}: it is a folder or a device. Name a file.")
        for source in map(_target, inputs):
            if source.exists() and target.samefile(source):
                raise MclogError(f"{name} is an input, which mclog never replaces. Choose another name.")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise MclogError(f"cannot write {name}: permission is denied. Choose another place.")
    if suffix == ".xlsx":
        import_extra("xlsxwriter", "excel")


@contextmanager
def whole_file(path: StrPath) -> Iterator[Path]:
    """A temporary sibling to write to, which takes the place of `path` if the block succeeds."""
    target = _target(path)
    draft = target.with_name(f".mclog-{os.urandom(6).hex()}{Path(path).suffix}")
    try:
        with _writing(path):
            draft.touch(exist_ok=False)
            if target.is_file():
                shutil.copymode(target, draft)
            yield draft
            _flush(draft)
            os.replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_tables(tables: Mapping[_Key, pl.DataFrame]) -> None:
    """Write each frame in the format of its path's extension. Either all the files appear, or none."""
    for path in tables:
        check_output(path, [])
    if len({_target(path) for path in tables}) < len(tables):
        raise UsageError("two outputs name the same file. Give each its own.")
    with ExitStack() as drafts:
        for path, frame in tables.items():
            draft = drafts.enter_context(whole_file(path))
            try:
                with draft.open("wb") as file:
                    WRITERS[Path(path).suffix.lower()](frame, file)
            except (MclogError, pl.exceptions.PolarsError) as error:
                raise MclogError(f"cannot write {path}: {error}") from error
            # A full disk may show only now, and must show before any of the files takes its place.
            _flush(draft)


def _target(path: StrPath) -> Path:
    """Through links, so that writing to one changes the file it points to."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MclogError(
            f"cannot write {os.fspath(path)}: {error.strerror or error}. Any earlier file there is unchanged."
        ) from error
