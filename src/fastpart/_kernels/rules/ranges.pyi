from typing import Any

from fastpart._kernels.rules.driver import Rule

class Ranges(Rule): ...

class NumberRanges(Ranges):
    def __init__(
        self, codes: Any, num_lower: int, bounds_at_null: int, is_jvm: bool, is_descending: bool
    ) -> None: ...

class EncodedRanges(Ranges):
    def __init__(
        self,
        data: bytes,
        offsets: Any,
        is_raw: bool,
        counts_equal: bool,
        num_lower: int,
        bounds_at_null: int,
        is_jvm: bool,
        is_descending: bool,
    ) -> None: ...
