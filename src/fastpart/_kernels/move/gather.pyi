from typing import Any, Self, final

import pyarrow as pa
from numpy.typing import NDArray

LAYOUTS: tuple[int, int, int, int, int, int]

@final
class Gatherer:
    def __new__(
        cls, batches: list[pa.RecordBatch], nodes: NDArray[Any], root_nodes: NDArray[Any]
    ) -> Self: ...
    def gather(
        self,
        schema: pa.Schema,
        columns: NDArray[Any],
        starts: NDArray[Any],
        stops: NDArray[Any],
        order: NDArray[Any] | None,
    ) -> pa.RecordBatch: ...
