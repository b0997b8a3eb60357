from fastpart._kernels.rules.driver import Rule

class OrderCodes(Rule):
    def __init__(self, is_jvm: bool, keeps_units: bool) -> None: ...

class OrderBytes(Rule):
    def __init__(self, is_jvm: bool, keeps_units: bool) -> None: ...
