"""Sorts or aggregates one partition: in one pass if it is small, and else as a shuffle that can spill."""

from collections import deque
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from fastpart._arrow.batches import Batches
from fastpart._arrow.take import take_table
from fastpart._runtime.budget import Budget
from fastpart._runtime.limiter import Reservation
from fastpart.shuffle.bound_spec import BoundSpec
from fastpart.shuffle.ordering import argsort_table
from fastpart.shuffle.within_partition import shuffle_within_partition

# Past this, the fixed costs of a shuffle no longer matter, and it holds less, since it aggregates as rows arrive.
_MAX_HELD_BYTES = 64 << 20


@dataclass(frozen=True)
class PartitionSort:
    """Gives the rows of `shuffle_within_partition`, without its copies of a partition that fits in memory."""

    spec: BoundSpec
    inputs_are_immutable: (
        bool  # Otherwise each batch must be copied before the next is read, as a shuffle does.
    )

    def __call__(self, batches: Batches, budget: Budget) -> Batches:
        held: deque[pa.RecordBatch] = deque()
        combiner = self.spec.combiner
        can_hold = self.inputs_are_immutable and not (combiner and combiner.calls_user_functions)
        max_bytes = min(budget.for_fewest_tasks(budget.spill_threshold_bytes), _MAX_HELD_BYTES)
        with Reservation() as memory:
            if can_hold and self._hold_all(batches, held, max_bytes, memory):
                if held:
                    yield from self._finish(held).to_batches()
                return
        yield from shuffle_within_partition(self.spec, chain(_drain(held), batches), budget)

    def _hold_all(
        self, batches: Batches, held: deque[pa.RecordBatch], max_bytes: int, memory: Reservation
    ) -> bool:
        """Move batches to ``held``. Return whether they ended within ``max_bytes``, which includes working memory."""
        held_bytes = 0
        for batch in batches:
            held.append(batch)
            held_bytes += batch.get_total_buffer_size() + self.spec.reduce_row_bytes * batch.num_rows
            if held_bytes > max_bytes:
                return False
            memory.reserve(2 * held_bytes)  # The result is a copy.
        return True

    def _finish(self, held: deque[pa.RecordBatch]) -> pa.Table:
        rows = pa.Table.from_batches(_drain(held), self.spec.input_schema)
        combiner = self.spec.combiner
        if combiner is None:
            return take_table(rows, argsort_table(rows, self.spec.order))
        rows = combiner.concat_key_chunks(combiner.normalize_keys(rows))
        return combiner.finish(combiner.combine(rows, merging=False, descending=False).states)


def _drain(batches: deque[pa.RecordBatch]) -> Batches:
    while batches:
        yield batches.popleft()
