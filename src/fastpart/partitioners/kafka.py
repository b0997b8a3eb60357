"""Where a Kafka producer sends a keyed record."""

from fastpart._checks import check_choice, check_count
from fastpart._kernels.rules.kafka import KafkaHash
from fastpart.keys.schemes import UNPLACED_ADVICE, Scheme
from fastpart.partitioners.base import Partitioner

_KAFKA = Scheme(
    "Kafka's partitioner",
    "boolean, smallint, int, bigint, float, double, string, binary",
    {
        "null": f"Java's producer gives a null key no fixed partition; {UNPLACED_ADVICE}",
        "shape": "a record's key is one column; join the parts as the producer's serializer does",
        "uuid": "Java's UUIDSerializer writes it as text, which is types='string'",
    },
)


class KafkaPartitioner(Partitioner):
    """The partition that a Kafka producer chooses for a record's key.

    The key is one column, encoded as Kafka's standard Java serializers encode it.

    Args:
        n: The number of partitions in the topic.
        algorithm: "murmur2" for the Java producer, "crc32" for librdkafka's ``consistent`` partitioner, or "fnv1a" for
            its ``fnv1a`` partitioner. The last two treat a null key as an empty one.
        unplaced: Under "murmur2", -1 gives a null key the id -1. By default a null key raises `RefusedKeyError`.

    >>> fp.KafkaPartitioner(200).get_partition("abc")
    107
    """

    algorithm: str

    def __init__(self, n: int, algorithm: str = "murmur2", *, unplaced: int | None = None) -> None:
        n = check_count(n, "the number of partitions")
        check_choice(algorithm, "algorithm", ("murmur2", "crc32", "fnv1a"))
        check_choice(unplaced, "unplaced", (None, -1))
        self._define(
            n, _KAFKA, KafkaHash(n, algorithm, unplaced == -1), n=n, algorithm=algorithm, unplaced=unplaced
        )
