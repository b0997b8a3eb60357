"""Records what a scan opens and decodes, whichever way it reads a file."""

from dataclasses import dataclass, field

from fastpart.io.formats.parquet.format import ParquetFormat
from fastpart.io.formats.parquet.reader import SmallParquetReader
from fastpart.io.storage.local import LocalStore


@dataclass
class Reads:
    opened: list = field(default_factory=list)  # The path of a Parquet file, each time that it is opened.
    columns: set = field(default_factory=set)
    row_counts: list = field(default_factory=list)  # Of each row group that is decoded.
    small_files: list = field(default_factory=list)  # The rows of each file that is read in one call.


def watch_reads(monkeypatch):
    reads = Reads()
    open_file, read_batches, read_small = LocalStore.open, ParquetFormat.read_batches, SmallParquetReader.read

    def watched_open(self, path):
        if path.endswith(".parquet"):
            reads.opened.append(path)
        return open_file(self, path)

    def watched_batches(self, stream, request):
        sizes = request.metadata.row_groups
        reads.columns.update(request.metadata.stored_names[position] for position in request.columns)
        reads.row_counts += [sizes[index].num_rows for index in request.row_groups or range(len(sizes))]
        return read_batches(self, stream, request)

    def watched_small(self, stream, footer, choose, budget):
        row_counts = []

        def watched_choice(footer, count):
            chosen = choose(footer, count)
            row_counts.extend(footer.row_group(index).num_rows for index in chosen)
            return chosen

        rows = read_small(self, stream, footer, watched_choice, budget)
        if rows is not None:
            reads.columns.update(rows.column_names)
            reads.row_counts += row_counts
            reads.small_files.append(len(rows))
        return rows

    monkeypatch.setattr(LocalStore, "open", watched_open)
    monkeypatch.setattr(ParquetFormat, "read_batches", watched_batches)
    monkeypatch.setattr(SmallParquetReader, "read", watched_small)
    return reads
