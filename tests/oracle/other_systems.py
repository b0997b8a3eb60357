"""Asks Hive, Iceberg, Kafka and Flink."""

import ctypes
import struct
from importlib.metadata import files

import pyarrow as pa

from tests.oracle.jvm import tokens, tuples
from tests.oracle.keys import as_one_column, counts_for, only, python_values

JAVA_PRIMITIVES = "bool int8 int16 int32 int64 float double"
HIVE_NAMES = {
    "bool": "boolean",
    "int8": "tinyint",
    "int16": "smallint",
    "int32": "int",
    "int64": "bigint",
    "float": "float",
    "double": "double",
    "string": "string",
    "null": "int",
    "date32[day]": "date",
}


def _hive_type(type):
    if pa.types.is_struct(type):
        return f"struct<{','.join(f'{field.name}:{_hive_type(field.type)}' for field in type)}>"
    if pa.types.is_nested(type):
        return f"array<{_hive_type(type.value_type)}>"
    if pa.types.is_decimal(type):
        return f"decimal({type.precision},{type.scale})"
    if "binary" in str(type):
        return "binary"
    return "timestamp" if pa.types.is_timestamp(type) else HIVE_NAMES[str(type)]


def _ask_hive(java, program, version, cases):
    questions = {}
    for name, case in cases.items():
        fields = [tokens(column, "timestamp") for column in case.columns]
        rows = tuples(fields, len(case))
        types = ",".join(_hive_type(column.type) for column in case.columns)
        questions |= {f"hive-{version}/{name}/{n}": (version, rows, n, types) for n in counts_for(name)}
    return java.ask(program, questions)


def ask_hive(java, cases):
    """The Hive in pyspark's jars has version 1, and version 2's hash of a string."""
    more = "null string binary fixed_size_binary date32 timestamp decimal128"
    first = only(cases, f"{JAVA_PRIMITIVES} {more} struct list fixed_size_list")
    return _ask_hive(java, "Hive", "v1", first) | _ask_hive(java, "Hive", "v2", only(cases, "string"))


def ask_trino(java, cases):
    cases = only(cases, f"{JAVA_PRIMITIVES} null string date32 struct")
    flat = {name: case for name, case in cases.items() if "struct" not in name}
    return _ask_hive(java, "TrinoHive", "v2", flat)


FLINK_COUNTS = [1, 7, 85, 86, 171, 172, 200, 1024, 21845, 21846, 32768]


def ask_flink(java, cases):
    questions = {}
    for name, case in only(cases, f"{JAVA_PRIMITIVES} null string struct").items():
        questions |= {f"flink/{name}/{n}": ("key_by", case, n, None) for n in counts_for(name, FLINK_COUNTS)}
    for name in ("int32", "string"):
        questions |= {f"flink-720/{name}/{n}": ("key_by", cases[name], n, 720) for n in (7, 200, 720)}
    return java.ask("Flink", questions)


def _kafka_cases(cases):
    plain = only(cases, "null bool int16 int32 int64 float double string binary fixed_size_binary")
    return plain | {"uuid_as_text": cases["uuid_as_text"]}


def ask_java_kafka(java, cases):
    cases = _kafka_cases(cases)
    questions = {f"kafka/{name}/{n}": ("key", cases[name], n) for name in cases for n in counts_for(name)}
    return java.ask("Kafka", questions)


def serialized(column):
    """Return the bytes of Java's stock serializers, which the recorded answers hold to the real ones."""
    type = column.type
    if type == pa.uuid():
        return [value and str(value).encode() for value in python_values(column)]
    if pa.types.is_boolean(type):
        return [None if value is None else bytes([value]) for value in column.to_pylist()]
    if not pa.types.is_primitive(type) or pa.types.is_null(type):
        return column.cast(pa.binary()).to_pylist()
    nan = (
        struct.pack(">Q", 0x7FF8 << 48) if type == pa.float64() else None
    )  # A Float keeps its NaN's payload.
    pairs = zip(column.to_pylist(), column.view(f"uint{type.bit_width}").to_pylist(), strict=True)
    return [
        None if value is None else nan if nan and value != value else bits.to_bytes(type.byte_width, "big")
        for value, bits in pairs
    ]


