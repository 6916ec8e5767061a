import copy
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import PowerTransformer, QuantileTransformer, RobustScaler

from refold import ColumnCodes, DataError, RefoldWarning, UsageError

TRANSFORMS = ("quantile", "robust", "yeo-johnson")


def fit(code_type, values, rounding="nearest", **args):
    args = {} if code_type == "category" else {"base": 10, "code_len": 2 if code_type == "int" else 4, **args}
    return ColumnCodes.fit([{"name": "x", "code_type": code_type, "args": args}], {"x": values}, rounding)


def round_trip(codes, values):
    return codes.decode("x", codes.encode("x", values)).tolist()


def test_every_vector_of_nemo_matches(samples):
    cases = json.loads((samples / "vectors/column_codes.json").read_text())["cases"]
    assert cases
    for case, rounding in itertools.product(cases, ("floor", "nearest")):
        if case["rounding"] not in ("either", rounding):
            continue
        codes = ColumnCodes.fit(case["columns"], case["fit"], rounding)
        assert (codes.vocab_size, list(codes.sizes.values())) == (case["vocab_size"], case["sizes"])
        for name, layout in case["layout"].items():
            assert codes.ranges(name) == [tuple(ids) for ids in layout["ranges"]]
        for cell in case["cells"]:
            name = cell["column"]
            assert codes.encode(name, [cell["text"]]).tolist() == [cell["ids"]], (case["name"], cell)
            text = codes.decode_text(name, [cell["ids"]])[0] or "nan"
            if "value" in cell:
                assert abs(codes.decode(name, [cell["ids"]])[0] - cell["value"]) <= cell["atol"], (case["name"], cell)
                assert abs(float(text) - cell["value"]) <= cell["atol"], (case["name"], cell)
            else:
                assert text == cell["decoded"]
        for cell in case["rejects"]:
            with pytest.raises(DataError, match=repr(cell["column"])):
                codes.encode(cell["column"], [cell["text"]])
        if expected := case.get("tokenizer"):
            tokenizer = codes.tokenizer(expected["delimiter"])
            for name in ("end_of_document", "end_of_row", "vocab_size"):
                assert getattr(tokenizer, name) == expected[name]
            for document in expected["documents"]:
                assert tokenizer.encode(document["text"]).tolist() == document["ids"]
                assert tokenizer.decode(document["ids"]) == document["decoded"]


def test_units_get_the_first_ids_and_are_emitted_last():
    codes = fit("int", [5, 42])
    assert (codes.ranges("x"), codes.vocab_size) == ([(10, 21), (0, 10)], 21)
    assert codes.encode("x", [17, "nan"]).tolist() == [[11, 2], [20, 9]]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("seed", range(4))
def test_floats_get_the_codes_that_scikit_learn_s_scalers_give(transform, seed):
    rng = np.random.default_rng(seed)
    values = [rng.normal(3, 9, 300), rng.lognormal(2, 1, 300), -rng.gamma(2, 3, 300), rng.normal(size=300).round()][
        seed
    ]
    scaler = {"quantile": QuantileTransformer(n_quantiles=100), "robust": RobustScaler()}.get(transform)
    scaled = (scaler or PowerTransformer()).fit_transform(values[:, None])[:, 0]
    scaled -= scaled.min()
    expected = scaled * 10.0 ** (4 - int(np.log10(scaled.max())) - 1)
    numbers = (fit("float", values, transform=transform).encode("x", values) % 10) @ [1000, 100, 10, 1]
    assert np.abs(numbers - expected).max() <= 0.501


def test_missing_values_in_the_fit_are_passed_over():
    assert round_trip(fit("int", [1, np.nan, 5]), [5, None]) == [5, None]
    assert round_trip(fit("float", np.array([1, np.nan, 5])), [5]) == [5]
    assert round_trip(fit("category", ["b", None, "a", np.nan]), ["a", np.nan, "b"]) == ["a", None, "b"]
    assert round_trip(fit("int", [None]), [None]) == [None]
    assert fit("int", [1, np.nan, 5], hasnan=False).vocab_size == 20
    assert round_trip(fit("category", np.array([9, np.nan])), ["9", "", "NaN"]) == [9, None, None]


