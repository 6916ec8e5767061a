import gc
import pickle
import weakref

import numpy as np
import pytest
import simplejpeg

import refold
from refold import from_episodes
from tests.own_data import FIELDS, JOINTS, in_memory, take
from tests.support import assert_same_episodes, recipe


class Lazy:
    def __init__(self, count, make=take):
        self.count, self.make, self.asked = count, make, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        return self.make(index)


class Tensor:
    """As PyTorch's with a gradient, which numpy cannot take directly."""

    def __init__(self, values):
        self.values, self.shape, self.dtype = np.asarray(values, np.float32), np.shape(values), "torch.float32"

    def detach(self):
        return self.values


def test_values_are_taken_as_users_have_them():
    jpeg = simplejpeg.encode_jpeg(np.full((8, 6, 3), 90, np.uint8))
    given = {
        "obs": {"qpos": [[0.1, 0.2], [0.3, 0.4]], "rgb": [np.ones((4, 4, 3), np.uint8)] * 2},
        "obs/depth": np.ones((2, 5, 5), np.uint16),
        "side": [jpeg, jpeg],
        "action": Tensor([[1], [2]]),
        "force": [Tensor([1, 2]), Tensor([3, 4])],
        "task": "wave",
        "note": np.array([b"caf\xc3\xa9", b"b"]),
        "gain": 3,
        "episode": {"offset": [1.5, 2.5, 3.5], "tags": ["a", "b", "c"], "success": True},
    }
    dataset = from_episodes({"train": [given], "val": [given] * 2, "test": []}, fps=np.int64(5))
    assert {key: (field.describe(), field.role) for key, field in dataset.schema.items()} == {
        "obs/qpos": ("array float64 (2)", "state"),
        "obs/rgb": ("image uint8 (4, 4, 3)", None),
        "obs/depth": ("depth uint16 (5, 5)", None),
        "side": ("image uint8 (8, 6, 3)", None),
        "action": ("array float32 (1)", "action"),
        "force": ("array float32 (2)", None),
        "task": ("text string ()", "instruction"),
        "note": ("text string ()", None),
        "gain": ("array int64 ()", None),
        "episode/offset": ("array float64 (3)", None),
        "episode/tags": ("text string (3)", None),
        "episode/success": ("array bool ()", "success"),
    }
    assert dataset.splits == {"train": 1, "val": 2, "test": 0} and dataset.schema.fps == 5
    expected = {"obs/qpos": [0.3, 0.4], "force": [3, 4], "task": "wave", "gain": 3, "episode/tags": ["a", "b", "c"]}
    np.testing.assert_equal({key: dataset[2].frame(1)[key] for key in expected}, expected)
    assert dataset[0]["note"] == ["café", "b"] and abs(dataset[0]["side"].mean() - 90) < 2


def test_fields_come_before_any_guess():
    given = {"action": [1.0], "cmd": [2.0], "state": [3.0], "qpos": [4.0], "seg": np.zeros((1, 8, 8, 3), np.uint8)}
    fields = {"c*": {"role": "action", "unit": "m"}, "state": {"role": None}, "seg": {"kind": "mask"}}
    schema = from_episodes([given], fields=fields).schema
    assert [field.role for field in schema.values()] == [None, "action", None, "state", None]
    assert (schema["cmd"].unit, schema["seg"].kind) == ("m", "mask")
    for wrong, said in (({"cdm": {"role": "action"}}, "Did you mean 'cmd'"), ({"cmd": {"rol": "action"}}, "rol")):
        with pytest.raises(refold.UsageError, match=said):
            from_episodes([given], fields=wrong)


def test_a_shape_may_vary_and_a_dtype_be_wider_if_fields_says_so():
    episodes = [{"p": [np.ones((2, 3)), np.ones((1, 3))], "r": 0}, {"p": [[], np.ones((4, 3))], "r": 0.5}]
    dataset = from_episodes(episodes, fields={"p": {"shape": [None, 3]}, "r": {"dtype": "float32"}})
    assert [points.shape for points in dataset[1]["p"]] == [(0, 3), (4, 3)] and dataset[1]["r"].tolist() == [0.5] * 2


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"b": np.zeros((4, 2), np.uint8)}, "'b': it has 4 frames, and 'a' has 3"),
        ({"b": ...}, "'b': it is missing"),
        ({"d": 1}, "'d': the first episode lacks it"),
        ({"b": np.zeros((3, 5), np.uint8)}, r"'b': its shape is \(5\), but should be \(2\).*'shape': \[None\]"),
        ({"b": [[1, 2], [3], [4, 5]]}, "'b', frame 1: its shape"),
        ({"b": np.full((3, 2), -1, np.int8)}, "'b': it holds int8 values that uint8 cannot"),
        ({"a": np.full(3, 0.1)}, "'a': it holds float64 values that float32 cannot"),
        ({"a": "text"}, "'a': it holds string"),
        ({"a": [1.0, None, 2.0]}, "'a', frame 1: it is None"),
        ({"a": [object()] * 3}, "'a': .*neither numbers nor text"),
    ],
)
def test_an_episode_that_differs_is_named_with_its_key(change, said):
    good = {"a": np.zeros(3, np.float32), "b": np.zeros((3, 2), np.uint8), "c": np.zeros(3)}
    bad = {key: value for key, value in {**good, **change}.items() if value is not ...}
    with pytest.raises(refold.DataError, match=f"episode 1, field {said}"):
        from_episodes([good, bad])[1]


