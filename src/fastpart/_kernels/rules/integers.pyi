from fastpart._kernels.rules.driver import Rule

class Passthrough(Rule):
    def __init__(self, count: int) -> None: ...

class Grid(Rule):
    def __init__(self, rows: int, cols: int, rows_per_part: int, cols_per_part: int) -> None: ...

class Modulo(Rule):
    def __init__(self, count: int) -> None: ...
