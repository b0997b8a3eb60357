from typing import Any, Self, final

import pyarrow as pa
from numpy.typing import NDArray

FORMS: tuple[int, int, int, int, int, int]

@final
class Joiner:
    def __new__(cls, batches: list[pa.RecordBatch], nodes: NDArray[Any], firsts: NDArray[Any]) -> Self: ...
    def joined(
        self,
        schema: pa.Schema,
        columns: NDArray[Any],
        starts: NDArray[Any],
        stops: NDArray[Any],
        order: NDArray[Any] | None,
    ) -> pa.RecordBatch: ...
