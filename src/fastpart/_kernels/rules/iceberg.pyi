from fastpart._kernels.rules.driver import Rule

class IcebergBucket(Rule):
    def __init__(self, count: int, allows_nulls: bool) -> None: ...
