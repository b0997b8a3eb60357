from pathlib import Path

import pyarrow as pa

import fastpart as fp

# Each of 10 users has 6 events, over 3 days. One more event has no user.
EVENTS = pa.table(
    {
        "user": [n % 10 for n in range(60)] + [None],
        "id": range(61),
        "seen": [5] * 60 + [None],
        "note": ["old"] * 61,
        "day": [n % 3 for n in range(61)],
    }
)


def create(tables, rows=EVENTS, **options):
    return tables.create(rows, "user", partition_by="day", **options)


def events(*rows, **more):
    """Make a source from tuples of user, id, seen, note and day."""
    table = pa.Table.from_pylist(
        [dict(zip(EVENTS.column_names, row, strict=True)) for row in rows], EVENTS.schema
    )
    for name, values in more.items():
        table = table.append_column(name, [values])
    return table


def in_order(rows):
    return sorted(rows.select(EVENTS.column_names).to_pylist(), key=repr)


def read(table):
    return in_order(fp.Dataset.read(table).collect())


def find(table, id):
    return [tuple(row.values()) for row in read(table) if row["id"] == id]


def list_all_files():
    return sorted(Path().rglob("*.parquet"))
