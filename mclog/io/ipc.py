"""Arrow IPC (Feather), as a file or as a stream."""

from collections.abc import Iterator, Mapping

import polars as pl
import pyarrow as pa

from mclog.io.dtypes import from_arrow
from mclog.io.files import File
from mclog.io.tables import Kind, Table

_END_OF_STREAM = bytes(4)


class IpcTable(Table):
    form = "Arrow IPC"

    def __init__(self, file: File) -> None:
        self.name, self._file = file.name, file
        with file.open() as handle:
            is_file = handle.read(6) == b"ARROW1"
            self._open = pa.ipc.open_file if is_file else pa.ipc.open_stream
            # pyarrow takes a stream that stops between two batches for a whole one.
            if not is_file and handle.read_at(4, max(file.size - 4, 0)) != _END_OF_STREAM:
                raise ValueError("the stream lacks its end mark")
            handle.seek(0)
            self.columns: list[str] = self._open(handle).schema.names

    def frames(self, kinds: Mapping[str, Kind]) -> Iterator[pl.DataFrame]:
        places = sorted(map(self.columns.index, kinds))
        with self._file.open() as handle:
            options = pa.ipc.IpcReadOptions(included_fields=places, use_threads=False)
            batches = reader = self._open(handle, options=options)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                # The file's offsets and indices are used as they are, so damage must be found first.
                batch.validate(full=True)
                yield from_arrow(batch, self.name)
