import numpy as np
from numpy.typing import NDArray

def round_robin_start(source: int, num_partitions: int, xorshift: bool) -> int: ...
def deal_rows(
    ids: NDArray[np.int32], first_id: int, num_partitions: int, batch: int, first_row: int
) -> None: ...
def pick_bins(
    starts: NDArray[np.int64],
    hosts: NDArray[np.int32],
    num_hosts: int,
    num_groups: int,
    coupons: int,
    slack: int,
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int32], NDArray[np.int32]]: ...
def merge_small_runs(sizes: NDArray[np.int64], target_size: int, min_size: int) -> NDArray[np.int64]: ...
