from typing import Any

from fastpart._kernels.columns import Column

def from_objects(items: Any, nulls: tuple[object, ...] = (), nan_is_null: bool = False) -> Column | None: ...
def group_by_class(
    items: Any, nulls: tuple[object, ...], nan_is_null: bool
) -> list[tuple[list[int], list[Any]]]: ...
