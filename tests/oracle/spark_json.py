"""Asks Spark for the schemas and rows of JSON Lines files. Run it to record the answers into answers/."""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa

from tests.oracle.recorded import save
from tests.oracle.session import spark_session

# The text of each file in a folder.
CASES = {
    "plain": ['{"s":"é\\n\\ud83d\\ude00","id":1,"ok":true,"x":0.1}\n{"id":null,"s":""}\n'],
    "dates": ['{"d":"2024-01-01","t":"2024-01-01T10:00:00Z","in":{"d":["2024-01-01 10:00"]}}\n'],
    "late date": ['{"id":1}\n' * 3 + '{"id":2,"l":[{"d":"2024-01-01","n":1}]}\n'],
    "large integers": ['{"n":9007199254740993}\n{"n":9223372036854775807}\n{"n":-9223372036854775808}\n'],
    "large doubles": ['{"x":1e300,"s":" 123456789012345678901234 ","n":9007199254740993}\n{"x":1}\n'],
    "whole doubles": ['{"x":1.0,"y":1e3,"z":-0.0}\n'],
    "late field": ['{"id":1}\n{"id":2,"b":{"y":1}}\n{"b":{"x":"a"}}\n{"b":null}\n'],
    "field in a later file": ['{"id":1,"s":{"b":1}}\n', '{"other":true}\n', '{"s":{"a":[1]}}\n'],
    "late fraction": ['{"x":1,"l":[1]}\n{"x":2.5,"l":[null,0.5]}\n{"l":null}\n'],
    "fraction in a later file": ['{"x":1,"s":{"x":[1]}}\n', '{"x":2.5,"s":{"x":[2.5]}}\n'],
    "always null": ['{"id":1,"n":null,"l":[],"m":[null],"s":{"n":null}}\n'],
    "null in one file": ['{"a":null,"b":[],"c":null}\n', '{"a":1,"b":[{"x":1}],"c":{"x":true}}\n'],
    "empty objects": ['{"id":1,"e":{},"l":[{}],"s":{"e":{},"x":1},"f":{}}\n{}\n{"f":{"x":1}}\n', "{}\n"],
    "order of names": ['{"b":1,"Z":2,"a.b":3,"_":4,"\uff5e":5,"\U0001f600":6,"s":{"b":1,"a":2}}\n'],
    "empty name": ['{"":1,"a":2}\n'],
    "as saved on Windows": ['\ufeff{"id":1}\r\n\r\n  \r\n {"id":2} \r\n{"id":3}'],
    "empty files": ["", "\n\n", '{"id":1}\n'],
}


def write_case(folder, name):
    folder = Path(folder, name)
    folder.mkdir()
    for number, text in enumerate(CASES[name]):
        (folder / f"{number}.json").write_bytes(text.encode())
    return str(folder)


def describe(table):
    """Return the types and the sorted rows as one text."""

    def name_type(data_type):
        if pa.types.is_struct(data_type):
            return {field.name: name_type(field.type) for field in data_type}
        return [name_type(data_type.value_type)] if pa.types.is_list(data_type) else str(data_type)

    return "\n".join(
        [json.dumps(name_type(pa.struct(table.schema))), *sorted(map(json.dumps, table.to_pylist()))]
    )


def ask_json(spark):
    with tempfile.TemporaryDirectory() as folder:
        return {
            name: list(describe(spark.read.json(write_case(folder, name)).toArrow()).encode())
            for name in CASES
        }


if __name__ == "__main__":
    with spark_session() as spark:
        save("spark-json", ask_json(spark), f"pyspark {version('pyspark')}")
