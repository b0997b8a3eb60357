from fastpart._kernels.rules.driver import Rule

class PortableHash(Rule):
    def __init__(self, count: int, is_sip24: bool) -> None: ...
