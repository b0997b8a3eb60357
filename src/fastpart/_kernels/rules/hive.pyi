from fastpart._kernels.rules.driver import Rule

class HiveBucket(Rule):
    def __init__(self, count: int, version: int) -> None: ...
