import csv
import datetime
import decimal
import pickle
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold import DataError, Field, RefoldWarning, UsageError
from refold.formats.table.reader import TableReader
from refold.testing import make_dataset
from tests.support import assert_same_episodes, contents, recipe

CLEAN = "kind,size,count\ncat,1.5,3000\ndog,NA,NA\nNA,-0.25,4\n"
CELLS = {"kind": ["cat", "dog", None], "size": [1.5, None, -0.25], "count": [3000, None, 4]}


def saved(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / name


def cells(dataset):
    rows = [row.frame(0) for row in dataset]
    plain = {key: [np.asarray(row[key], object).tolist() for row in rows] for key in dataset.schema}
    return {key: [cell if cell == cell else None for cell in column] for key, column in plain.items()}


def csv_rows(file):
    with file.open(newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream))


def test_a_row_is_an_episode_of_one_frame(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dataset = refold.open(saved(tmp_path, CLEAN))
    assert (dataset.splits, len(dataset[0]), cells(dataset)) == ({"train": 3}, 1, CELLS)
    assert [field.dtype for field in dataset.schema.values()] == ["string", "float64", "int64"]
    assert cells(refold.open(tmp_path / "table.csv", split="train[1:2]"))["kind"] == ["dog"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("3000", "3.000"),
        CLEAN.replace("3000", '"3,000"').replace("-", "−"),
        CLEAN.replace("3000", "3000.0").replace(",4", ",+4.0"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("NA", ""),
        CLEAN.replace("NA", '"#N/A"').rstrip(),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace("count,", "count"),
        CLEAN.replace("\ndog", "\n\n  \n,,\ndog") + "\n\n",
        "Pets\n" + CLEAN,
        "\ufeff\nPets,,\nCounted in May,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    dataset = refold.open(saved(tmp_path, text))
    assert cells(dataset) == CELLS
    assert dataset.schema == refold.open(saved(tmp_path, CLEAN, "clean.csv")).schema


@pytest.mark.parametrize(
    ("text", "cause", "options", "expected"),
    [
        ("a;b\n1,234;x\n", "'a'.*'1,234'.*decimal=", {"decimal": ","}, {"a": [1.234], "b": ["x"]}),
        ("a;b\n1.234;x\n", "decimal=", {"thousands": "."}, {"a": [1234], "b": ["x"]}),
        ("é,b\nx,1\n".encode("cp1252"), "encoding=cp1252", {"encoding": "cp1252"}, {"é": ["x"], "b": [1]}),
        ("a\tb\nx\t1\n".encode("utf-16"), "encoding=utf-16", {"encoding": "utf-16"}, {"a": ["x"], "b": [1]}),
        ("x,1.5\ny,2.5\n", "header=false", {"header": "false"}, {"column_0": ["x", "y"], "column_1": [1.5, 2.5]}),
        ("Pets, 2024\na,b,c\nx,y,z\n", "line 2.*skip_rows", {"skip_rows": "1"}, {"a": ["x"], "b": ["y"], "c": ["z"]}),
        ("a,b\nx,1\nThe end\n\n", "line 3.*skip_footer", {"skip_footer": "1"}, {"a": ["x"], "b": [1]}),
        ("a\n1,5\n2,5\n", "delimiter=", {"delimiter": ";"}, {"a": [1.5, 2.5]}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, text, cause, options, expected):
    with pytest.raises(DataError, match=f"table.csv.*{cause}"):
        refold.open(saved(tmp_path, text))
    assert cells(refold.open(tmp_path / "table.csv", **options)) == expected


@pytest.mark.parametrize(
    ("text", "doubt", "options", "expected"),
    [
        ("a\n1\n?\n2\n", "missing=", {"missing": "?"}, [1, None, 2]),
        ("a\nDE\nNA\n", "text=a", {"text": "a"}, ["DE", "NA"]),
        ("a\n1\n\n2\n", "blank_rows=keep", {"blank_rows": "keep"}, [1, None, 2]),
        ("a\n1 000\n2 500\n", "thousands=", {"thousands": "space"}, [1000, 2500]),
        ("a\nx\nTotal:\n", "skip_footer=1", {"skip_footer": "1"}, ["x"]),
        ("a\nx \n", "trim=true", {"trim": "true"}, ["x"]),
        ("a\n'=1\n", "escaped=true", {"escaped": "true"}, ["=1"]),
    ],
)
def test_a_doubtful_reading_is_announced_with_its_option(tmp_path, text, doubt, options, expected):
    with pytest.warns(RefoldWarning, match=doubt):
        refold.open(saved(tmp_path, text))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert cells(refold.open(tmp_path / "table.csv", **options)) == {"a": expected}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", "a,b\nx,1\ny\nz,2\n", "line 3.*1 cells"),
        ("t.csv", "a,a\nx,y\n", "called 'a'"),
        ("t.csv", 'a,b\nx,"open\ny,z\n', "never closed"),
        ("t.parquet", "a,b\n", "not Parquet"),
    ],
)
def test_a_broken_file_is_bad_data(tmp_path, cli, name, text, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        refold.open(saved(tmp_path, text, name))
    assert cli("inspect", tmp_path / name).status == 1


def test_what_only_looks_like_a_number_stays_as_it_is(tmp_path):
    text = "zip,long,address,hex,flag\n02139,12345678901234567890123,192.168.100.200,0x10,TRUE\n"
    refold.rewrite(saved(tmp_path, text), tmp_path / "out")
    assert csv_rows(tmp_path / "out/data.csv") == csv_rows(tmp_path / "table.csv")
    assert cells(refold.open(tmp_path / "out"))["flag"] == [True]


def test_a_mark_in_some_cells_of_a_single_column_is_no_delimiter(tmp_path):
    assert cells(refold.open(saved(tmp_path, "t\na;b\nc\n"))) == {"t": ["a;b", "c"]}


def test_a_wrong_option_is_a_bad_call(tmp_path, cli):
    result = cli("inspect", saved(tmp_path, CLEAN), "--read", "delimeter=;")
    assert result.status == 2
    assert "'delimiter'" in result.err


def test_no_cell_or_name_that_we_write_is_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", " =1", "'=1+1", "it's"]
    pq.write_table(pa.table({"=name": texts, "n": range(-8, 0)}), tmp_path / "t.parquet")
    refold.rewrite(tmp_path / "t.parquet", tmp_path / "out", to="csv")
    header, *rows = csv_rows(tmp_path / "out/data.csv")
    assert (header, rows[0], rows[-1]) == (["'=name", "n"], ["'=1+1", "-8"], ["it's", "-1"])
    assert all(row[0].startswith("'") for row in rows[:-1])
    assert cells(refold.open(tmp_path / "out/data.csv"))["=name"] == texts


@given(st.lists(st.none() | st.sampled_from(["NA", "1", "nan"]) | st.text("=' ,;\"\n\r\ta"), min_size=1, max_size=6))
def test_any_text_comes_back_from_our_csv(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("text")
    pq.write_table(pa.table({"t": pa.array(texts, pa.string())}), folder / "t.parquet")
    refold.rewrite(folder / "t.parquet", folder / "out", to="csv")
    assert cells(refold.open(folder / "out")) == {"t": texts}


@pytest.mark.parametrize("name", [" ", " padded ", "7", "a;b"])
def test_no_name_in_our_csv_is_taken_for_anything_else(tmp_path, name):
    pq.write_table(pa.table({name: [1, None, 3]}), tmp_path / "t.parquet")
    refold.rewrite(tmp_path / "t.parquet", tmp_path / "out", to="csv")
    assert cells(refold.open(tmp_path / "out")) == {name: [1, None, 3]}


def rich_table():
    return pa.table(
        {
            "small": pa.array([1, None], pa.int8()),
            "large": pa.array([2**64 - 1, 0], pa.uint64()),
            "single": pa.array([0.1, np.inf], pa.float32()),
            "whole": [1.0, None],
            "flag": [None, True],
            "kind": pa.array(["a", None]).dictionary_encode(),
            "day": [datetime.date(2024, 2, 1), None],
            "time": pa.array([1, 2], pa.timestamp("ms", "UTC")),
            "clock": [datetime.time(1, 2, 3), None],
            "price": [decimal.Decimal("1.10"), None],
            "pair": pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)),
        }
    )


def test_parquet_is_copied_with_its_types(tmp_path):
    table = (
        rich_table().append_column("ragged", pa.array([[1.5], None])).append_column("blob", pa.array([b"\xff", b""]))
    )
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=1)
    refold.rewrite(tmp_path / "t.parquet", tmp_path / "out")
    assert pq.read_table(tmp_path / "out/data.parquet").to_pylist() == table.to_pylist()
    assert pq.read_schema(tmp_path / "out/data.parquet") == pq.read_schema(tmp_path / "t.parquet")
    with pytest.raises(UsageError, match=r"(?s)ragged.*blob.*--allow-loss"):
        refold.rewrite(tmp_path / "t.parquet", tmp_path / "csv", to="csv")


def test_our_csv_comes_back_with_the_recorded_dtypes(tmp_path):
    pq.write_table(rich_table(), tmp_path / "t.parquet")
    refold.rewrite(tmp_path / "t.parquet", tmp_path / "out", to="csv")
    source, output = refold.open(tmp_path / "t.parquet"), refold.open(tmp_path / "out")
    assert (output.schema, cells(output)) == (source.schema, cells(source))
    assert sorted(contents(tmp_path / "out")) == ["data.csv", "refold.json"]


def test_rich_types_come_back_from_their_codes(tmp_path, cli):
    table = rich_table().drop_columns(["large", "single"])
    pq.write_table(table, tmp_path / "t.parquet")
    assert cli("run", tmp_path / "t.parquet", tmp_path / "out", "-t", "column_codes: {}").status == 0
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    assert pq.read_table(tmp_path / "back/data.parquet").to_pylist() == table.to_pylist()


@pytest.mark.parametrize("to", ["csv", "parquet"])
def test_a_robot_s_frames_become_numbered_rows(tmp_path, to):
    source = make_dataset()
    with pytest.raises(UsageError, match="observation/image"):
        refold.rewrite(source, tmp_path / "out", to=to)
    refold.rewrite(source, tmp_path / "out", to=to, allow_loss=True)
    table = cells(refold.open(tmp_path / "out"))
    assert table["episode_index"] == [0] * 5 + [1] * 3 + [2] * 4
    assert table["frame_index"][4:9] == [4, 0, 1, 2, 0]
    for key in ("action", "observation/intrinsics", "language_instruction", "episode/success"):
        assert table[key] == [np.asarray(e.frame(t)[key]).tolist() for e in source for t in range(len(e))]


def test_rows_of_several_splits_say_which_they_are_from(tmp_path):
    refold.rewrite(make_dataset([Field("x")], {"train": [{"x": [1]}], "val": [{"x": [2]}]}), tmp_path / "out", to="csv")
    assert [row[0] for row in csv_rows(tmp_path / "out/data.csv")] == ["split", "train", "val"]


def test_a_table_becomes_episodes_in_another_format(tmp_path):
    source = refold.open(saved(tmp_path, "a,b\nx,1\ny,2\n"))
    refold.rewrite(source, tmp_path / "out", to="rlds")
    assert_same_episodes(list(refold.open(tmp_path / "out")), list(source), ["a", "b"])


@pytest.mark.parametrize("to", ["csv", "parquet"])
def test_many_tasks_make_one_file_whatever_the_workers(tmp_path, monkeypatch, to):
    monkeypatch.setattr("refold.engines.tasks.TASK_BYTES", 100)
    source = saved(tmp_path, "n\n" + "".join(f"{n}\n" for n in range(200)))
    for workers in (1, 3):
        refold.rewrite(source, tmp_path / f"{workers}", to=to, workers=workers)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert cells(refold.open(tmp_path / "3")) == {"n": list(range(200))}


def test_an_interrupted_table_is_no_dataset_and_resumes(tmp_path, monkeypatch):
    source = saved(tmp_path, CLEAN)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("refold.formats.table.writer._as_written", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        refold.rewrite(source, tmp_path / "out")
    with pytest.raises(DataError, match="unfinished"):
        refold.open(tmp_path / "out")
    assert refold.rewrite(source, tmp_path / "out").reused == 3
    assert cells(refold.open(tmp_path / "out")) == CELLS


def test_rows_are_fitted_filtered_and_inverted_in_blocks(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(TableReader, "episode", None)
    steps = recipe({"filter": {"where": "count", "min": 4}}, {"column_codes": {}})
    summary = refold.rewrite(saved(tmp_path, CLEAN), tmp_path / "out", steps)
    assert (summary.kept, summary.dropped) == (2, 1)
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    assert csv_rows(tmp_path / "back/data.csv")[1:] == [["cat", "1.5", "3000"], ["", "-0.25", "4"]]


def test_a_missing_integer_comes_back_from_a_step_that_makes_floats(tmp_path, cli):
    refold.rewrite(saved(tmp_path, CLEAN), tmp_path / "out", recipe({"cast": {"keys": "count", "dtype": "float32"}}))
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    assert cells(refold.open(tmp_path / "back")) == CELLS


@pytest.mark.parametrize("to", ["csv", "parquet"])
def test_a_table_can_be_sent_to_another_process(tmp_path, to):
    refold.rewrite(saved(tmp_path, CLEAN), tmp_path / "out", to=to)
    assert cells(pickle.loads(pickle.dumps(refold.open(tmp_path / "out")))) == CELLS


def test_a_filter_by_position_sees_single_rows(tmp_path):
    refold.rewrite(saved(tmp_path, CLEAN), tmp_path / "out", recipe({"filter": {"episodes": [0, 2]}}))
    assert cells(refold.open(tmp_path / "out"))["count"] == [3000, 4]


def test_a_bad_row_in_a_block_is_named_or_skipped_alone(tmp_path):
    fitted = recipe({"column_codes": {}}).fit(refold.open(saved(tmp_path, "a\nx\n", "seen.csv")))
    source = saved(tmp_path, "a\n" + "x\n" * 13 + "y\n" + "x\n" * 7)
    with pytest.raises(DataError, match="episode 13, step 1.*'a'.*'y'"):
        refold.rewrite(source, tmp_path / "out", fitted)
    summary = refold.rewrite(source, tmp_path / "out", fitted, skip_bad=True)
    assert (summary.kept, len(summary.skipped)) == (20, 1)


DIGITS = st.text("0123456789", min_size=1, max_size=25)
NUMBERS = st.tuples(
    st.sampled_from(["", "-"]),
    DIGITS,
    st.sampled_from(["", ".0", ".00"]) | DIGITS.map(".".__add__),
    st.sampled_from(["", "", "", "e5", "E+07", "e-400"]),
).map("".join)


@given(st.lists(st.tuples(NUMBERS, NUMBERS | st.just("")), min_size=1, max_size=4))
def test_a_plain_copy_and_a_copy_of_it_change_no_digit(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("digits")
    source = saved(folder, "a,b\n" + "".join(f"{a},{b}\n" for a, b in rows))
    refold.rewrite(source, folder / "once")
    refold.rewrite(folder / "once", folder / "twice")
    assert csv_rows(folder / "once/data.csv") == csv_rows(folder / "twice/data.csv") == csv_rows(source)
    assert cells(refold.open(folder / "twice")) == cells(refold.open(source))


def test_a_column_that_no_step_changes_keeps_its_digits_and_gets_no_quotes(tmp_path):
    source = saved(tmp_path, "price;n;x\n1.200,50;1,0;0,50\n3,10;2,0;1,50\n4,00;3,0;2,50\n")
    steps = recipe({"filter": {"where": "n", "min": 2}}, {"cast": {"keys": "x", "dtype": "float32"}})
    refold.rewrite(source, tmp_path / "out", steps)
    assert (tmp_path / "out/data.csv").read_text() == '"price","n","x"\n3.10,2.0,1.5\n4.00,3.0,2.5\n'


def test_digits_that_a_float_cannot_hold_are_announced(tmp_path):
    with pytest.warns(RefoldWarning, match="1700000000.123456789 in 't'.*text=t"):
        refold.open(saved(tmp_path, "t\n0.5\n1700000000.123456789\n"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        printed = f"t\n{0.1 + 0.2!r}\n{0.1:.18e}\n0.10000000000000000000\n"
        assert cells(refold.open(saved(tmp_path, printed))) == {"t": [0.1 + 0.2, 0.1, 0.1]}


@pytest.mark.parametrize("text", ["a,b", "a,b\n", "a,b\n\n"])
def test_a_header_alone_is_a_table_with_no_rows(tmp_path, text):
    assert cells(refold.open(saved(tmp_path, text))) == {"a": [], "b": []}
