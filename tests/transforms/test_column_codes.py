import csv
import json
import re

import numpy as np
import pytest

import refold
from refold import ColumnCodes, DataError, Field, RefoldWarning, UsageError
from refold.testing import check_transform, make_dataset
from tests.support import recipe, write_rlds

ACTION = {"column_codes": {"keys": ["action"]}}


def column(name, code_type, **args):
    return {"name": name, "code_type": code_type, "args": args}


def rows(file):
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keys": ["observation/intrinsics"], "rounding": "floor"},
        {"columns": [column("action", "float", code_len=4, transform="yeo-johnson"), column("action.6", "category")]},
        {"columns": [column("reward", "float", code_len=6, transform="robust")], "keys": ["observation/state"]},
    ],
)
def test_it_keeps_the_contract(options):
    check_transform({"column_codes": options})


@pytest.mark.parametrize("code_type", ["int", "float", "category"])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float32", "bool"])
def test_any_dtype_comes_back_from_any_code(dtype, code_type):
    args = {} if code_type == "category" else {"code_len": 2}
    values = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (4, 2))
    dataset = make_dataset([Field("x", dtype=dtype, shape=(2,))], [{"x": values}])
    check_transform({"column_codes": {"columns": [column("x", code_type, **args)]}}, dataset)


@pytest.mark.parametrize("to", ["csv", "parquet"])
def test_penguins_come_back_within_the_printed_bounds(samples, tmp_path, cli, to):
    source = samples / "data/tables/penguins.csv"
    assert cli("run", source, tmp_path / "out", "-t", "column_codes: {}", "--to", to).status == 0
    result = cli("invert", tmp_path / "out", tmp_path / "back", "--to", "csv")
    bounds = {name: float(bound) for name, bound in re.findall(r"(\w+) within (\S+)", result.out)}
    assert sorted(bounds) == ["bill_depth_mm", "bill_length_mm"]
    assert max(bounds.values()) < 0.05
    for before, after in zip(rows(source), rows(tmp_path / "back/data.csv"), strict=True):
        assert list(before) == list(after)
        for name, cell in before.items():
            if name in bounds and cell != "NA":
                assert abs(float(after[name]) - float(cell)) <= bounds[name]
            else:
                assert after[name] == ("" if cell == "NA" else cell)


def test_a_table_gets_one_column_for_each_token(tmp_path, cli):
    (tmp_path / "t.csv").write_text("kind,n,note\nb,17,=1+1\na,5,x\nb,,y\n")
    step = json.dumps(
        {"column_codes": {"columns": [column("n", "int", code_len=2, base=10), column("kind", "category")]}}
    )
    assert cli("run", tmp_path / "t.csv", tmp_path / "out", "-t", step).status == 0
    assert rows(tmp_path / "out/data.csv")[::2] == [
        {"kind.0": "22", "n.0": "11", "n.1": "2", "note": "'=1+1"},
        {"kind.0": "22", "n.0": "20", "n.1": "9", "note": "y"},
    ]


@pytest.mark.parametrize(("edited", "cause"), [("999,", "id 999 is outside"), (",", "is empty")])
def test_an_edited_token_stops_the_inverse_at_its_row(tmp_path, cli, edited, cause):
    (tmp_path / "t.csv").write_text("n\n0\n500\n")
    assert cli("run", tmp_path / "t.csv", tmp_path / "out", "-t", "column_codes: {}").status == 0
    data = tmp_path / "out/data.csv"
    data.write_text(data.read_text().replace("105,", edited))
    result = cli("invert", tmp_path / "out", tmp_path / "back")
    assert result.status == 1
    assert re.search(f"episode 1.*'n'.*{cause}", " ".join(result.err.split()))
    assert not (tmp_path / "back/data.csv").exists()


def test_each_dimension_is_fitted_on_the_pooled_frames_of_train():
    rng = np.random.default_rng(0)
    train = [{"action": rng.normal(shift, 1, (70, 2)).astype(np.float32)} for shift in (0, 100)]
    dataset = make_dataset([Field("action", shape=(2,))], {"train": train, "val": [{"action": np.full((3, 2), 1e6)}]})
    codes = ColumnCodes.from_recipe(recipe(ACTION).fit(dataset))
    expected = np.quantile(np.concatenate([e["action"] for e in train]).astype(float), np.linspace(0, 1, 100), axis=0)
    found = [column["fitted"]["scaler"]["quantiles"] for column in codes.to_dict()["columns"]]
    np.testing.assert_allclose(np.transpose(found), expected, rtol=1e-9)
    assert codes.ranges("action") == [(200, 300), (100, 200), (0, 100), (500, 600), (400, 500), (300, 400)]


