"""Puts questions to the Java programs in java/, which call the real classes."""

import json
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cached_property, lru_cache
from os import pathsep
from pathlib import Path

import pyarrow as pa

from tests.oracle.keys import Case, as_one_column, python_values
from tests.oracle.session import spark_jars

SOURCES = Path(__file__).parent / "java"


def tokens(column, timestamps="instant"):
    """Return each value as Oracle.java reads it. ``timestamps`` picks Instant or java.sql.Timestamp."""
    type = column.type
    if pa.types.is_struct(type):
        fields = [tokens(field, timestamps) for field in column.flatten()]
        texts = tuples(fields, len(column))
    elif pa.types.is_list(type) or pa.types.is_fixed_size_list(type):
        texts = [row.is_valid and listed(tokens(row.values, timestamps)) for row in column]
    else:
        kind, values = _scalars(column, timestamps)
        texts = [f"{kind}:{value}" for value in values]
    return [
        text if valid else "null:" for text, valid in zip(texts, column.is_valid().to_pylist(), strict=True)
    ]


def _scalars(column, timestamps):
    type = column.type
    if type == pa.uuid():
        return "uuid", python_values(column)
    if pa.types.is_timestamp(type):
        scale = {"us": 1000, "ns": 1}[type.unit]
        return timestamps, [(ticks or 0) * scale for ticks in column.view("int64").to_pylist()]
    if pa.types.is_floating(type) or pa.types.is_date(type):
        kind = "date" if pa.types.is_date(type) else type
        return kind, column.view(f"int{type.bit_width}").to_pylist()
    if type in (pa.string(), pa.binary()) or type.id == pa.binary(1).id:
        kind = "string" if type == pa.string() else "bytes"
        return kind, [(value or b"").hex() for value in column.cast(pa.binary()).to_pylist()]
    return "decimal" if pa.types.is_decimal(type) else type, column.to_pylist()


def tuples(fields, length):
    return [" ".join([f"tuple:{len(fields)}", *(field[row] for field in fields)]) for row in range(length)]


def listed(items):
    return " ".join([f"list:{len(items)}", *items])


@lru_cache(maxsize=4)
def _keys(case):
    return listed(tokens(as_one_column(case)))


def _argument(value):
    if isinstance(value, Case):
        return _keys(value)
    if isinstance(value, list):
        return listed([item if isinstance(item, str) else _argument(item) for item in value])
    if isinstance(value, str):
        return f"string:{value.encode().hex()}"
    return "null:" if value is None else f"{'bool' if isinstance(value, bool) else 'int32'}:{value}"


class Java:
    """``ask(program, {name: (question, *arguments)})`` answers all the questions in one run of the program.

    An argument is a case, a list of tokens, a string, an int, a bool or None.
    """

    def __init__(self, folder, class_path, spark):
        self.folder, self.class_path, self.spark = folder, class_path, spark

    def ask(self, program, questions):
        asked, answered = self.folder / "questions", self.folder / "answers"
        asked.write_text("".join(listed([*map(_argument, parts)]) + "\n" for parts in questions.values()))
        if self.spark is None:
            class_path = f"{self.folder}{pathsep}{self.class_path}"
            subprocess.run(["java", "-cp", class_path, "Oracle", program, asked, answered], check=True)
        else:
            self._loader.loadClass(program).newInstance().run(str(asked), str(answered))
        return dict(zip(questions, map(json.loads, answered.read_text().splitlines()), strict=True))

    @cached_property
    def _loader(self):
        gateway = self.spark.sparkContext._gateway
        urls = gateway.new_array(gateway.jvm.java.net.URL, 1)
        urls[0] = gateway.jvm.java.io.File(str(self.folder)).toURI().toURL()
        return gateway.jvm.java.net.URLClassLoader(urls)


@contextmanager
def java(*programs, class_path=None, spark=None):
    """Compile the programs. Given a session, they run in its JVM, which saves starting another."""
    class_path = class_path or spark_jars()
    with tempfile.TemporaryDirectory(prefix="fastpart-oracle-") as folder:
        sources = [SOURCES / f"{name}.java" for name in ("Oracle", *programs)]
        options = ["-J-XX:TieredStopAtLevel=1", "-proc:none", "-nowarn", "-cp", class_path, "-d", folder]
        subprocess.run(["javac", *options, *sources], check=True)
        yield Java(Path(folder), class_path, spark)
