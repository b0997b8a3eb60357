from fastpart._kernels.rules.driver import Rule

class KafkaHash(Rule):
    def __init__(self, count: int, algorithm: str, allows_nulls: bool) -> None: ...
