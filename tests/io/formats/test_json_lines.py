"""JSON Lines as a source: Spark's types, files as people save them, and what is refused."""

import datetime
import decimal
import json
import pickle
import random
import re
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.orc
import pytest
from click.testing import CliRunner

import fastpart as fp
from fastpart._runtime.budget import Budget
from fastpart._runtime.pipeline import run_ahead
from fastpart.cli import cli
from fastpart.io.formats import kept_rows
from fastpart.io.formats.json_lines import format as json_format
from fastpart.io.formats.json_lines import long_lines, parsing
from fastpart.io.options import ReadOptions
from fastpart.io.scan.files import open_files
from tests.oracle import spark_json as oracle
from tests.oracle.recorded import load

GOOD_LINES = b'{"id":1,"s":{"x":1}}\n\n' * 20
KEEPING_ROWS = ReadOptions().within(Budget(1 << 30, 2))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["one block", "small blocks", "small blocks that are kept", "long lines", "halved"])
def blocks(request, monkeypatch):
    if request.param == "long lines":
        monkeypatch.setattr(long_lines, "_LONG_LINE_BYTES", 0)
    elif request.param == "halved":
        monkeypatch.setattr(parsing, "_SAMPLE_BYTES", 1)
        monkeypatch.setattr(parsing, "_MAX_INFERRED_BYTES", 1)
    elif request.param != "one block":
        monkeypatch.setattr(parsing, "BLOCK_BYTES", 16)
        monkeypatch.setattr(json_format, "_MAX_SMALL_FILE_BYTES", 0)
    if request.param.endswith("kept"):
        monkeypatch.setattr(kept_rows, "_MIN_SOURCE_BYTES", 0)
        monkeypatch.setattr("fastpart.lineage.dataset.ReadOptions.of", lambda *_: KEEPING_ROWS)


