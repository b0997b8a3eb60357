from typing import final

import numpy as np
from numpy.typing import NDArray

from fastpart._kernels.move.sources import ColumnChunks

_Positions = NDArray[np.int64]
_Bytes = NDArray[np.uint8]

@final
class Scatterer:
    def __new__(
        cls, ids: NDArray[np.int32], first_row: int, block_rows: int, sizes: _Positions
    ) -> Scatterer: ...
    @property
    def lowest(self) -> int: ...
    @property
    def highest(self) -> int: ...
    def move_items(self, source: ColumnChunks, starts_by_part: _Positions, out: _Bytes) -> None: ...
    def count_text(self, source: ColumnChunks, sizes: _Positions) -> None: ...
    def move_text(
        self,
        source: ColumnChunks,
        starts_by_part: _Positions,
        offsets: _Bytes,
        first_bytes: _Positions,
        stop_bytes: _Positions,
        out: _Bytes,
    ) -> None: ...
