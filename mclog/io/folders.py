"""What lies in a data folder besides data, and folders that only their own reader can make sense of."""

import re
from contextlib import suppress

from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType

from mclog.errors import MclogError

_DOCUMENTS = re.compile(r"(readme|licen[cs]e|notice)(\.txt)?|.*\.(md|rst|crc)|thumbs\.db|desktop\.ini", re.I)
_VERSIONED = {
    "Delta": re.compile(r"(^|/)_delta_log(/|$)"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json"),
    "Hudi": re.compile(r"(^|/)\.hoodie(/|$)"),
}


def refuse_versioned(entries: list[FileInfo], folder: str, name: str) -> None:
    for kind, sign in _VERSIONED.items():
        if any(sign.search(entry.path[len(folder) :]) for entry in entries):
            raise MclogError(
                f"{name} holds a table in {kind} format, whose files include deleted and replaced rows. "
                f"Export it to plain Parquet, or pass mclog the frame that a {kind} reader gives."
            )


def refuse_enclosing_table(system: FileSystem, folder: str, name: str) -> None:
    """One partition of a versioned table, or its data folder, has the same dead rows as the whole."""
    table = re.sub(r"(/data)?(/[^/]+=[^/]*)*$", "", folder, count=1)
    if table != folder:
        # Leave to read one folder may not extend to the one above.
        with suppress(OSError):
            entries = system.get_file_info([f"{table}/_delta_log", f"{table}/.hoodie"])
            entries += system.get_file_info(FileSelector(f"{table}/metadata", allow_not_found=True))
            refuse_versioned([entry for entry in entries if entry.type != FileType.NotFound], table, name)


def is_marker(name: str) -> bool:
    return re.fullmatch(r"_(SUCCESS|(common_)?metadata|temporary|(started|committed)_\w+)", name) is not None


def is_side_file(below: str, data_suffix: bool) -> bool:
    """Whether a path inside a folder is one that Spark, Hive, an editor or a person leaves beside data."""
    *folders, name = below.split("/")
    tools = ("_temporary", "_spark_metadata", "__MACOSX", "__pycache__")
    return (
        any(folder in tools or (folder.startswith(".") and folder != "..") for folder in folders)
        or name.startswith((".", "~$"))
        or name.endswith("_$folder$")
        or (name.startswith("_") and not data_suffix)
        or _DOCUMENTS.fullmatch(name) is not None
    )