def save(name, *rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(path, **options):
    table = fp.Dataset.read(path, **options).collect()
    table.validate(full=True)
    return table


@pytest.mark.parametrize("name", oracle.CASES)
def test_schemas_and_rows_match_recorded_spark(blocks, name):
    assert oracle.describe(read(oracle.write_case(".", name))) == bytes(load("spark-json")[name]).decode()


@pytest.mark.live
def test_schemas_and_rows_match_live_spark(spark):
    for name, answer in oracle.ask_json(spark).items():
        assert oracle.describe(read(oracle.write_case(".", name))) == bytes(answer).decode(), name


@pytest.mark.parametrize("seed", range(6))
def test_random_rows_come_back_in_order(blocks, seed):
    rng = random.Random(seed)
    leaves = [[1, -(2**63), 2**53 + 1], [1, 0.25, 1e300], ["2024-01-01"] * 5 + ["é"], [True, False]]

    def make_generator(depth):
        kind = rng.choice(["leaf", "list", "object"]) if depth else "object"
        if depth > 2 or kind == "leaf":
            values = rng.choice(leaves)
            return lambda: rng.choice([None, *values])
        if kind == "list":
            item = make_generator(depth + 1)
            return lambda: rng.choice([None, [item() for _ in range(rng.randrange(3))]])
        fields = {name: make_generator(depth + 1) for name in "cab"}
        return lambda: {"n": 1} | {name: make() for name, make in fields.items() if rng.random() < 0.5}

    make_row = make_generator(0)
    rows = [make_row() for _ in range(20)]
    table = read(save("rows.json", *rows))
    assert table == pa.Table.from_pylist(rows, table.schema)
    assert table.column_names == sorted(set().union(*rows))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"id":2,}', "Expecting property name|Illegal trailing comma"),
        (b'{"id":2', "the object is not closed at column 8"),
        (b'{"id":"cut', "Unterminated string starting at column 7"),
        (b'{"id":2},', "Extra data at column 9"),
        (b"}", "Expecting value at column 1"),
        (b"7", "'7' is not a JSON object"),
        (b'{"t":"\xe9"}', "it is not UTF-8 text"),
        (b'{"t":"\\ud83d"}', "field 't' holds half of a surrogate pair"),
        (b'{"s":{"x":"a"}}', "field 's.x' changes from number to string"),
        (b'{"s":[1]}', "field 's' changes from object to array"),
        (b'{"id":1,"id":2}', "field 'id' is a duplicate key"),
        (
            b'{"id":9223372036854775808}',
            "field 'id' holds the integer 9223372036854775808, which does not fit",
        ),
        (b'{"l":[{"n":-9223372036854775809}]}', "field 'l.n' holds the integer -9223372036854775809"),
        (b'{"l":[9007199254740993,0.5]}', "field 'l' holds the integer 9007199254740993, which is too long"),
        (b'{"x":1e999}', "field 'x' is NaN, infinite or too large"),
    ],
)
@pytest.mark.parametrize("rest", [b"", b"\n" + GOOD_LINES], ids=["last", "inner"])
def test_a_bad_line_is_named_and_nothing_is_written(blocks, line, cause, rest):
    Path("feed.jsonl").write_bytes(GOOD_LINES + line + rest)
    with pytest.raises(ValueError, match=rf"feed\.jsonl as JSON Lines: line 41: ({cause})"):
        fp.write_buckets("feed.jsonl", "out", "id", 2)
    assert [path.name for path in Path().iterdir()] == ["feed.jsonl"]


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (['[{"id":1},{"id":2}]'], "holds a JSON array"),
        (['\n[\n  {\n    "id": 1\n  }\n]\n'], "holds a JSON array"),
        (['{\n  "id": 1\n}\n{\n  "id": 2\n}\n'], "line 1: .*pretty-printed"),
        (['{"id":1,\n "a":2}\n' * 5000], "line 1: .*pretty-printed"),
        (['{"id":1}\n{"ID":2}\n'], "'ID' and field 'id' differ only in letter case"),
        (['{"s":{"a":1}}', '{"s":{"A":1}}'], r"1\.json.*'s.A' and field 's.a' differ"),
        (['{"id":1}', '{"id":"a"}'], r"1\.json.*'id' changes from number to string"),
        (['{"id":9007199254740993}', '{"id":0.5}'], r"0\.json.*'id' holds the integer 9007199254740993"),
        (["{}\n{}\n"], "its objects are all empty"),
        (["".join(f'{{"k{number}":1}}\n' for number in range(100))], "line 51: there are over 50 different"),
        (['{"a":' * 1000 + "1" + "}" * 1000], "nested too deeply"),
    ],
)
def test_files_that_have_no_one_schema_are_refused(monkeypatch, texts, cause):
    monkeypatch.setattr("fastpart.io.formats.json_lines.schemas.MAX_FIELDS", 50)
    for number, text in enumerate(texts):
        Path(f"{number}.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read("*.json")


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.JSON", None), ("a.NdJson.GZ", "gzip"), ("a.jsonl.zst", "zstd"), ("a.json.bz2", "bz2"), ("a", None)],
)
def test_the_name_or_the_first_bytes_give_the_format(name, codec):
    with pa.output_stream(name, codec) as stream:
        stream.write(b'\xef\xbb\xbf\r\n{ "id": 1}\r\n')
    assert read(name).to_pylist() == [{"id": 1}]


def test_the_format_and_the_encoding_can_be_given():
    Path("a.log").write_text('{"s":"é"}\n', "utf-16")
    assert read("a.log", format="json", encoding="utf-16").to_pylist() == [{"s": "é"}]
    result = CliRunner().invoke(cli, f"assign {save('b.log', {'id': 7})} --format json --by id -n 8")
    (partition,) = fp.SqlHashPartitioner(8).assign(pa.array([7], pa.int64()))
    assert result.stdout.splitlines()[1] == f"7,{partition}"


@pytest.mark.parametrize("earlier", ["null", "[]", "[null]", "{}", "1", "0.5", '"a"', "true", "[1]"])
def test_known_types_never_change_or_drop_a_later_value(earlier):
    ((first, _),) = parsing.parse_lines(b'{"a":%s}' % earlier.encode(), pa.struct([]))
    for later in [
        None,
        1,
        0.5,
        "1",
        "2024-01-01",
        True,
        [],
        [None],
        [True],
        ["a"],
        [[1]],
        [{}],
        {},
        {"b": 1},
    ]:
        try:
            ((rows, _),) = parsing.parse_lines(json.dumps({"a": later}).encode(), first.type)
        except ValueError as error:
            assert earlier != "null" and "field 'a' changes from" in str(error)
        else:
            rows.validate(full=True)
            assert rows.to_pylist() == [{"a": later}]


