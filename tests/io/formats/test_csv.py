import gzip
import tempfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastpart as fp
from fastpart import AmbiguousKeyError, CsvOptions
from tests.io.files import opened, read_all, write_file

CLEAN = "id,name,price\n007,é,1.50\n8,,2\n"
ROWS = {"id": ["007", "8"], "name": ["é", None], "price": ["1.50", "2"]}


@pytest.fixture
def read(tmp_path):
    def read(data, name="a.csv", **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_all(opened(tmp_path / name, **options))

    return read


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (CLEAN, {}),
        *((CLEAN.replace(",", mark), {}) for mark in ";\t|"),
        *((CLEAN.replace("\n", end), {}) for end in ["\r\n", "\r", "\n\n", "\n,,\n", "\n  \n", "\r\r\n"]),
        ("\ufeff" + CLEAN, {}),
        ("\n\n" + CLEAN, {}),
        ("sep=;\n" + CLEAN.replace(",", ";"), {}),
        (CLEAN.rstrip(), {}),
        (CLEAN.replace(",", ", "), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        ("Sales, March\n\n" + CLEAN, {"skip_rows": 1}),
        (CLEAN.replace(",", ":"), {"delimiter": ":"}),
        *((CLEAN.encode(name), {"encoding": name}) for name in ["cp1252", "utf-16"]),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(read, data, options):
    assert read(data, csv=CsvOptions(**options)).to_pydict() == ROWS


def test_compressed_and_spreadsheet_text_files(read):
    assert read(gzip.compress(CLEAN.encode()), "a.CSV.gz").to_pydict() == ROWS
    assert read(CLEAN.replace(",", "\t"), "a.txt", keys=["name"]).to_pydict() == ROWS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Sales\n" + CLEAN, "skip_rows="),
        ("Sales,,\n" + CLEAN, "skip_rows="),
        (CLEAN.encode("cp1252"), "encoding="),
        (CLEAN.encode("utf-16"), "encoding="),
        ((CLEAN + "1,a,2\n" * 9999).replace("é", "e").encode() + b"1,\xe9,2\n", "encoding="),
        (CLEAN + "9,x\n", "has 2 columns, not 3"),
        (CLEAN + '9,x,"3\n10,y,4\n', "never closed"),
        (CLEAN.replace("\n", ",\n") + "9,x,3,lost\n", "'lost'.*does not name"),
        (CLEAN.replace(",", ", ") + '9, "x", 3\n', "space stands before a quote"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_names_the_cause(read, data, cause):
    with pytest.raises(ValueError, match=cause):
        read(data, keys=["name"])


@pytest.mark.parametrize("data", ["", "\n", "name", "name\n", "name,b\n\n"])
def test_a_file_without_rows_is_empty(read, data):
    assert read(data, keys=["name"]).column("name").to_pylist() == []


@pytest.mark.parametrize(
    ("values", "choice"),
    [
        (["1", " 2", "007"], "bigint"),
        (["1", "NA", "null"], "bigint"),
        (["1"] * 50 + ["Total"], "bigint"),
        ([""] * 700_000 + ["5"], "bigint"),
        (["1.5", "2", '"1.234,5"', "1e5"], "double"),
        (["2024-01-31", "31.01.2024", "1/31/24", "31-Jan-24"], "date"),
        (["2024-01-31 10:00:00", "2024-01-31T10:00Z"], "timestamp"),
        (["TRUE", "false"], "boolean"),
    ],
    ids=range(8),
)
def test_a_key_that_reads_as_a_number_or_date_needs_a_type(read, values, choice):
    with pytest.raises(AmbiguousKeyError) as caught:
        read("k,v\n" + ",x\n".join(values) + ",x\n", keys=["K"])
    assert caught.value.choices[0] == choice and caught.value.choices[-1] == "string"


@pytest.mark.parametrize("values", [["1", "b", "3"], ["10.0.0.1"], ["1e3f"], ["NA"]])
def test_a_key_of_plain_text_is_a_string(read, values):
    assert read("k\n" + "\n".join(values), keys=["k"])["k"].to_pylist() == values


def test_an_empty_key_is_null_even_in_quotes(read):
    assert read('k,v\n"",""\na,b\n', keys=["k"]).to_pydict() == {"k": [None, "a"], "v": ["", "b"]}


def test_a_value_that_does_not_fit_its_type_is_named_with_its_row(read):
    with pytest.raises(ValueError, match=r"a\.csv.*row 600,?000"):
        read("k\n" + "1234\n" * 600_000 + "x\n", types={"k": "int"})


def test_inference_sees_every_row_and_loses_nothing(read):
    text = "zip,n,late,day,odd,big\n" + "01234,1,1,2024-01-31,2024-02-30,12345678901234567890\n" * 50_000
    table = read(text + "1,,1.5,,,1\n", infer_types=True)
    assert list(map(str, table.schema.types)) == [
        "string",
        "int64",
        "double",
        "date32[day]",
        "string",
        "string",
    ]


@given(st.lists(st.tuples(*[st.none() | st.text(' ,;"\r\n\té\\a', max_size=4)] * 2), max_size=6))
def test_written_csv_reads_back(tmp_path, rows):
    schema = pa.schema({"a,": pa.string(), "b": pa.string()})
    table = pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)
    write_file(tmp_path / "a.csv", schema, table.to_batches())
    back = read_all(opened(tmp_path / "a.csv", csv=CsvOptions(escape='"')))
    expected = [("", None) if row == (None, None) else row for row in rows]
    assert [tuple(row.values()) for row in back.to_pylist()] == expected


def test_lines_of_text_keep_blank_lines_and_quotes(read, tmp_path):
    table = read('a,"b\r\n\n  c\n', "a.txt")
    assert table.to_pydict() == {"value": ['a,"b', "", "  c"]}
    write_file(tmp_path / "b.txt", table.schema, table.to_batches())
    assert (tmp_path / "b.txt").read_text() == 'a,"b\n\n  c\n'
    with pytest.raises(ValueError, match="line break"):
        write_file(tmp_path / "b.txt", table.schema, [pa.record_batch({"value": ["a\nb"]})])


SPARKS = '1,"say \\"hi\\"",C:\\dir\\\n2,"a,\\\\",\n'


def test_sparks_csv_needs_its_options_and_then_reads_right(read):
    with pytest.raises(ValueError, match="header=False"):
        read(SPARKS, keys=["_c1"])
    for text in (SPARKS, '1,"a\\",b"\n2,c\n', '1,a\n2,"\\""\n'):
        with pytest.raises(ValueError, match="backslash stands before a quote"):
            read(text, csv=CsvOptions(header=False))
    found = read(SPARKS, csv=CsvOptions(header=False, escape="\\"))
    assert found.to_pydict() == {"_c0": ["1", "2"], "_c1": ['say "hi"', "a,\\"], "_c2": ["C:\\dir\\", None]}
    assert read('k\n"a,\\"\n', csv=CsvOptions(escape='"'))["k"].to_pylist() == ["a,\\"]
    assert read('k\n"a\\b"\n')["k"].to_pylist() == ["a\\b"]


def test_files_whose_first_rows_are_no_header_do_not_become_columns(tmp_path):
    (tmp_path / "a.csv").write_text("DE,1\nDE,2\n")
    (tmp_path / "b.csv").write_text("DE,3\nDE,4\n")
    with pytest.raises(ValueError, match="header=False"):
        opened(tmp_path)


TEXT = st.text(' ,;|"\r\n\té\\a=', min_size=1, max_size=4)


@given(
    st.lists(TEXT | st.just("sep=;"), min_size=1, max_size=3, unique_by=str.strip), st.lists(TEXT, max_size=6)
)
def test_a_datasets_csv_reads_back_whatever_its_names(tmp_path, names, values):
    table = pa.table(
        {name: pa.array(values[at:] + values[:at], pa.string()) for at, name in enumerate(names)}
    )
    fp.Dataset.from_table(table).write(out := tempfile.mkdtemp(dir=tmp_path), format="csv")
    assert fp.Dataset.read(out).collect() == table


def test_an_old_zoned_time_keeps_its_instant_in_csv(tmp_path):
    table = pa.table({"t": pa.array([-4 * 10**15], pa.timestamp("us", "Europe/Amsterdam"))})
    fp.Dataset.from_table(table).write(tmp_path / "out.csv")
    assert (
        fp.Dataset.read(tmp_path / "out.csv", types={"t": "timestamp"}).collect()["t"][0].value == -4 * 10**15
    )


@pytest.mark.parametrize(
    "order",
    [
        lambda rows: rows.combine_by_key("k", {"v": "max"}),
        lambda rows: rows.partition_by(2, "k").combine_by_key("k", {"least": ("v", "min")}),
        lambda rows: rows.partition_by(2, "k", sort_by="v"),
        lambda rows: rows.partition_by(2, "k").partition_by(2, "k", sort_by=[("v", "descending")]),
        lambda rows: fp.Shuffle(2, "k", sort_by="v").write(rows),
        lambda rows: fp.write_buckets(rows, "t", "k", 2, "v", mode="replace", partition_by=[]),
    ],
)
def test_whatever_orders_text_that_reads_as_numbers_needs_its_type(order, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("k,v\na,10\na,9\n")
    (tmp_path / "b.csv").write_text("k,v\na,2024-01-10\na,2024-01-09\n")
    with pytest.raises(AmbiguousKeyError, match=r"column 'v' .* another order"):
        order(fp.Dataset.read("a.csv"))
    order(fp.Dataset.read("a.csv", types={"v": "string"}))
    order(fp.Dataset.read("b.csv"))
