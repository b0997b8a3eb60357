"""The hashes behind the partitioners, over whole columns. Each takes the same columns as ``Partitioner.assign``."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastpart._checks import check_count
from fastpart._kernels.rules.driver import Rule
from fastpart._kernels.rules.integers import Modulo
from fastpart._kernels.rules.spark_sql import SparkHash, SparkXxHash
from fastpart.keys import Types, read_keys
from fastpart.keys.schemes import INTEGERS, Scheme
from fastpart.partitioners.spark import SQL, build_java_rule, build_portable_rule

__all__ = ["java_hash_code", "non_negative_mod", "portable_hash", "spark_hash", "spark_xxhash64"]

_MODULO = Scheme("non_negative_mod", INTEGERS, {"null": "a null has no remainder"})


def _apply(scheme: Scheme, kernel: Rule, columns: tuple[Any, ...], types: Types, out: Any) -> NDArray[Any]:
    return scheme.apply(scheme.bind(kernel), read_keys(columns, types), out)


def _build_murmur3_rule(seed: int) -> tuple[Scheme, Rule]:
    return SQL, SparkHash(0, check_count(seed, "seed", low=-(2**31)))


def _build_xxhash64_rule(seed: int) -> tuple[Scheme, Rule]:
    return SQL, SparkXxHash(check_count(seed, "seed", low=-(2**63), high=2**63 - 1))


def get_hash_kernel(function: Any) -> Rule | None:
    """Return the kernel of one of the four hashes, or of a ``functools.partial`` that gives one its options."""
    builders: dict[Any, Any] = {
        spark_hash: _build_murmur3_rule,
        spark_xxhash64: _build_xxhash64_rule,
        java_hash_code: partial(build_java_rule, 0),
        portable_hash: partial(build_portable_rule, 0),
    }
    given: dict[str, Any] = {}
    if isinstance(function, partial) and not function.args:
        function, given = function.func, function.keywords
    is_known = any(function is known for known in builders)  # By identity, since it may be unhashable.
    if not is_known or "types" in given or "out" in given:
        return None
    options = {**function.__kwdefaults__, **given}
    del options["types"], options["out"]
    scheme, kernel = builders[function](**options)
    return scheme.bind(kernel)


def spark_hash(
    *columns: Any, seed: int = 42, types: Types = None, out: NDArray[np.int32] | None = None
) -> NDArray[np.int32]:
    """Return Spark SQL's ``hash(columns...)``, which is 32-bit Murmur3, for each row, as an int32 NumPy array.

    Args:
        *columns, types: The key columns and their types, as in `Partitioner.assign`.
        seed: The hash's seed. Spark uses 42.
        out: An int32 NumPy array to write the hashes into.

    Raises:
        TypeError: The hash does not support the key's type.
        RefusedKeyError: A key has no defined hash, or does not fit ``types``.

    >>> fp.hashes.spark_hash(["Spark", None]).tolist()
    [228093765, 42]
    """
    return _apply(*_build_murmur3_rule(seed), columns, types, out)


def spark_xxhash64(
    *columns: Any, seed: int = 42, types: Types = None, out: NDArray[np.int64] | None = None
) -> NDArray[np.int64]:
    """Return Spark SQL's ``xxhash64(columns...)`` for each row, as an int64 NumPy array.

    Spark does not use this hash for partitioning.

    Args:
        *columns, types: The key columns and their types, as in `Partitioner.assign`.
        seed: The hash's seed. Spark uses 42.
        out: An int64 NumPy array to write the hashes into.

    Raises:
        TypeError: The hash does not support the key's type.
        RefusedKeyError: A key has no defined hash, or does not fit ``types``.

    >>> fp.hashes.spark_xxhash64(["Spark"]).tolist()
    [-4294468057691064905]
    """
    return _apply(*_build_xxhash64_rule(seed), columns, types, out)


def java_hash_code(
    *columns: Any,
    scala: str = "2.13",
    time_api: str | None = None,
    types: Types = None,
    out: NDArray[np.int32] | None = None,
) -> NDArray[np.int32]:
    """Return the JVM's ``hashCode`` for each row, as an int32 NumPy array.

    Args:
        *columns, types: The key columns and their types, as in `Partitioner.assign`.
        scala, time_api: As in `HashPartitioner`.
        out: An int32 NumPy array to write the hashes into.

    Raises:
        TypeError: The hash does not support the key's type.
        RefusedKeyError: A key has no defined hash, or does not fit ``types``.

    >>> fp.hashes.java_hash_code(["spark"]).tolist()
    [109638365]
    """
    return _apply(*build_java_rule(0, scala, time_api), columns, types, out)


def portable_hash(
    *columns: Any, python: str = "3.11", types: Types = None, out: NDArray[np.int64] | None = None
) -> NDArray[np.int64]:
    """Return PySpark's ``portable_hash`` for each row, as an int64 NumPy array.

    Args:
        *columns, types: The key columns and their types, as in `Partitioner.assign`.
        python: The workers' Python version, as in `PySparkPartitioner`.
        out: An int64 NumPy array to write the hashes into.

    Raises:
        TypeError: The hash does not support the key's type.
        RefusedKeyError: A key has no defined hash, or does not fit ``types``.

    >>> fp.hashes.portable_hash([1], [2]).tolist()
    [3430029580082870073]
    """
    return _apply(*build_portable_rule(0, python), columns, types, out)


def non_negative_mod(values: Any, n: int, *, out: NDArray[np.int32] | None = None) -> NDArray[np.int32]:
    """Return each integer modulo ``n`` as an int32 NumPy array. The results lie in ``0..n-1``, even for negative
    values.

    Args:
        values: A column of integers.
        n: The divisor, which must be positive.
        out: An int32 NumPy array to write the results into.

    Raises:
        TypeError: The values are not integers.
        RefusedKeyError: A value is null.

    >>> fp.hashes.non_negative_mod([-1, 201], 200).tolist()
    [199, 1]
    """
    return _apply(_MODULO, Modulo(check_count(n, "n")), (values,), None, out)