@pytest.mark.parametrize("wrong", [[], iter([take(0)]), take(0), [[take(0)]], {"train": take(0)}, "folder"])
def test_what_is_no_sequence_of_episodes_is_refused(wrong):
    with pytest.raises(refold.UsageError, match="episode"):
        from_episodes(wrong)


def test_a_lazy_sequence_is_neither_loaded_at_once_nor_kept(tmp_path, monkeypatch):
    alive = weakref.WeakValueDictionary()

    def make(number):
        alive[number] = values = np.full((4, 1 << 14), number, np.float32)
        return {"action": values}

    episodes = Lazy(80, make)
    dataset = from_episodes(episodes)
    assert set(episodes.asked) == {0}
    refold.rewrite(dataset, tmp_path / "out", recipe({"slice": {"key": "action", "into": {"a": 0}}}), to="rlds")
    gc.collect()
    assert len(alive) == 0
    episodes.asked.clear()
    batches = list(refold.Loader(dataset, recipe({"select": ["action"]}), batch_size=32))
    assert sorted(np.concatenate([batch["action"][:, 0] for batch in batches])) == sorted([*range(80)] * 4)
    assert sorted(episodes.asked) == list(range(80))
    monkeypatch.setattr(dataset.reader._cache, "most_bytes", 1 << 20)
    dataset.reader.close()
    for index in range(80):
        dataset.reader.seek("train", index)
    gc.collect()
    assert 0 < len(alive) <= 4


def test_it_goes_wherever_a_dataset_does(tmp_path):
    dataset = from_episodes(Lazy(3), fps=10, fields=FIELDS)
    steps = recipe({"select": ["arm/targets"]}, {"normalize": ["arm/targets"]}).fit(dataset)
    loader = pickle.loads(pickle.dumps(refold.Loader(dataset, steps, batch_size=12, shuffle=False)))
    rows = np.concatenate([take(number)["arm/targets"] for number in range(3)])
    np.testing.assert_allclose(next(iter(loader))["arm/targets"], (rows - rows.mean(0)) / rows.std(0), atol=1e-5)
    mixture = refold.Mixture({"a": (dataset, 1), "b": (in_memory(2), 1)})
    assert next(iter(refold.Loader(mixture, recipe(), batch_size=4)))["cams/top/rgb"].shape == (4, 64, 64, 3)
    assert "arm/angles" in dataset._repr_html_() and "Stack cup 1" in dataset[1]._repr_html_()
    refold.rewrite([dataset, in_memory(2)], tmp_path / "merged", to="rlds")
    merged = refold.open(tmp_path / "merged")
    assert len(merged) == 5 and merged.schema["action"].names == tuple(JOINTS)
    for to in ("csv", "parquet", "lerobot-v2.1", "coco"):
        steps = recipe({"drop": ["cams/wrist/rgb"]})
        assert refold.rewrite(dataset, tmp_path / to, steps, to=to, allow_loss=True).frames == 12
    with pytest.raises(refold.UsageError, match="to='lerobot'"):
        refold.rewrite(dataset, tmp_path / "nowhere")


