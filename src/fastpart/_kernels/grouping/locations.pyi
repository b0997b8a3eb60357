import numpy as np
from numpy.typing import NDArray

def drop_negative(
    starts: NDArray[np.int64], hosts: NDArray[np.int32]
) -> tuple[NDArray[np.int64], NDArray[np.int32]]: ...
def find_local(
    starts: NDArray[np.int64],
    hosts: NDArray[np.int32],
    group_of: NDArray[np.int32],
    host_of: NDArray[np.int32],
) -> NDArray[np.int8]: ...
def take_parents(
    starts: NDArray[np.int64], hosts: NDArray[np.int32], num_hosts: int, parents: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int32]]: ...
def sort_by_label(
    labels: NDArray[np.int32], num_labels: int
) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...
def choose_hosts(
    starts: NDArray[np.int64],
    hosts: NDArray[np.int32],
    num_hosts: int,
    sizes: NDArray[np.float64],
    cuts: NDArray[np.int64],
) -> NDArray[np.int32]: ...
