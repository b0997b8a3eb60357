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
    """Spark SQL's ``df.repartition(n, columns)`` and ``bucketBy``. The key's type matters: an int is not a bigint.

    >>> fp.SqlHashPartitioner(200).get_partition("Spark")
    165
    """

    def __init__(self, n: int) -> None:
        n = check_count(n, "the number of partitions")
        self._define(n, SQL, SparkHash(n, 42), n=n)


class HashPartitioner(Partitioner):
    """The RDD API's HashPartitioner on the JVM: ``hashCode``, modulo ``n``.

    Several columns are a Scala tuple, whose hash differs between Scala 2.12 and 2.13. A decimal is a
    java.math.BigDecimal. Dates and timestamps need ``time_api``: "java.time" (LocalDate, Instant) or "java.sql"
    (Timestamp).

    >>> fp.HashPartitioner(200).assign([1, -1, None], types="int").tolist()
    [1, 199, 0]
    """

    scala: str
    time_api: str | None

    def __init__(self, n: int, scala: str = "2.13", *, time_api: str | None = None) -> None:
        n = check_count(n, "the number of partitions")
        self._define(n, *build_java_rule(n, scala, time_api), n=n, scala=scala, time_api=time_api)


class PySparkPartitioner(Partitioner):
    """PySpark's ``rdd.partitionBy(n)``. Several columns are a tuple.

    ``python`` is the workers' version: 3.10 hashes text differently from later ones.

    >>> fp.PySparkPartitioner(200).get_partition("spark")
    163
    """

    python: str

    def __init__(self, n: int, python: str = "3.11") -> None:
        n = check_count(n, "the number of partitions")
        self._define(n, *build_portable_rule(n, python), n=n, python=python)


class PythonPartitioner(Partitioner):
    """The JVM half of PySpark's shuffle: a bigint is cut to 32 bits, and any other key goes by ``hashCode``.

    To place keys as ``rdd.partitionBy`` does, use `PySparkPartitioner`.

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
