"""The cure: repartition(1) filters in 1,000 tasks, and shuffles only the rows that pass.

Compare coalesce_one.py.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import fastpart as fp

events = fp.Dataset.from_table(pa.table({"id": np.arange(1_000_000)}), 1000)
rare = events.filter(pc.field("id") < 100).repartition(1)

print(rare.explain())
print(rare.collect().num_rows, "rows")