@pytest.mark.parametrize("code_type", ["int", "float"])
@pytest.mark.parametrize("missing", ["nan", "NaN", "", None, np.nan])
def test_every_spelling_of_missing_gets_the_missing_code(code_type, missing):
    codes = fit(code_type, [1, 5])
    assert codes.encode("x", [1, missing])[1].tolist() == [stop - 1 for _, stop in codes.ranges("x")]
    with pytest.raises(DataError, match="'x'.*hasnan"):
        fit(code_type, [1, 5], hasnan=False).encode("x", [missing])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_constant_float_column_fits(transform):
    assert round_trip(fit("float", [2.5, 2.5], transform=transform), [2.5]) == [2.5]


def test_a_fit_that_overflows_says_which_length_it_needs():
    with pytest.raises(UsageError, match="'x'.*500 need code_len 3"):
        fit("int", [0, 500])
    with pytest.raises(UsageError, match="need code_len 6"):
        fit("float", [0] * 8 + [1e5], transform="robust")


@pytest.mark.parametrize("largest", [1000, 999.99, 0.1, 0.001])
def test_whole_digits_are_counted_exactly(largest):
    codes = fit("float", [0] * 8 + [largest], transform="robust")
    assert abs(round_trip(codes, [largest])[0] - largest) <= codes.bound("x") <= largest / 100


def test_integers_are_exact_over_all_of_int64():
    assert round_trip(fit("int", [2**53, 2**53 + 9]), [2**53 + 1, str(2**53 + 3), None]) == [2**53 + 1, 2**53 + 3, None]
    ends = [-(2**63), -1, 2**63 - 1]
    codes = fit("int", ends, base=100, code_len=11)
    assert round_trip(codes, ends) == round_trip(codes, np.array(ends)) == ends
    with pytest.raises(DataError, match="int64"):
        codes.encode("x", [2**63])
    with pytest.raises(DataError, match="past any"):
        codes.decode("x", [[stop - 2 for _, stop in codes.ranges("x")]])


@pytest.mark.parametrize("fraction", [["3.9"], [3.9], np.array([3.9])])
def test_an_int_column_refuses_a_fraction(fraction):
    codes = fit("int", [0, 9])
    assert round_trip(codes, ["3.0", 3.0]) == [3, 3]
    with pytest.raises(DataError, match=r"'x'.*3\.9 is not a whole"):
        codes.encode("x", fraction)


def test_floats_round_to_the_nearest_code_unless_told_to_truncate():
    values = [-5, -2, 0, 4, 5]
    assert round_trip(fit("float", values, transform="robust"), [5]) == pytest.approx([5.002])
    assert round_trip(fit("float", values, "floor", transform="robust"), [5]) == pytest.approx([4.996])


def test_text_has_enough_digits_at_any_scale():
    codes = fit("float", [1e-6, 2e-6, 3e-6, 5e-6])
    ids = codes.encode("x", np.linspace(1e-6, 5e-6, 3000))
    assert codes.encode("x", codes.decode_text("x", ids)).tolist() == ids.tolist()
    assert float(codes.decode_text("x", codes.encode("x", [2e-6]))[0]) == pytest.approx(2e-6, rel=1e-3)


def test_a_value_with_an_unseen_digit_gets_the_nearest_code_and_says_so():
    codes = fit("int", [0, 19, 30], fillall=False)
    with pytest.warns(RefoldWarning, match="'x'.*nearest"):
        assert round_trip(codes, [20]) == [19]
    assert codes.snapped("x", [20, 19, None]).tolist() == [True, False, False]


