from fastpart._kernels.rules.driver import Rule

class FlinkSubtask(Rule):
    def __init__(self, parallelism: int, max_parallelism: int, allows_nulls: bool) -> None: ...