@pytest.fixture(scope="module")
def served():
    dataset = make_dataset()
    fitted = recipe(ACTION).fit(dataset)
    observation = {key: value for key, value in dataset[0].frame(0).items() if key != "action"}
    tokens = fitted.plan(dataset.schema).run(dataset[0])["action"]
    return fitted, fitted.apply(observation)[1], tokens, dataset[0]


def test_a_predicted_chunk_of_any_horizon_decodes(served):
    fitted, trace, tokens, episode = served
    actions = fitted.invert({"action": tokens}, trace)["action"]
    assert (tokens.shape, actions.dtype) == ((5, 21), np.float32)
    np.testing.assert_allclose(actions, episode["action"], atol=2e-3)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda ids: ids[:-1], "20 ids, but each value takes 21"),
        (lambda ids: np.tile(ids, 2), "42 ids"),
        (lambda ids: np.roll(ids, 1), "is outside"),
        (lambda ids: ids + 0.5, "no token id"),
    ],
)
def test_spoilt_tokens_never_decode_to_an_action(served, spoil, cause):
    fitted, trace, tokens, _ = served
    with pytest.raises(DataError, match=f"'action.*{cause}"):
        fitted.invert({"action": spoil(tokens[0])}, trace)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_action_that_is_not_finite_is_refused_by_dimension(served, value):
    fitted, _, _, episode = served
    frame = episode.frame(0)
    frame["action"][3] = value
    with pytest.raises(DataError, match=r"'action\.3'"):
        fitted.apply(frame)


def test_nan_in_a_fitted_vector_is_announced():
    dataset = make_dataset([Field("action", shape=(2,))], [{"action": [[0, 1], [np.nan, 2]]}])
    with pytest.warns(RefoldWarning, match="'action' has missing"):
        recipe(ACTION).fit(dataset).plan(dataset.schema)


def test_clamping_is_announced(served):
    fitted, _, _, episode = served
    frame = episode.frame(0)
    frame["action"][2] = 50
    with pytest.warns(RefoldWarning, match=r"'action\.2' has values outside"):
        fitted.apply(frame)


def test_a_row_that_spoils_the_fit_is_named_or_skipped(tmp_path):
    (tmp_path / "t.csv").write_text("x\n0.5\n1.5\ninf\n2.5\n")
    with pytest.raises(DataError, match="episode 2.*'x'.*inf"):
        refold.rewrite(tmp_path / "t.csv", tmp_path / "out", recipe("column_codes"))
    assert refold.rewrite(tmp_path / "t.csv", tmp_path / "out", recipe("column_codes"), skip_bad=True).kept == 3


def test_codes_of_another_width_are_refused(served):
    with pytest.raises(UsageError, match=r"'action'.*fitted as \(7\)"):
        served[0].plan(refold.Schema([Field("action", shape=(8,))]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keys": ["observation/image"]}, "Leave it out"),
        ({"columns": [column("actoin", "category")]}, "Did you mean 'action'"),
        ({"columns": [column("language_instruction", "int", code_len=1)]}, "holds text"),
        ({"columns": [column("action", "float")]}, "step 1.*'action'.*code_len"),
    ],
)
def test_a_wrong_step_is_explained(options, cause):
    with pytest.raises(UsageError, match=cause):
        recipe({"column_codes": options}).fit(make_dataset())


def test_a_robot_dataset_is_coded_and_inverted_on_disk(tmp_path, cli):
    source = write_rlds(tmp_path / "source")
    assert cli("run", source, tmp_path / "out", "-t", json.dumps(ACTION)).status == 0
    assert cli("invert", tmp_path / "out", tmp_path / "back").status == 0
    assert refold.open(tmp_path / "out").schema["action"].describe() == "tokens int64 (21)"
    np.testing.assert_allclose(refold.open(tmp_path / "back")[1]["action"], refold.open(source)[1]["action"], atol=2e-3)
