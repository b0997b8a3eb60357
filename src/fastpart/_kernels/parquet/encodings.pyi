from typing import Any

FLAGS: tuple[int, int, int, int]

def analyze_leaves(
    batches: list[Any], num_groups: int, is_whole_file: bool, may_use_delta: bool, only_nan: bool = False
) -> bytes: ...
