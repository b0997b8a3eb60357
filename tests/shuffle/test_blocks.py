"""A part that is gathered from routed blocks has the rows that a filter and a take would give."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart._arrow.take import take_table
from fastpart.io.formats.parquet.passthrough import to_passthrough_field
from fastpart.shuffle.memory.blocks import BlockReader, RoutedBlock
from tests.shuffle.columns import every_type, word

PARTS = 3


def check(tables, full=True):
    random = np.random.default_rng(0)
    ids = [random.integers(0, PARTS, len(table), np.int32) for table in tables]
    held = [RoutedBlock.route(table, own, PARTS) for table, own in zip(tables, ids, strict=True)]
    blocks, rows = BlockReader(held), [row for table in tables for row in table.to_pylist()]
    for part in np.unique(np.concatenate(ids)):
        expected = [rows[at] for at in np.flatnonzero(np.concatenate(ids) == part)]
        order, name = random.permutation(len(expected)), tables[0].column_names[-1]
        for found, right in (
            (blocks.read(part), expected),
            (blocks.read(part, order=order), [expected[at] for at in order]),
        ):
            found.validate(full=full)
            assert found.schema.equals(tables[0].schema, check_metadata=True) and found.to_pylist() == right
        assert blocks.read(part, (name,)).to_pylist() == [{name: row[name]} for row in expected]
    for block, table, own in zip(held, tables, ids, strict=True):
        assert block.restore_types().schema.equals(table.schema, check_metadata=True)
        assert block.restore_types().to_pylist() == take_table(table, own.argsort(kind="stable")).to_pylist()
    return held, blocks


def test_all_types_side_by_side():
    check([every_type(rows, rows)[3:] for rows in (70, 4, 200)])


@pytest.mark.parametrize("name", every_type(1).column_names)
def test_each_type_alone(name):
    check([every_type(rows, rows).select([name])[1:] for rows in (40, 2, 90)])


@pytest.mark.parametrize("kind", [pa.int32(), pa.int64(), pa.uint32(), pa.uint64(), pa.binary(4)])
@pytest.mark.parametrize("bits", [7, 15, 31])
@pytest.mark.parametrize("sign", [1, -1])
def test_numbers_are_held_narrow_only_if_all_fit(kind, bits, sign):
    def column(last):
        values = np.r_[np.arange(2500) % 100, last].astype(f"i{kind.byte_width}")
        return pa.table({"a": pa.array(values).view(kind)})

    edge = (1 << bits) - 1 if sign > 0 else -1 << bits
    held, _ = check([column(edge), column(edge + sign), column(0)])
    widths = [block.table.schema.types[0].byte_width for block in held]
    assert widths == [(bits + 1) // 8, min((bits + 1) // 4, kind.byte_width), 1]


MAYBE_WORD = st.none() | st.integers(0, 40).map(word)
ITEMS = st.none() | st.fixed_dictionaries(
    {
        "flag": st.none() | st.booleans(),
        "words": st.none() | st.lists(MAYBE_WORD, max_size=3),
        "word": MAYBE_WORD,
    }
)
NESTED = pa.list_(pa.struct({"flag": pa.bool_(), "words": pa.large_list(pa.string()), "word": pa.string()}))


@given(
    st.lists(
        st.lists(st.none() | st.lists(ITEMS, max_size=3), min_size=1, max_size=12), min_size=1, max_size=3
    ),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
def test_nested_values_passed_through_or_not(chunks, repeats):
    schema = pa.schema([to_passthrough_field(pa.field("a", NESTED), repeats)])
    # Under a null struct, pyarrow makes codes that its own full validation refuses.
    check([pa.table([pa.array(chunk, schema.types[0])], schema=schema) for chunk in chunks], full=False)


@pytest.mark.parametrize("entries", [1, 100, 300, 70_000])
def test_passthrough_dictionaries_merge_into_the_entries_in_use(entries):
    schema, random = (
        pa.schema([to_passthrough_field(pa.field("a", pa.string()), [True])]),
        np.random.default_rng(0),
    )

    def table():
        texts = pa.array(
            [f"{'long ' * (at % 4)}{at}" if at else "" for at in random.permutation(entries + 1)]
        )
        codes = pa.array(random.integers(0, entries, 600, np.int32), mask=random.random(600) < 0.1)
        return pa.table([pa.DictionaryArray.from_arrays(codes, texts[1:])], schema=schema)

    column = check([table(), table(), table()])[1].read(1)["a"].chunk(0)
    assert sorted(column.dictionary.to_pylist()) == sorted(set(column.drop_null().to_pylist()))


def test_a_part_too_large_for_one_array_comes_in_several():
    items = pa.Array.from_buffers(pa.struct([]), 2**30 + 1, [None], 0, children=[])
    table = pa.table({"a": pa.ListArray.from_arrays([0, 1, len(items)], items)})
    rows = BlockReader([RoutedBlock(table, np.array([0, 2]), table.schema, 8)] * 2).read(0)
    assert [chunk.value_lengths().to_pylist() for chunk in rows["a"].chunks] == [[1, 2**30]] * 2


@pytest.mark.parametrize("order", [[0, 0, 1], [0, 1, 3], [-1, 0, 1], [0, 1]])
def test_an_order_must_name_each_row_once(order):
    blocks = BlockReader([RoutedBlock.route(pa.table({"a": list("abc")}), np.zeros(3, np.int32), 1)])
    with pytest.raises(ValueError, match="each row once"):
        blocks.read(0, order=np.array(order))


def test_narrowed_blocks_may_later_be_spilled(monkeypatch):
    monkeypatch.setenv("FASTPART_NUM_THREADS", "2")
    restored, restore = [], RoutedBlock.restore_types
    monkeypatch.setattr(
        RoutedBlock, "restore_types", lambda block: restored.append(block.table.schema) or restore(block)
    )
    ids = np.arange(600_000)
    rows = fp.Dataset.from_table(pa.table({"id": ids, "small": ids % 100}), 12).partition_by(4, "id")
    assert rows.partitions(memory_limit="16MB") == rows.partitions()
    assert pa.schema({"id": pa.int32(), "small": pa.int8()}) in restored


def test_a_part_takes_little_more_memory_than_its_rows():
    table = pa.table({"text": ["x" * 1000] * 900 + [""] * 100, "lists": [[1, None]] * 1000})
    blocks = BlockReader([RoutedBlock.route(table, (np.arange(1000) >= 900).astype(np.int32), 2)])
    for part in range(2):
        before = pa.total_allocated_bytes()
        rows = blocks.read(part)
        assert rows.nbytes <= pa.total_allocated_bytes() - before <= rows.nbytes + 8192
        del rows
        assert pa.total_allocated_bytes() == before
