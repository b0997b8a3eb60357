"""Flink's keyBy."""

from fastpart._checks import check_choice, check_count
from fastpart._kernels.rules.flink import FlinkSubtask
from fastpart.keys.schemes import SIGNED, UNPLACED_ADVICE, Scheme
from fastpart.partitioners.base import Partitioner

# Flink's limit on max_parallelism, and the least value that it chooses by default.
_MAX_KEY_GROUPS = 2**15
_MIN_DEFAULT_KEY_GROUPS = 128
_FLINK = Scheme(
    "Flink's keyBy",
    f"boolean, {SIGNED}, float, double, string, struct",
    {"null": f"Flink refuses a null key; {UNPLACED_ADVICE}", "shape": "a Flink tuple has 1 to 25 fields"},
)


class FlinkPartitioner(Partitioner):
    """The assignment of keys to subtasks by ``keyBy`` in Flink's Java DataStream API.

    Several columns are hashed as a Flink tuple.

    Args:
        n: The parallelism, up to 32,768.
        max_parallelism: The number of key groups, from ``n`` to 32,768. The default is the one that Flink chooses for
            ``n``.
        unplaced: -1 gives a null key the id -1. By default a null key raises `RefusedKeyError`.

    >>> fp.FlinkPartitioner(7).get_partition("abc")
    6
    """

    max_parallelism: int

    def __init__(self, n: int, max_parallelism: int | None = None, *, unplaced: int | None = None) -> None:
        n = check_count(n, "Flink's parallelism", high=_MAX_KEY_GROUPS)
        if max_parallelism is None:
            power_of_two = 1 << (n + n // 2 - 1).bit_length()  # Flink rounds 1.5 * n up to one.
            max_parallelism = min(max(power_of_two, _MIN_DEFAULT_KEY_GROUPS), _MAX_KEY_GROUPS)
        groups = check_count(max_parallelism, "max_parallelism", low=n, high=_MAX_KEY_GROUPS)
        check_choice(unplaced, "unplaced", (None, -1))
        self._define(
            n, _FLINK, FlinkSubtask(n, groups, unplaced == -1), n=n, max_parallelism=groups, unplaced=unplaced
        )
