"""Asks PySpark where rdd.partitionBy puts a key."""

import os
import pickle
import subprocess
import sys

from tests.oracle.keys import as_one_column, counts_for, only, python_values

KINDS = (
    "null bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float double decimal128 "
    "string binary fixed_size_binary date32 struct"
)
SHUFFLED = ["int64", "string", "bool+int8+int16+int64+string"]

# Spark starts its workers with PYTHONHASHSEED=0, which only a new process can do.
WORKER = """
import pickle, sys
from pyspark.rdd import portable_hash
columns = pickle.load(sys.stdin.buffer)
pickle.dump([[portable_hash(key) for key in keys] for keys in columns], sys.stdout.buffer)
"""


def _holds_nan(key):
    return any(map(_holds_nan, key)) if isinstance(key, tuple) else key != key


def ask_hashes(cases, python=sys.executable, suffix=""):
    keys = {name: python_values(as_one_column(case)) for name, case in only(cases, KINDS).items()}
    done = subprocess.run(
        [python, "-c", WORKER],
        input=pickle.dumps([*keys.values()]),
        env=os.environ | {"PYTHONHASHSEED": "0"},
        stdout=subprocess.PIPE,
        check=True,
    )
    answers = {}
    for (name, values), hashes in zip(keys.items(), pickle.loads(done.stdout), strict=True):
        # A NaN hashes by its address.
        hashes = [None if _holds_nan(key) else hash for key, hash in zip(values, hashes, strict=True)]
        answers[f"portable_hash{suffix}/{name}"] = hashes
        for n in counts_for(name):
            answers[f"pyspark{suffix}/{name}/{n}"] = [hash and hash % n for hash in hashes]
    return answers


def ask_shuffles(spark, cases, n=3):
    """Return the partitions that one real partitionBy gave."""
    keys = {name: python_values(as_one_column(cases[name])) for name in SHUFFLED}
    pairs = [(key, (name, row)) for name, values in keys.items() for row, key in enumerate(values)]
    parts = spark.sparkContext.parallelize(pairs, 1).partitionBy(n).values().glom().collect()
    ids = {source: id for id, part in enumerate(parts) for source in part}
    return {f"pyspark/{name}/{n}": [ids[name, row] for row in range(len(keys[name]))] for name in keys}
