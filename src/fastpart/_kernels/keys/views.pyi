from typing import Any

import numpy as np
from numpy.typing import NDArray

def spell_out(column: Any, offsets: NDArray[Any]) -> NDArray[np.uint8] | None: ...
