from typing import final

import numpy as np
from numpy.typing import NDArray

from fastpart._kernels.sources import Source

_Places = NDArray[np.int64]
_Bytes = NDArray[np.uint8]

@final
class Dealer:
    def __new__(cls, ids: NDArray[np.int32], first_row: int, block_rows: int, sizes: _Places) -> Dealer: ...
    @property
    def lowest(self) -> int: ...
    @property
    def highest(self) -> int: ...
    def move_items(self, source: Source, firsts: _Places, out: _Bytes) -> None: ...
    def count_text(self, source: Source, sizes: _Places) -> None: ...
    def move_text(
        self,
        source: Source,
        firsts: _Places,
        offsets: _Bytes,
        first_bytes: _Places,
        stop_bytes: _Places,
        out: _Bytes,
    ) -> None: ...
