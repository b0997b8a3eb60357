import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

_Keys = NDArray[np.uint64] | pa.LargeBinaryArray

def sort_parts(keys: _Keys, rows: NDArray[np.int64], bounds: ArrayLike, descending: bool = False) -> None: ...
def argsort(keys: _Keys, descending: bool = False) -> NDArray[np.int64]: ...
