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
program = Path(sysconfig.get_path("scripts"), "fastpart")
output = subprocess.check_output([program, "assign", "keys.parquet", "--by", "key", "-n", "200"], text=True)
assert output.endswith(",165\n"), output

output = subprocess.check_output([program, "bench", "--rows", "10000"], text=True)
assert "No peer is installed" in output and "upsert" in output, output
