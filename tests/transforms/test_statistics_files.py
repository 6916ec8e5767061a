import json

import numpy as np
import pytest

import refold
from refold import UsageError
from refold.testing import make_dataset
from tests.support import recipe

ENTRY = {"mean": [1, 2], "std": [2, 4], "min": [-9, -9], "max": [9, 9], "q01": [0, 0], "q99": [4, 8]}
OPENVLA = {"action": {**ENTRY, "mask": [True, False]}, "proprio": ENTRY, "num_transitions": 5, "num_trajectories": 1}
OPENPI = {"norm_stats": {name: {"mean": [1, 2], "std": [2, 4], "q01": None} for name in ("state", "actions")}}
FRAME = {"action": np.array([3, 6], "float32"), "observation/state": np.array([3, 6], "float32")}


@pytest.fixture
def importing(tmp_path):
    def build(content, **options):
        (tmp_path / "stats.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return recipe({"normalize": {"keys": list(FRAME), "statistics": str(tmp_path / "stats.json"), **options}})

    return build


@pytest.mark.parametrize(
    ("content", "options", "action", "state"),
    [
        ({"bridge": OPENVLA}, {"method": "quantile"}, [0.5, 6], [0.5, 0.5]),
        ({"bridge": OPENVLA}, {"dims": [1]}, [3, 1], [3, 1]),
        (OPENVLA, {}, [1, 6], [1, 1]),
        ({"norm_stats": {"other": {"action": ENTRY}, "bridge": OPENVLA}}, {"dataset": "bridge"}, [1, 6], [1, 1]),
        (OPENPI, {}, [1, 1], [1, 1]),
        ({name: {"p01": [0, 0], "p99": [4, 8]} for name in FRAME}, {"method": "quantile"}, [0.5, 0.5], [0.5, 0.5]),
        ({"action": ENTRY, "observation.state": {**ENTRY, "count": [5]}}, {}, [1, 1], [1, 1]),
        ({"action": ENTRY, "joints": ENTRY}, {"entries": {"observation/state": "joints"}}, [1, 1], [1, 1]),
    ],
)
def test_import_needs_no_dataset_and_is_embedded(importing, tmp_path, content, options, action, state):
    imported = importing(content, **options)
    imported.save(tmp_path / "saved.json")
    (tmp_path / "stats.json").unlink()
    loaded = refold.Recipe.load(tmp_path / "saved.json")
    assert loaded == imported
    assert not loaded.needs_fitting
    assert [loaded.apply(FRAME)[0][key].tolist() for key in FRAME] == [action, state]
    _, trace = loaded.apply({"observation/state": FRAME["observation/state"]})
    assert loaded.invert({"action": np.array([action] * 3)}, trace)["action"].tolist() == [[3, 6]] * 3


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"a": OPENVLA, "b": OPENVLA}, {}, "statistics of a, b. Say which"),
        ({"bridge": OPENVLA}, {"dataset": "bridg"}, "Did you mean 'bridge'"),
        ({"action": ENTRY, "joints": ENTRY}, {}, "of action, joints, not of 'observation/state'.*entries"),
        ({name: {"mean": [0] * 3, "std": [1] * 3} for name in FRAME}, {}, r"'action' have the shape \(3\)"),
        ({name: {"mean": [0], "std": [1]} for name in FRAME}, {}, r"'action' have the shape \(1\)"),
        ({name: {"mean": [0, 0], "std": [1]} for name in FRAME}, {}, "not equal lists"),
        ({name: {"mean": [0, np.nan], "std": [1, 1]} for name in FRAME}, {}, "'action' hold NaN"),
        (OPENPI, {"method": "quantile"}, "'action' lack q01, q99"),
        ([1, 2], {}, "holds no statistics"),
        ("{", {}, "not valid JSON"),
        (OPENPI, {"statistics": "nowhere.json"}, "no statistics file"),
    ],
)
def test_wrong_statistics_are_refused(importing, content, options, message):
    with pytest.raises(UsageError, match=message):
        importing(content, **options).apply(FRAME)


def test_openpis_padding_is_cut_to_the_fields_width(importing):
    padded = importing({name: {"mean": [1, 2, 0], "std": [2, 4, 0]} for name in ("state", "actions")})
    assert padded.apply(FRAME)[0]["action"].tolist() == [1, 1]


def test_export_has_each_layout_and_reads_back(tmp_path):
    dataset, step = make_dataset(), {"keys": list(FRAME), "method": "quantile"}
    fitted = recipe({"normalize": step}).fit(dataset)
    files = {}
    for layout in ("openvla", "openpi", "lerobot"):
        fitted.export_statistics(tmp_path / "out.json", layout)
        files[layout] = json.loads((tmp_path / "out.json").read_text())
        imported = recipe({"normalize": {**step, "statistics": tmp_path / "out.json"}})
        np.testing.assert_equal(imported.apply(dataset[0].frame(0))[0], fitted.apply(dataset[0].frame(0))[0])
    openvla, openpi, lerobot = files["openvla"]["made_up"], files["openpi"]["norm_stats"], files["lerobot"]
    assert (openvla["num_transitions"], openvla["num_trajectories"], lerobot["action"]["count"]) == (12, 3, [12])
    assert set(openvla["action"]) == {"mean", "std", "min", "max", "q01", "q99", "mask"}
    assert set(openpi["actions"]) == {"mean", "std", "q01", "q99"}
    states = np.concatenate([episode["observation/state"] for episode in dataset]).astype(float)
    for entry in (openvla["proprio"], openpi["state"], lerobot["observation.state"]):
        assert entry["q99"] == np.quantile(states, 0.99, axis=0).tolist()


def test_real_lerobot_files_of_both_versions_agree(samples):
    files = ("g1_av1_v21/meta/episodes_stats.jsonl", "g1_av1_v30/meta/stats.json")
    action = json.loads((samples / "data/lerobot" / files[1]).read_text())["action"]
    for file in files:
        imported = recipe({"normalize": {"keys": "action", "statistics": samples / "data/lerobot" / file}})
        coded, _ = imported.apply({"action": np.add(action["mean"], action["std"])})
        np.testing.assert_allclose(coded["action"], np.sign(action["std"]), atol=1e-4)
