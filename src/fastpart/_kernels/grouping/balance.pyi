import numpy as np
from numpy.typing import NDArray

def deal(sizes: NDArray[np.float64], num_groups: int, limit: float) -> NDArray[np.int32]: ...
def trade(
    sizes: NDArray[np.float64],
    group_of: NDArray[np.int32],
    loads: NDArray[np.float64],
    givers: NDArray[np.int64],
    takers: NDArray[np.int64],
) -> int: ...
def count_seats(
    sizes: NDArray[np.float64],
    starts: NDArray[np.int64],
    hosts: NDArray[np.int32],
    num_hosts: int,
    num_groups: int,
    mean: float,
) -> NDArray[np.int64]: ...
def deal_locally(
    sizes: NDArray[np.float64],
    starts: NDArray[np.int64],
    hosts: NDArray[np.int32],
    seats: NDArray[np.int64],
    limit: float,
    rehearsals: int,
) -> NDArray[np.int32]: ...
def count_runs(totals: NDArray[np.float64], limit: float) -> int: ...
def least_limit(totals: NDArray[np.float64], num_groups: int, low: float, high: float) -> float: ...
def cut_runs(
    totals: NDArray[np.float64], shares: NDArray[np.float64], num_groups: int, limit: float
) -> NDArray[np.int64]: ...
