import pytest

from tests.oracle.jvm import java


@pytest.fixture(scope="session")
def jvm(spark):
    with java("SparkCore", "Hive", spark=spark) as programs:
        yield programs