def test_batches_of_rows_that_lack_most_fields_keep_to_the_budget():
    rows = [{"l": [number]} if number % 3 else {"l": None} for number in range(5000)]
    save("a.json", *rows, {"l": [0.5]} | {f"k{number}": 1 for number in range(200)})
    budget = Budget(1, 1)
    batches = list(open_files("a.json", ReadOptions()).batches(budget=budget))
    assert max(batch.nbytes for batch in batches) < 2 * budget.for_columns(201).batch_bytes
    assert len(batches) > 1
    assert pa.Table.from_batches(batches).select(["l"]).to_pylist()[:-1] == rows


def test_hidden_files_are_not_data():
    save("feed/a.json", {"id": 1})
    save("feed/_meta.json", {"other": 1})
    save("feed/.a.json", {"other": 1})
    assert read("feed") == read("feed/*.json") == pa.table({"id": [1]})
    fp.write_buckets("feed", "table", "id", 2)
    assert read("table") == read("table/*") == pa.table({"id": [1]})


def test_an_append_takes_the_tables_types():
    day = datetime.date(2024, 5, 6)
    first = {
        "id": 1,
        "day": day,
        "price": decimal.Decimal("1.25"),
        "s": {"y": day, "x": [1]},
        "l": [{"a": 1}],
    }
    table = pa.Table.from_pylist([first])
    fp.write_buckets(table, "table", "id", 4, types="int")
    feed = save("a.json", {"id": 2, "day": str(day), "price": 1.5, "s": {"y": str(day), "x": []}, "l": None})
    fp.write_buckets(feed, "table", mode="append")
    second = {"id": 2, "day": day, "price": decimal.Decimal("1.5"), "s": {"y": day, "x": []}, "l": None}
    assert read("table").sort_by("id").to_pylist() == [first, second]
    assert fp.verify_buckets("table").ok


def test_types_cast_keys_and_other_columns():
    feed = save("a.json", {"id": 1, "day": "2024-05-06", "tags": None})
    fp.write_buckets(feed, "table", "id", 4, types={"id": "int", "day": "date", "tags": "array<int>"})
    assert read("table").schema.types == [pa.date32(), pa.int32(), pa.list_(pa.int32())]


def test_an_empty_feed_does_not_replace_a_table():
    fp.write_buckets(save("a.json", {"id": 1}), "table", "id", 2)
    with pytest.raises(ValueError, match="failed export"):
        fp.write_buckets(save("b.json"), "table", "id", 2, mode="overwrite")
    fp.write_buckets("b.json", "table", mode="append")
    assert read("table").to_pylist() == [{"id": 1}]


@pytest.mark.parametrize("has_room", [True, False])
def test_rows_are_parsed_again_only_if_they_were_not_kept(monkeypatch, has_room):
    parsed = []
    monkeypatch.setattr(
        json_format, "parse_lines", lambda *given: parsed.append(given) or parsing.parse_lines(*given)
    )
    monkeypatch.setattr(kept_rows, "_FREE_SPACE_SHARE", 4 if has_room else 2**70)
    row = {"id": 1, "long": "x" * (parsing.BLOCK_BYTES + 1)}
    files = open_files(save("a.json", row), KEEPING_ROWS)
    assert [batch.to_pylist() for batch in files.batches()] == [[row]]
    assert sum(bool(text) for text, _ in parsed) == (1 if has_room else 2)
    assert [batch.to_pylist() for batch in pickle.loads(pickle.dumps(files.files[0])).batches()] == [[row]]


