from typing import Any

FINDINGS: tuple[int, int, int, int]

def survey(
    batches: list[Any], groups: int, is_all: bool, may_step: bool, only_nan: bool = False
) -> bytes: ...
