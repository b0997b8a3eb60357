"""Recognises ORC and Avro, which are not read, and says how to pass their rows instead."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The command line imports this module before it needs pyarrow.
    import pyarrow as pa

_ADVICE = {
    "orc": "ORC files are not read. In Python, pass their rows as the source: "
    "pyarrow.dataset.dataset(path, format='orc'). Or convert them to Parquet",
    "avro": "Avro files are not read. In Python, pass their rows as the source: "
    "polars.read_avro(path). Or convert them to Parquet",
}


def refuse_unsupported_format(name: object, file: object = None) -> None:
    """Raise if a suffix or a ``format=`` names one of these formats."""
    if advice := _ADVICE.get(str(name).lower()):
        raise ValueError(advice if file is None else f"cannot read {file}: {advice}")


def detect_unsupported_format(first_bytes: bytes, stream: "pa.NativeFile") -> str | None:
    if first_bytes.startswith(b"Obj\x01"):
        return "avro"
    # A CSV header may start with these letters too, but an ORC file also has them before its last byte.
    if (
        first_bytes.startswith(b"ORC")
        and stream.size() > 8
        and stream.read_at(3, stream.size() - 4) == b"ORC"
    ):
        return "orc"
    return None
