import datetime as dt
import uuid
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.table.sorting import NullOrder
from pyiceberg.transforms import BucketTransform, IdentityTransform

START = dt.datetime(1969, 12, 30)
KEYS = {
    "n": (pa.int32(), lambda at: at - 9),
    "id": (pa.int64(), lambda at: at << 33),
    "name": (pa.string(), lambda at: f"é{at}"),
    "day": (pa.date32(), lambda at: START.date() + dt.timedelta(at)),
    "price": (pa.decimal128(9, 2), lambda at: Decimal(at - 9) / 4),
    "code": (pa.uuid(), lambda at: uuid.UUID(int=at * 7919 << 100)),
}
# Each of 20 keys 20 times, and nulls.
ROWS = pa.table(
    {
        name: pa.array([make(at % 20) for at in range(400)] + [None] * 3, kind)
        for name, (kind, make) in KEYS.items()
    }
    | {"row": range(403), "at": [START + dt.timedelta(minutes=10 * at) for at in range(403)]}
)


def new_table(key="id", rows=ROWS, count=4, name="t", **properties):
    catalog = SqlCatalog("test", uri=f"sqlite:///{Path.cwd()}/catalog.db", warehouse=Path.cwd().as_uri())
    catalog.create_namespace_if_not_exists("shop")
    table = catalog.create_table(f"shop.{name}", rows.schema, properties=properties)
    if key:
        with table.update_spec() as spec:
            spec.add_field(key, BucketTransform(count))
        with table.update_sort_order() as order:
            order.asc(key, IdentityTransform(), NullOrder.NULLS_FIRST)
    return table