@given(st.lists(st.integers(0, 999), min_size=1, max_size=6), st.sampled_from([3, 30]))
def test_the_nearest_code_is_the_one_that_a_search_finds(values, length):
    codes = fit("int", [0, *values], code_len=length, fillall=False)
    seen = zip(*(f"{value:03}" for value in [0, *values]), strict=True)
    coded = np.unique([int("".join(digits)) for digits in itertools.product(*map(set, seen))])
    wanted = np.arange(1000)
    found = np.array(round_trip(codes, wanted))
    assert found.tolist() == coded[np.abs(coded - wanted[:, None]).argmin(axis=1)].tolist()
    assert np.abs(found - wanted)[: max(values) + 1].max() <= codes.bound("x")


def test_a_large_fit_is_deterministic_and_keeps_its_extremes():
    values = np.arange(20_000.0)
    codes = fit("float", values)
    assert round_trip(codes, [0, 19_999]) == [0, 19_999]
    assert fit("float", np.random.default_rng(0).permutation(values)).to_dict() == codes.to_dict()


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([[13, 3, 999]], "a cell has 2"),
        ([13, 3], "a cell has 2"),
        ([[13, 3], [13]], "differ in length"),
        ([[3, 3]], "id 3 is outside 10 to 20"),
        ([[20, 10]], "id 10 is outside 0 to 9"),
        ([[13, -1]], "id -1"),
        ([[13, 3.5]], "3.5 is no token"),
        ([[13, np.nan]], "nan is no token"),
    ],
)
def test_bad_ids_never_decode(ids, cause):
    with pytest.raises(DataError, match=f"'x'.*{cause}"):
        fit("int", [0, 99]).decode("x", ids)


def test_a_category_takes_numbers_or_their_text_and_names_one_unseen():
    codes = fit("category", [10, 9, 2])
    assert round_trip(codes, [9, "9", np.int8(9), 9.0]) == [9] * 4
    assert round_trip(codes, np.array([10, 2])) == [10, 2]
    with pytest.raises(DataError, match="'x'.*category 7 was not"):
        codes.encode("x", [7])
    with pytest.raises(DataError, match="missing"):
        codes.encode("x", [None])


def test_nothing_is_shared_with_the_caller(tmp_path):
    columns = [{"name": "x", "code_type": "int", "args": {"code_len": 2}}]
    untouched = copy.deepcopy(columns)
    codes = ColumnCodes.fit(columns, {"x": [1, 2]})
    assert columns == untouched
    missing = codes.encode("x", [None]).tolist()
    codes.encode("x", [None])[:] = 0
    codes.to_dict()["columns"][0]["fitted"]["minimum"] = 9
    codes.save(tmp_path / "codes.json")
    assert json.loads((tmp_path / "codes.json").read_text())["columns"][0]["fitted"] == {"minimum": 1}
    assert ColumnCodes.load(tmp_path / "codes.json").encode("x", [None]).tolist() == missing


@pytest.mark.parametrize("code_type", ["int", "float", "category"])
def test_infinity_is_refused_in_a_fit_and_after_it(code_type):
    for values in ([np.inf], np.array([-np.inf])):
        with pytest.raises(DataError, match="'x'.*inf"):
            fit(code_type, values)
        with pytest.raises(DataError, match="'x'.*inf"):
            fit(code_type, [1, 2]).encode("x", values)


def test_values_past_the_codes_are_refused_except_by_quantiles():
    assert round_trip(fit("float", [1, 2]), [-9, 9]) == [1, 2]
    for transform, value in itertools.product(TRANSFORMS[1:], (-9, 1e300)):
        with pytest.raises(DataError, match="'x'.*is outside"):
            fit("float", [1, 2, 3], transform=transform).encode("x", [value])