def ask_kafka_clients(cases):
    """Call the partitioners that librdkafka exports, and kafka-python's copy of Java's."""
    from kafka.partitioner.default import murmur2

    path = next(file for file in files("confluent-kafka") if file.name.startswith("librdkafka"))
    library = ctypes.CDLL(str(path.locate()))
    answers = {}
    for name, case in _kafka_cases(cases).items():
        keys = serialized(case.columns[0])
        hashes = [None if key is None else murmur2(key) & 0x7FFFFFFF for key in keys]
        for n in counts_for(name):
            answers[f"kafka/{name}/{n}"] = [hash and hash % n for hash in hashes]
            for rule, partitioner in [("kafka-crc32", "consistent"), ("kafka-fnv1a", "fnv1a")]:
                place = library[f"rd_kafka_msg_partitioner_{partitioner}"]
                answers[f"{rule}/{name}/{n}"] = [
                    place(None, key, ctypes.c_size_t(len(key or b"")), n, None, None) for key in keys
                ]
    return answers


def ask_kafka_producer(partitioner, keys):
    """Produce to librdkafka's in-process mock cluster. Return the topic's partition count and each key's."""
    from confluent_kafka import Producer

    settings = {"test.mock.num.brokers": 1, "partitioner": partitioner, "enable.metrics.push": False}
    # Otherwise a null key sticks to a random partition before the partitioner sees it.
    producer = Producer(settings | {"sticky.partitioning.linger.ms": 0, "log_level": 3})
    n = len(producer.list_topics("keys", timeout=20).topics["keys"].partitions)
    ids = {}

    def report(error, message):
        ids[int(message.value())] = error or message.partition()

    for row, key in enumerate(keys):
        producer.produce("keys", str(row), key, on_delivery=report)
    producer.flush(20)
    return n, [ids[row] for row in range(len(keys))]


def _iceberg_column(column):
    """Return a column's Iceberg type, and its values as PyIceberg holds them."""
    from pyiceberg import types
    from pyiceberg.io.pyarrow import _ConvertToIcebergWithoutIDs, visit_pyarrow

    type = column.type
    if pa.types.is_integer(type) or pa.types.is_null(type):
        narrow = pa.types.is_null(type) or type.bit_width < 32 or type == pa.int32()
        return types.IntegerType() if narrow else types.LongType(), column.to_pylist()
    if pa.types.is_timestamp(type) and type.unit == "ns":
        return types.TimestampNanoType(), column.view("int64").to_pylist()
    values = column.view(f"int{type.bit_width}") if pa.types.is_temporal(type) else column
    return visit_pyarrow(type, _ConvertToIcebergWithoutIDs()), python_values(values)


def ask_iceberg(cases):
    from pyiceberg.transforms import BucketTransform

    integers = "null int8 int16 int32 int64 uint8 uint16 uint32"
    times = "date32 time64 timestamp"
    answers = {}
    for name, case in only(
        cases, f"{integers} {times} decimal128 string binary fixed_size_binary uuid"
    ).items():
        if name == "time_nanos":
            continue
        type, values = _iceberg_column(as_one_column(case))
        for n in counts_for(name):
            ids = [*map(BucketTransform(n).transform(type), values)]
            if name == "timestamp_nanos":
                # Before 1970, PyIceberg floors a fraction of a microsecond and its Rust core cuts it off.
                ids = [
                    None if ns and ns < 0 and ns % 1000 else id for id, ns in zip(ids, values, strict=True)
                ]
            answers[f"iceberg/{name}/{n}"] = ids
    return answers
