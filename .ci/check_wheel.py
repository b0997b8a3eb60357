"""Uses an installed fastpart that has none of its extras, from a folder outside the checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import fastpart as fp

package = Path(fp.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").is_file()
for name in fp.__all__:
    getattr(fp, name)

partitioner = fp.SqlHashPartitioner(200)
table = pa.table({"key": ["Spark"]})
assert partitioner.get_partition("Spark") == 165
assert fp.split(table, partitioner, by=["key"])[165] == table

pq.write_table(table, "keys.parquet")
command = [
    Path(sysconfig.get_path("scripts"), "fastpart"),
    "assign",
    "keys.parquet",
    "--by",
    "key",
    "-n",
    "200",
]
output = subprocess.check_output(command, text=True)
assert output.endswith(",165\n"), output
