from fastpart._kernels.rules.driver import Rule

class SparkHash(Rule):
    def __init__(self, count: int, seed: int) -> None: ...

class SparkXxHash(Rule):
    def __init__(self, seed: int) -> None: ...
