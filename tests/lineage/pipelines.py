"""Seeded random pipelines, each built twice: as a Dataset, and as a list of tables with plain pyarrow."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import fastpart as fp
from fastpart.lineage.jobs import Job

SCHEMA = pa.schema([("k", pa.int64()), ("s", pa.string()), ("v", pa.int64())])


def random_table(rows, seed=0, keys=40):
    generator = np.random.default_rng(seed)
    return pa.table(
        [
            pa.array(generator.integers(0, keys, rows), mask=generator.random(rows) < 0.05),
            pa.array(
                [f"é{at}" for at in generator.integers(0, 9, rows)],
                pa.string(),
                mask=generator.random(rows) < 0.05,
            ),
            generator.integers(-100, 100, rows),
        ],
        schema=SCHEMA,
    )


def rows_of(tables):
    return [table.to_pylist() for table in tables]


def in_order(table, by, direction="ascending"):
    """Sort as Spark SQL does, with nulls lowest."""
    columns = {}
    for name in by:
        columns |= {f"{name} is valid": table[name].is_valid(), name: table[name]}
    return table.take(pc.sort_indices(pa.table(columns), [(name, direction) for name in columns]))


def _whole(parts):
    return pa.concat_tables([SCHEMA.empty_table(), *parts])


def _placed(parts, partitioner, by):
    table = _whole(parts)
    ids = partitioner.assign(table.select(by))
    return [table.filter(ids == at) for at in range(partitioner.num_partitions)]


def _tripled(batches):
    for batch in batches:
        yield batch.set_column(0, "k", pc.multiply(batch["k"], 3))


def _summed(table, by):
    (other,) = {"k", "s"} - set(by) or {None}
    totals = table.group_by(by, use_threads=False).aggregate(
        [("v", "sum"), *([(other, "min")] if other else [])]
    )
    totals = totals.rename_columns({"v_sum": "v", **({f"{other}_min": other} if other else {})})
    return in_order(totals.select(SCHEMA.names), by)


def _joined(left, right, by, how):
    left = left.append_column("at", pa.array(range(len(left)), pa.int64()))
    right = right.select([*by, "v"]).rename_columns({"v": "w"})
    right = right.append_column("their_at", pa.array(range(len(right)), pa.int64()))
    table = left.join(right, by, join_type=how if how == "inner" else f"{how} outer")
    table = table.append_column("is_theirs", table["at"].is_null())
    return _added(in_order(table, [*by, "is_theirs", "at", "their_at"]))


def _added(rows):
    return pa.table(
        [rows["k"], rows["s"], pc.add(rows["v"].fill_null(7), rows["w"].fill_null(9))], schema=SCHEMA
    )


def _step(choose, built):
    dataset, parts = built[-1]
    by, n = choose.choice([["k"], ["k"], ["s"], ["k", "s"]]), choose.choice([1, 3, 3, 4])
    partitioner = choose.choice([fp.SqlHashPartitioner(n), fp.SqlHashPartitioner(n), fp.HashPartitioner(n)])
    other, other_parts = choose.choice(built)
    match choose.choice(
        [
            "filter",
            "map",
            "union",
            "prune",
            "range",
            "partition",
            "coalesce",
            "deal",
            "sort",
            "combine",
            "join",
        ]
    ):
        case "filter":
            test = pc.field("v") > choose.randrange(-100, 20)
            return dataset.filter(test), [part.filter(test) for part in parts]
        case "map":
            mapped = [pa.Table.from_batches(_tripled(part.to_batches()), SCHEMA) for part in parts]
            return dataset.map_partitions(_tripled), mapped
        case "union":
            both = dataset.union(other)
            if both.partitioner is not None and parts and other_parts:
                return both, list(map(_whole, zip(parts, other_parts, strict=True)))
            return both, parts + other_parts
        case "prune":
            return dataset.prune(lambda at: at % 3 != 1), [
                part for at, part in enumerate(parts) if at % 3 != 1
            ]
        case "range":
            kept = [part.filter((pc.field("k") >= 5) & (pc.field("k") <= 30)) for part in parts]
            if dataset.keys == ["k"] and isinstance(ranges := dataset.partitioner, fp.RangePartitioner):
                first, last = sorted(ranges.assign([5, 30]))
                assert not len(_whole(kept[:first] + kept[last + 1 :]))
                kept = kept[first : last + 1]
            return dataset.filter_by_range(5, 30, "k"), kept
        case "partition":
            return dataset.partition_by(partitioner, by), _placed(parts, partitioner, by)
        case "coalesce":
            return dataset.coalesce(n), [
                _whole(parts[at] for at in group) for group in fp.coalesce(len(parts), n).groups
            ]
        case "deal":
            ids = np.concatenate([[], *(fp.round_robin(len(part), n, at) for at, part in enumerate(parts))])
            return dataset.repartition(n), [_whole(parts).filter(ids == at) for at in range(n)]
        case "sort":
            direction = choose.choice(["ascending", "descending"])
            ordered = dataset.sort_by_key(by, n, direction == "ascending")
            ranges = dataset.sort_by_key(
                by, n, direction == "ascending"
            ).partitioner  # Leaves the first unsampled.
            return ordered, _placed([in_order(_whole(parts), by, direction)], ranges, by)
        case "combine":
            aggregator = {"v": "sum"} | {name: "min" for name in "ks" if name not in by}
            combined = dataset.combine_by_key(
                by, aggregator, partitioner, map_side_combine=choose.random() < 0.7
            )
            return combined.select(SCHEMA.names), [
                _summed(part, by) for part in _placed(parts, partitioner, by)
            ]
        case "join":
            if len(_whole(parts)) * len(_whole(other_parts)) > 100_000:
                return dataset, parts
            how = choose.choice(["inner", "left", "right", "full"])
            joined = dataset.join(other.select([*by, "v"]), by, choose.choice([None, partitioner]), how=how)
            sides = zip(
                *(_placed(each, joined.partitioner, by) for each in (parts, other_parts)), strict=True
            )
            added = joined.map_partitions(
                lambda batches: _added(batches.read_all().rename_columns({"v_right": "w"})),
                preserves_partitioning=True,
            )
            return added, [_joined(left, right, by, how) for left, right in sides]


def random_pipeline(seed, steps=6):
    """Return a dataset, and the tables that its partitions should be."""
    choose, built = random.Random(seed), []
    for at in range(2):
        table, n = random_table(choose.choice([0, 3, 150, 150]), seed * 2 + at), choose.randrange(1, 7)
        parts = [table[len(table) * at // n : len(table) * (at + 1) // n] for at in range(n)]
        built.append((fp.Dataset.from_table(table, n), parts))
    for _ in range(steps):
        built.append(_step(choose, built))
    return built[-1]


def run_partitions(dataset, task, **options):
    return Job.of(**options).run(dataset._node, task)
