import json

import numpy as np
import pytest

import refold
from refold import Field
from refold.testing import make_dataset
from tests.check.planting import findings
from tests.numbered import FRONT, write_lines, write_numbered

CAMERA, NAMES = "observation.images.top", ("pan", "elbow")


def written(folder, rest):
    """The elbow stays within `rest`, but for one swing to 1.6."""
    rng = np.random.default_rng(0)
    action = np.stack([rng.uniform(-1, 1, 400), np.linspace(0, rest, 400)], 1).astype(np.float32)
    action[7, 1] = 1.6
    fields = [Field("action", shape=(2,), names=NAMES), Field(CAMERA, "image", "uint8", (2, 2, 3), "png")]
    episode = {"action": action, CAMERA: rng.integers(0, 256, (400, 2, 2, 3), np.uint8)}
    refold.rewrite(make_dataset(fields, [episode]), folder, to="lerobot", fps=10, images=True)
    return folder


def messages(found, code):
    return [finding["message"] for finding in found if finding["code"] == code]


def test_a_joint_that_normalises_to_thousands_is_found_and_quantiles_are_not_advised(tmp_path, cli):
    source = written(tmp_path / "data", 0.001)
    found = findings(cli, source, "-t", "normalize: {keys: [action], method: quantile}")
    said = " ".join(messages(found, "normalises-too-large"))
    assert "q01 and q99 in meta/stats.json scale dimension 1 (elbow) to 3,2" in said
    assert "(normalize) scales dimension 1 (elbow) to 3,2" in said
    assert "resists" not in messages(found, "outlier")[0]
    (source / "meta/stats.json").unlink()
    for options in ("method: quantile, clip: true", "method: min_max", "method: quantile, skip: [elbow]"):
        found = findings(cli, source, "-t", f"normalize: {{keys: [action], {options}}}")
        assert not messages(found, "normalises-too-large")


def test_a_cameras_deviation_of_zero_is_found(tmp_path, cli):
    source = written(tmp_path / "data", 0.1)
    found = findings(cli, source)
    assert not messages(found, "zero-deviation") + messages(found, "normalises-too-large")
    assert "`method: quantile` resists it" in messages(found, "outlier")[0]
    stats = json.loads((source / "meta/stats.json").read_text())
    stats[CAMERA]["std"][1] = [[0]]
    (source / "meta/stats.json").write_text(json.dumps(stats))
    assert [f["field"] for f in findings(cli, source) if f["code"] == "zero-deviation"] == [CAMERA]


def test_deviations_of_zero_are_found_though_the_episodes_means_differ(tmp_path, cli):
    source = write_numbered(tmp_path / "data", [2, 2], version="v2.1")
    stats = [{"min": [0], "max": [1], "mean": [mean], "std": [0], "count": [2]} for mean in (0.2, 0.6)]
    lines = [{"episode_index": e, "stats": {FRONT: own}} for e, own in enumerate(stats)]
    write_lines(source / "meta/episodes_stats.jsonl", lines)
    assert [f["field"] for f in findings(cli, source) if f["code"] == "zero-deviation"] == [FRONT]


@pytest.mark.parametrize(
    ("step", "value", "key"),
    [
        ({"discretize": {"range": [-9, 9], "above": "error"}}, 50, "action"),
        ({"discretize": {"range": [-9, 9]}}, np.nan, "action"),
        ({"cast": {"dtype": "int8"}}, 500, "action"),
        ({"cast": {"dtype": "int8"}}, 0.5, "action"),
        ({"normalize": {}}, np.inf, "action"),
        ({"binarize": {}}, np.nan, "action"),
        ({"delta": {"state": "state"}}, np.nan, "action"),
        ({"delta": {"state": "state"}}, np.nan, "state"),
        ({"column_codes": {}}, np.inf, "action"),
    ],
)
def test_an_error_about_a_value_names_its_dimension(step, value, key):
    sound = {own: np.float32([[0, 1], [2, 3]]) for own in ("action", "state")}
    dataset = make_dataset([Field(own, shape=(2,), names=NAMES) for own in sound], [sound])
    ((name, options),) = step.items()
    fitted = refold.Recipe.from_dict([{name: {"keys": ["action"], **options}}]).fit(dataset)
    bad = make_dataset(list(dataset.schema.values()), [{**sound, key: np.float32([[0, 1], [2, value]])}])
    with pytest.raises(refold.DataError, match=r"dimension 1 \(elbow\)"):
        fitted.plan(dataset.schema).run(bad[0])["action"]