@pytest.mark.parametrize(
    "command",
    [
        "bucket a.json other --by id -n 2",
        "upsert a.json table --on id --delete-where id=9",
        "delete table --keys-from a.json",
        "assign a.json --by id -n 2",
        "skew a.json --by id -n 2",
    ],
)
def test_opening_keeps_to_the_spill_folder_and_the_memory_limit(monkeypatch, set_threads, command):
    fp.write_buckets(save("a.json", *({"id": number} for number in range(100))), "table", "id", 2)
    folders, threads, make_file = [], [], tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **given: folders.append(given["dir"]) or make_file(**given)
    )
    monkeypatch.setattr(
        json_format, "run_ahead", lambda *given: threads.append(given[1]) or run_ahead(*given)
    )
    monkeypatch.setattr(json_format, "_MAX_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(kept_rows, "_MIN_SOURCE_BYTES", 0)
    set_threads(32)
    Path("spill").mkdir()
    result = CliRunner().invoke(cli, f"{command} --spill-dir spill --memory-limit 256MiB")
    assert result.exit_code == 0, result.output
    assert (folders, set(threads), list(Path("spill").iterdir())) == (["spill"], {2}, [])


def test_a_dataset_keeps_no_rows_before_it_has_a_spill_folder(monkeypatch):
    monkeypatch.setattr(kept_rows, "_MIN_SOURCE_BYTES", 0)
    monkeypatch.delattr(tempfile, "TemporaryFile")
    assert read(save("a.json", {"id": 1})).to_pylist() == [{"id": 1}]


@pytest.mark.parametrize(("name", "format"), [("out", "json"), ("out.json", None)])
def test_json_is_not_written_and_the_way_out_works(name, format):
    dataset = fp.Dataset.from_table(pa.table({"id": [1]}))
    with pytest.raises(ValueError, match=r"JSON Lines is read but not written.*format='parquet'"):
        dataset.write(name, format=format)
    assert not Path(name).exists()
    dataset.write(name, format="parquet")
    dataset.write(name, format="parquet", mode="append")
    assert read(name).to_pylist() == [{"id": 1}] * 2


@pytest.mark.parametrize(("format", "advice"), [("orc", "format='orc'"), ("avro", "polars.read_avro")])
def test_the_format_option_gives_advice_on_orc_and_avro(format, advice):
    result = CliRunner().invoke(cli, f"bucket a.bin out --by id -n 2 --format {format}")
    assert result.exit_code == 2 and advice in result.output


@pytest.mark.parametrize(("name", "format"), [("a.ORC", None), ("a", None), ("a.bin", "orc")])
def test_orc_is_refused_with_a_way_to_pass_its_rows(name, format):
    pyarrow.orc.write_table(pa.table({"id": [1]}), name)
    with pytest.raises(ValueError, match=re.escape("pyarrow.dataset.dataset(path, format='orc')")):
        read(name, format=format)
    assert fp.write_buckets(pyarrow.dataset.dataset(name, format="orc"), "table", "id", 2).num_rows == 1


@pytest.mark.parametrize(("name", "format"), [("a.avro", None), ("a", None), ("a.bin", "avro")])
def test_avro_is_refused_with_a_way_to_pass_its_rows(name, format):
    polars = pytest.importorskip("polars")
    polars.DataFrame({"id": [1]}).write_avro(name)
    with pytest.raises(ValueError, match=re.escape("polars.read_avro(path)")):
        read(name, format=format)
    assert fp.write_buckets(polars.read_avro(name), "table", "id", 2).num_rows == 1


@pytest.mark.parametrize("column", ["ORCID", "{id}"])
def test_csv_that_starts_like_another_format_is_still_csv(column):
    Path("a").write_text(f"{column},name\n1,a\n")
    assert read("a").column_names == [column, "name"]


def test_a_name_with_a_nul_character_keeps_its_values(blocks):
    rows = [{"a\0b": {"c\0": number}, "id": number} for number in range(20)]
    Path("a.json").write_text("\n".join(map(json.dumps, rows)))
    assert read("a.json").to_pylist() == rows


def test_a_byte_order_mark_within_a_file_is_named():
    Path("a.json").write_bytes(b'\xef\xbb\xbf{"id":1}\n' * 2)
    with pytest.raises(ValueError, match="line 2: it starts with a byte-order mark"):
        read("a.json")


@pytest.mark.parametrize("name", ["a.jsonl.xz", "a.csv.zip"])
def test_a_compression_that_is_not_read_is_not_blamed_on_the_format(name):
    Path(name).write_bytes(b"compressed")
    with pytest.raises(ValueError, match=r"decompress it first.*\.gz"):
        read(name)
