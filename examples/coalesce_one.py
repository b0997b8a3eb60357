"""The trap: coalesce(1) after a filter makes one task read and filter all 1,000 partitions.

Compare repartition_one.py.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import fastpart as fp

events = fp.Dataset.from_table(pa.table({"id": np.arange(1_000_000)}), 1000)
rare = events.filter(pc.field("id") < 100).coalesce(1)

print(rare.explain())
print(rare.collect().num_rows, "rows")
