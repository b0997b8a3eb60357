"""How a memory limit is shared out. No other module divides one."""

import os
from dataclasses import dataclass, replace
from typing import Self

from fastpart._runtime.limits import default_memory_limit
from fastpart._runtime.threads import get_num_threads
from fastpart._sizes import parse_size

SpillDir = str | os.PathLike[str] | None

_KIB, _MIB = 1 << 10, 1 << 20
_WIDE = 32
BATCH_BYTES = 8 * _MIB
ROW_GROUP_BYTES = 64 * _MIB


@dataclass(frozen=True)
class Budget:
    """The bytes that some work may hold, and where it spills. Floors keep a tiny limit from making each row a task."""

    limit: int
    threads: int
    spill_dir: SpillDir = None
    is_stated: bool = True  # Or else the limit is this machine's default.
    columns: int = 1  # Each costs Python time in every unit of work, so wide rows need larger units.
    most_batch: int = BATCH_BYTES

    @classmethod
    def of(cls, memory_limit: int | str | None, spill_dir: SpillDir = None, *, is_here: bool = True) -> Self:
        """Check a caller's options. Unless the work ``is_here``, only its workers can see the folder."""
        if is_here and spill_dir is not None and not os.path.isdir(spill_dir):
            raise ValueError(f"spill_dir {os.fspath(spill_dir)!r} is not a folder")
        limit = default_memory_limit() if memory_limit is None else parse_size(memory_limit, "memory_limit")
        return cls(limit, get_num_threads(), spill_dir, memory_limit is not None)

    def share(self, holders: int) -> "Budget":
        """Return what each gets of so many that hold rows at one time."""
        return Budget(max(self.limit // max(holders, 1), 1), self.threads, self.spill_dir)

    def for_streams(self, count: int) -> Self:
        """Return the budget of each of so many files that one thread reads side by side."""
        return (
            replace(self, limit=min(self.limit, 64 * BATCH_BYTES * self.threads) // count)
            if count > 1
            else self
        )

    @property
    def sorting(self) -> "Budget":
        """What one thread's scan may hold to put its files in order."""
        return self.share(4 * self.threads)

    def for_columns(self, count: int) -> Self:
        return replace(self, columns=count) if count > _WIDE else self

    def on_worker(self, own_limit: int | None, own_folder: str) -> Self:
        """Return the budget of a whole worker, which by default is a quarter of the worker's own limit."""
        limit = self.limit if self.is_stated else (own_limit or default_memory_limit()) // 4
        return replace(self, limit=limit, threads=get_num_threads(), spill_dir=self.spill_dir or own_folder)

    def spilling_in(self, folder: str | None) -> Self:
        """Give a default folder. One that is staged is swept after a kill."""
        return replace(self, spill_dir=self.spill_dir or folder)

    @property
    def beside_sinks(self) -> Self:
        """What is left while each thread also fills a `row_group`."""
        return replace(self, limit=self.limit - self.limit // 4)

    @property
    def in_bulk(self) -> Self:
        """Read in larger batches, which cost less Python time, rows that will be gathered anyway."""
        return replace(self, most_batch=ROW_GROUP_BYTES)

    @property
    def row_group(self) -> int:
        return self._per_thread(4, 64 * _KIB, ROW_GROUP_BYTES)

    @property
    def batch(self) -> int:
        """What one thread reads at a time."""
        return self._per_thread(16, 64 * _KIB, self.most_batch, 4 * _KIB)

    @property
    def at_worst(self) -> int:
        """What a batch may come to in a case so unlikely that ruling it out is not worth a second read."""
        return self._per_thread(2, 0, 2047 * _MIB)

    @property
    def decoders(self) -> int:
        """What one thread's Parquet reader may hold in pages and dictionaries."""
        return self._per_thread(2, 16 * _MIB, 1 << 62)

    @property
    def in_transit(self) -> int:
        """What may be on its way from a store, or to one."""
        return min(max(self.limit // 8, _MIB), 256 * _MIB)

    @property
    def held(self) -> int:
        """Rows wait in memory up to this. A spill moves them into as much again, while more arrive."""
        return max(self.limit // 4, 1)

    @property
    def block(self) -> int:
        """One thread's unit on a shuffle's map side."""
        return self._per_thread(16, 64 * _KIB, 128 * _MIB, 6 * _KIB)

    @property
    def group(self) -> int:
        """One thread's unit on the reduce side, which it needs several times over."""
        return self._per_thread(8, 64 * _KIB, 1 << 62, 12 * _KIB)

    @property
    def segment(self) -> int:
        """The unit of a spill file."""
        return self._per_thread(256, 8 * _KIB, _MIB, _KIB)

    @property
    def window(self) -> int:
        """The most that a join works on at a time, of each side."""
        return min(max(self.limit // 4, 256 * _KIB), 4 * BATCH_BYTES)

    @property
    def window_step(self) -> int:
        """A join reads on until it has this much. Meeting a stream's end spares it a second round."""
        return min(self.window, self.most_batch) * 3 // 4

    def _per_thread(self, parts: int, least: int, most: int, per_column: int = 0) -> int:
        return max(
            min(max(self.limit // (parts * self.threads), least), most),
            per_column * self.columns * (self.columns > 1),
        )


DEFAULT_BUDGET = Budget(1 << 40, 1)  # For reading that no caller has limited.