def test_ids_past_a_power_transform_s_reach_never_decode():
    codes = fit("float", [5.6, 3.4, 5.2, 4.8, 18.2, 3.2], transform="yeo-johnson")
    with pytest.raises(DataError, match="no number"):
        codes.decode("x", [[39, 29, 19, 9]])


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rounding", ["nearest", "floor"])
def test_floats_meet_their_bound_and_survive_a_second_trip(transform, rounding):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        drawn = [rng.normal, rng.lognormal, rng.standard_cauchy, rng.poisson][seed % 4]
        values = (drawn(size=rng.integers(1, 300)) + rng.choice([0, 0, 2000, -50])) * 10.0 ** rng.integers(-7, 8)
        args = {"base": int(rng.integers(8, 120)), "code_len": int(rng.integers(3, 7)), "fillall": seed % 5 > 0}
        codes = fit("float", values, rounding, transform=transform, **args)
        between = np.concatenate([values, rng.uniform(values.min(), values.max(), 500)])
        once = np.array(round_trip(codes, between))
        assert np.abs(once - between).max() <= codes.bound("x"), seed
        if rounding == "nearest" and args["fillall"]:
            assert round_trip(codes, once) == once.tolist(), seed


def test_columns_are_proposed_from_numbers_or_their_text():
    table = {
        "count": ["3", "", "40000"],
        "gappy": np.array([1, np.nan]),
        "size": [0.5, None],
        "whole": np.array([1.0, 2.0]),
        "zip": ["02139", "10115"],
        "kind": ["a", "7"],
        "flag": [True, False],
    }
    columns = ColumnCodes.propose(table)
    assert [column["code_type"] for column in columns] == ["int"] * 2 + ["float"] * 2 + ["category"] * 3
    assert columns[0]["args"]["code_len"] == 3
    assert ColumnCodes.fit(columns, table).to_dict() == ColumnCodes.fit(None, table).to_dict()


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ({"code_type": "flaot"}, "Did you mean 'float'"),
        ({"code_type": "int"}, "lacks code_len"),
        ({"code_type": "int", "code_len": 2}, "Put it in args"),
        ({"code_type": "int", "args": {"code_len": 2, "base": 1}}, "base is 1"),
        ({"code_type": "int", "args": {"code_len": 2, "hasnans": True}}, "Did you mean 'hasnan'"),
        ({"code_type": "float", "args": {"code_len": 2, "transform": "log"}}, "no transform 'log'"),
        ({"code_type": "category", "name": "y"}, "no column 'y'"),
    ],
)
def test_a_wrong_column_is_explained(column, cause):
    with pytest.raises(UsageError, match=cause):
        ColumnCodes.fit([{"name": "x", **column}], {"x": [1]})


def test_saved_codes_of_the_first_version_still_give_their_ids(request):
    saved = request.config.rootpath / "tests/frozen/column_codes_v1.json"
    codes = ColumnCodes.load(saved)
    assert codes.encode("n", [17, None]).tolist() == [[11, 2], [20, 9]]
    assert codes.encode("kind", ["dog", None]).tolist() == [[22], [23]]
    assert codes.decode("sparse", codes.encode("sparse", [20])).tolist() == [19]
    # The fitted values were 0, 1, 2, 3 and 4.
    assert (codes.encode("quantile", [1])[0] - [start for start, _ in codes.ranges("quantile")]).tolist() == [0, 2, 5]
    for name in TRANSFORMS:
        assert abs(codes.decode(name, codes.encode(name, [2.7]))[0] - 2.7) <= codes.bound(name) < 0.03
    with pytest.raises(UsageError, match="newer refold"):
        ColumnCodes.from_dict({**codes.to_dict(), "version": 2})
    with pytest.raises(UsageError, match="damaged"):
        ColumnCodes.from_dict({"version": 1, "columns": [{}]})


@pytest.mark.parametrize("count", [2, 3, 5, 65, 66, 300])
def test_truncated_quantile_codes_are_scikit_learn_s_even_on_a_boundary(count):
    for seed in range(5):
        values = np.random.default_rng(seed).integers(0, 12, count) + np.arange(count) // (count - 1) * 12.0
        probes = np.arange(-8, 200) / 8
        scaler = QuantileTransformer(n_quantiles=min(100, count)).fit(values[:, None])
        expected = np.trunc(scaler.transform(probes[:, None])[:, 0] * 1000)
        numbers = (fit("float", values, "floor").encode("x", probes) % 10) @ [1000, 100, 10, 1]
        assert numbers.tolist() == expected.tolist()
