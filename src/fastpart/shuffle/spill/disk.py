"""A shuffle's batches in spill files, in the form that its serializer gives them."""

import pyarrow as pa

from fastpart._arrow.batches import slice_by_bytes
from fastpart._runtime.budget import SpillDir
from fastpart._runtime.spill_files import Extent, SpillFolder
from fastpart.shuffle.serializers import ArrowSerializer, Serializer


class Disk:
    """A shuffle's spill folder, and how batches are written there. Closing it closes and removes every file."""

    def __init__(self, parent: SpillDir, serializer: Serializer, segment_bytes: int) -> None:
        self.serializer, self.segment_bytes = serializer, segment_bytes
        self.folder = SpillFolder(parent)

    def new_file(self, schema: pa.Schema) -> "BatchFile":
        return BatchFile(self, schema)

    def close(self) -> None:
        self.folder.close()


class BatchFile:
    """Batches of one schema in a spill file, appended and read from any thread.

    The file has no table of contents: the caller keeps the extent of each batch that it writes.
    """

    def __init__(self, disk: Disk, schema: pa.Schema) -> None:
        self._disk, self._schema = disk, schema
        self._file = disk.folder.create_file()
        self.write, self.read, self.close = self._file.write, self._file.read, self._file.close

    @property
    def size(self) -> int:
        return self._file.size

    def split_into_segments(self, table: pa.Table) -> list[tuple[pa.RecordBatch, int]]:
        """Cut a table into the batches to write, each with an estimate of its bytes in memory."""
        segments = []
        for rows, num_bytes in slice_by_bytes(table, self._disk.segment_bytes):
            for batch in rows.to_batches():
                if batch.num_rows:
                    segments.append((batch, num_bytes * batch.num_rows // rows.num_rows))
        return segments

    def write_batch(self, batch: pa.RecordBatch) -> Extent:
        return self.write(self._disk.serializer.dumps(batch))

    def read_batch(self, extent: Extent, num_rows: int) -> pa.Table:
        """Read a batch back. What a user's own serializer returns is checked."""
        serializer, data = self._disk.serializer, self.read(extent)
        if isinstance(serializer, ArrowSerializer):
            return pa.Table.from_batches([serializer.loads(data, self._schema)])
        table = pa.table(serializer.loads(data.to_pybytes(), self._schema))
        if table.num_rows != num_rows or table.schema.types != self._schema.types:
            raise ValueError(
                f"the serializer was given {num_rows} rows of {', '.join(map(str, self._schema.types))}, but gave "
                f"back {table.num_rows} rows of {', '.join(map(str, table.schema.types))}"
            )
        return pa.Table.from_arrays(table.columns, schema=self._schema)