@pytest.mark.parametrize("to", ["rlds", "lerobot"])
@pytest.mark.parametrize("is_merged", [False, True])
def test_nothing_is_resumed_or_reused(tmp_path, to, is_merged):
    def data(value, stops=False):
        def make(number):
            if stops and number == 1 and list((tmp_path / "out").glob(".refold/tasks/*.json")):
                raise RuntimeError("interrupted")
            return {"action": np.full((2, 2), value, np.float32), "is_first": [True, False], "is_last": [False, True]}

        return from_episodes({"train": Lazy(1, make), "val": Lazy(2, make)}, fps=5)

    refold.rewrite(data(0), tmp_path / "stored", to="rlds")
    others = [refold.open(tmp_path / "stored", "val")] * is_merged
    with pytest.raises(refold.DataError, match="interrupted"):
        refold.rewrite([data(1, stops=True), *others], tmp_path / "out", to=to, fps=5, workers=1)
    assert refold.rewrite([data(2), *others], tmp_path / "out", to=to, fps=5).reused == 0
    assert_same_episodes(list(refold.open(tmp_path / "out"))[:3], list(data(2)), ["action"])
    with pytest.raises(refold.UsageError, match="overwrite"):
        refold.rewrite([data(3), *others], tmp_path / "out", to=to, fps=5)


@pytest.mark.parametrize("to", ["rlds", "lerobot"])
def test_an_output_is_inverted_within_its_format_and_keeps_its_keys(tmp_path, cli, to):
    for name, steps in (("plain", recipe()), ("scaled", recipe({"normalize": ["arm/targets"]}))):
        refold.rewrite(in_memory(), tmp_path / name, steps, to=to)
    assert cli("invert", tmp_path / "scaled", tmp_path / "back").status == 0
    back, plain = refold.open(tmp_path / "back"), refold.open(tmp_path / "plain")
    assert back.schema == plain.schema
    np.testing.assert_allclose(back[1]["action"], take(1)["arm/targets"], atol=1e-5)
    assert_same_episodes(list(back), list(plain), [key for key in plain.schema if key != "action"])


def test_a_name_that_two_joined_arms_share_is_not_taken_silently():
    arms = {"left": np.ones((2, 2)), "right": np.ones((2, 2))}
    dataset = from_episodes([arms], fields={"*": {"names": ["elbow", "gripper"]}})
    steps = [{"concat": {"keys": list(arms), "into": "action"}}, {"binarize": {"keys": "action", "dims": ["gripper"]}}]
    with pytest.warns(refold.RefoldWarning, match="2 dimensions called 'gripper'.*: 1, 3"):
        refold.Recipe.from_dict(steps).plan(dataset.schema)


class Damaged:
    dtype, shape = np.dtype("float32"), (2, 1)

    def __getitem__(self, frames):
        raise OSError("bad chunk")


@pytest.mark.parametrize("damaged", [lambda: Damaged()[0], lambda: {"action": Damaged()}], ids=["opening", "reading"])
def test_an_episode_that_cannot_be_read_is_named_and_can_be_skipped(tmp_path, damaged):
    dataset = from_episodes(Lazy(3, lambda i: damaged() if i == 1 else {"action": np.full((2, 1), i, np.float32)}))
    with pytest.raises(refold.DataError, match=r"episode 1.*OSError: bad chunk"):
        dataset[1]["action"]
    assert len(refold.rewrite(dataset, tmp_path / "out", to="rlds", skip_bad=True).skipped) == 1
    assert [episode["action"][0, 0] for episode in refold.open(tmp_path / "out")] == [0, 2]


def test_an_episode_has_items_as_a_dict_does():
    np.testing.assert_equal(dict(from_episodes([{"a": [1, 2], "b": "x"}])[0].items()), {"a": [1, 2], "b": ["x", "x"]})


def test_failing_storage_is_no_reason_to_skip(tmp_path):
    dataset = from_episodes(Lazy(2, lambda i: (tmp_path / "gone").read_bytes() if i else take(0)))
    with pytest.raises(FileNotFoundError):
        refold.rewrite(dataset, tmp_path / "out", to="rlds", skip_bad=True)


def test_a_merge_with_another_format_says_to_convert_first(tmp_path):
    dataset = from_episodes([{"qpos": np.zeros((2, 2))}])
    refold.rewrite(dataset, tmp_path / "old", to="rlds")
    with pytest.raises(refold.UsageError, match="convert the sources to one format first"):
        refold.rewrite([tmp_path / "old", dataset], tmp_path / "merged")


@pytest.mark.parametrize("to", ["rlds", "lerobot"])
def test_fields_that_the_format_adds_again_are_not_reported_as_removed(tmp_path, cli, to):
    dataset = from_episodes([{"action": [[0.0], [2.0]], "task": "wave"}], fps=10)
    refold.rewrite(dataset, tmp_path / "out", refold.Recipe.from_dict([{"normalize": ["action"]}]), to=to)
    result = cli("invert", tmp_path / "out", tmp_path / "back")
    assert result.status == 0
    assert "removed" not in result.out
    assert list(refold.open(tmp_path / "back").schema) == list(refold.open(tmp_path / "out").schema)
