"""Spark's hash partitioners: SQL's, the JVM's and PySpark's."""

import re

from fastpart._checks import check_choice, check_count
from fastpart._kernels.rules.driver import Rule
from fastpart._kernels.rules.java import JavaHash
from fastpart._kernels.rules.portable import PortableHash
from fastpart._kernels.rules.spark_sql import SparkHash
from fastpart.keys.schemes import INTEGERS, SIGNED, SPARK_SQL, Scheme
from fastpart.partitioners.base import Partitioner

SQL = Scheme("Spark SQL's hash", SPARK_SQL)

_JVM_KINDS = f"boolean, {SIGNED}, uint8, uint16, uint32, float, double, decimal, string, uuid, struct"
_BY_IDENTITY = "the JVM hashes an array by its address, so Spark refuses such keys too"
_JVM_ADVICE = {
    "date": "the JVM class decides: HashPartitioner(time_api='java.time') takes a LocalDate, and a java.sql.Date "
    "hashes as the bigint of its midnight's epoch milliseconds in the JVM's time zone",
    "timestamp": "the JVM class decides: HashPartitioner(time_api='java.time') takes an Instant, and "
    "time_api='java.sql' a Timestamp",
    "binary": _BY_IDENTITY,
    "array": _BY_IDENTITY,
    "uint64": "the JVM has no such type; say types='bigint' or 'decimal(20,0)'",
    "shape": "a Scala tuple has 1 to 22 elements",
}
_JVM = {  # By time_api.
    None: Scheme("the JVM's hashCode", _JVM_KINDS, _JVM_ADVICE),
    "java.time": Scheme("the JVM's hashCode", f"{_JVM_KINDS}, date, timestamp", _JVM_ADVICE),
    "java.sql": Scheme("the JVM's hashCode", f"{_JVM_KINDS}, timestamp", _JVM_ADVICE),
}
_PYSPARK = Scheme(
    "PySpark's hash",
    f"boolean, {INTEGERS}, float, double, decimal, wide decimal, string, binary, date, struct",
    {
        "nan": "Python hashes a NaN by its address, so PySpark puts it anywhere; drop or fill the NaNs",
        "timestamp": "PySpark hashes a datetime in its workers' time zone; key by a number or a string",
        "array": "Python cannot hash a list; pass tuples",
    },
)


def build_java_rule(count: int, scala: str, time_api: str | None) -> tuple[Scheme, Rule]:
    """Return the scheme and kernel of the JVM's hashCode, modulo ``count`` unless that is 0."""
    check_choice(scala, "scala", ("2.12", "2.13"))
    check_choice(time_api, "time_api", _JVM)
    return _JVM[time_api], JavaHash(count, names_tuples=scala == "2.13", is_java_sql=time_api == "java.sql")


def build_portable_rule(count: int, python: str) -> tuple[Scheme, Rule]:
    """Return the scheme and kernel of PySpark's portable_hash, modulo ``count`` unless that is 0."""
    if not isinstance(python, str) or not re.fullmatch(r"3\.[1-9][0-9]", python):
        raise ValueError(f"python must be a version from '3.10' on, as text, got {python!r}")
    return _PYSPARK, PortableHash(count, is_sip24=python == "3.10")


class SqlHashPartitioner(Partitioner):
    """Spark SQL's hash partitioning, as used by ``df.repartition(n, columns)`` and ``bucketBy``.

    The key's type matters: the same number hashes differently as an int and as a bigint.

    Args:
        n: The number of partitions.

    >>> fp.SqlHashPartitioner(200).get_partition("Spark")
    165
    """

    def __init__(self, n: int) -> None:
        n = check_count(n, "the number of partitions")
        self._define(n, SQL, SparkHash(n, 42), n=n)


class HashPartitioner(Partitioner):
    """The ``HashPartitioner`` of Spark's Scala and Java RDD API, which takes the key's ``hashCode`` modulo ``n``.

    Several columns are hashed as a Scala tuple, and a decimal as a ``java.math.BigDecimal``.

    Args:
        n: The number of partitions.
        scala: The job's Scala version, "2.12" or "2.13". They hash tuples differently.
        time_api: The JVM classes of date and timestamp keys: "java.time" for ``LocalDate`` and ``Instant``, or
            "java.sql" for ``Timestamp``. Without it, such keys raise `TypeError`.

    >>> fp.HashPartitioner(200).assign([1, -1, None], types="int").tolist()
    [1, 199, 0]
    """

    scala: str
    time_api: str | None

    def __init__(self, n: int, scala: str = "2.13", *, time_api: str | None = None) -> None:
        n = check_count(n, "the number of partitions")
        self._define(n, *build_java_rule(n, scala, time_api), n=n, scala=scala, time_api=time_api)


class PySparkPartitioner(Partitioner):
    """The partitioning of PySpark's ``rdd.partitionBy(n)``. Several columns are hashed as a Python tuple.

    Args:
        n: The number of partitions.
        python: The workers' Python version, "3.10" or later. Python 3.10 hashes strings differently from later
            versions.

    >>> fp.PySparkPartitioner(200).get_partition("spark")
    163
    """

    python: str

    def __init__(self, n: int, python: str = "3.11") -> None:
        n = check_count(n, "the number of partitions")
        self._define(n, *build_portable_rule(n, python), n=n, python=python)


class PythonPartitioner(Partitioner):
    """Spark's JVM class ``PythonPartitioner``, which handles the JVM side of a PySpark shuffle.

    A bigint key is truncated to 32 bits, and any other key is hashed with ``hashCode``. To assign keys as
    ``rdd.partitionBy`` does, use `PySparkPartitioner` instead.

    Args:
        n: The number of partitions.

    >>> fp.PythonPartitioner(200).get_partition(2**32 + 7)
    7
    """

    def __init__(self, n: int) -> None:
        n = check_count(n, "the number of partitions")
        self._define(n, _JVM[None], JavaHash(n, cuts_longs=True), n=n)


def as_partitioner(partitioner: Partitioner | int) -> Partitioner:
    """Read an argument that takes a partitioner, or a count that stands for Spark SQL's."""
    if isinstance(partitioner, Partitioner):
        return partitioner
    if not hasattr(partitioner, "__index__"):
        raise TypeError(
            f"expected a partitioner, such as fp.SqlHashPartitioner(200), or a count; got {partitioner!r:.80}"
        )
    return SqlHashPartitioner(partitioner)
