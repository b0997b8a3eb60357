from fastpart._kernels.rules.driver import Rule

class JavaHash(Rule):
    def __init__(
        self, count: int, names_tuples: bool = True, is_java_sql: bool = False, cuts_longs: bool = False
    ) -> None: ...
