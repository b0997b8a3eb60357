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
    """A producer's partition for a key that Java's stock serializers wrote.

    ``algorithm`` is "murmur2" (Java's default), or librdkafka's "crc32" (``consistent``) or "fnv1a". Those two place a
    null as the empty key. Under "murmur2" a null is an error, or -1 with ``unplaced=-1``.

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
