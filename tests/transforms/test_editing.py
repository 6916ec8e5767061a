import numpy as np
import pytest

import refold
from refold import Field
from refold.testing import check_transform, make_dataset
from tests.support import assert_same_episodes, recipe, run_steps, write_rlds


def episodes_of(*actions):
    fields = [
        Field("action"),
        Field("t", dtype="int64"),
        Field("is_first", dtype="bool"),
        Field("is_last", dtype="bool"),
    ]
    steps = [np.arange(len(action)) for action in actions]
    pairs = zip(actions, steps, strict=True)
    return make_dataset(fields, [{"action": a, "t": t, "is_first": t == 0, "is_last": t == t[-1]} for a, t in pairs])


@pytest.mark.parametrize(
    "step",
    [
        {"trim": {"start": 1, "stop": -1}},
        {"trim": {"idle": "action"}},
        {"subsample": {"every": 2}},
        {"split": {"val": 0.3}},
        {"set_task": {"replace": {"Stop.": "halt"}}},
        {"encode": {"format": "av1", "crf": 20}},
    ],
)
def test_the_contract(step):
    check_transform(step)


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        ({"trim": {"start": 2, "stop": -3}}, [2, 3, 4, 5, 6]),
        ({"trim": {"start": -2}}, [8, 9]),
        ({"trim": {"idle": "action", "threshold": 0.1}}, [2, 3, 4, 5, 6]),
        ({"trim": {"idle": "action", "threshold": 0.1, "margin": 1}}, [1, 2, 3, 4, 5, 6, 7]),
        ({"trim": {"idle": "action", "threshold": 0.1, "rest": "zero"}}, [3, 4, 5, 6, 7, 8, 9]),
        ({"subsample": {"every": 4}}, [0, 4, 8]),
    ],
)
def test_frames_are_cut_alike_and_the_flags_move(step, kept):
    (episode,) = run_steps(episodes_of([0, 0.05, 0, 1, 1, 2, 3, 3, 3, 3]), step)
    assert episode["t"].tolist() == kept
    assert np.flatnonzero(episode["is_first"]).tolist() == [0]
    assert np.flatnonzero(episode["is_last"]).tolist() == [len(kept) - 1]


def test_an_episode_that_never_moves_is_dropped():
    assert [len(episode) for episode in run_steps(episodes_of([1, 1, 1], [0, 1]), {"trim": {"idle": "action"}})] == [2]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"trim": {}}, "give `start`"),
        ({"trim": {"start": 4, "stop": 2}}, "must lie after"),
        ({"trim": {"idle": "language_instruction"}}, "takes numbers"),
        ({"subsample": {"fps": 12}}, "Choose 10 or 15"),
        ({"subsample": {"fps": 60}}, "Choose 30"),
        ({"split": {"val": 3}}, "none of the 3 episodes"),
        ({"split": {"from": "tarin"}}, "Did you mean 'train'"),
        ({"set_task": {}}, "give `text`"),
    ],
)
def test_wrong_options_are_explained(tmp_path, step, message):
    with pytest.raises(refold.UsageError, match=message):
        refold.rewrite(make_dataset(), tmp_path / "out", recipe(step), to="rlds", fps=30)


def test_a_split_depends_on_the_seed_alone_and_is_made_before_fitting(tmp_path):
    source = write_rlds(tmp_path / "in", [Field("action")], [{"action": [number]} for number in range(20)])

    def split(name, *steps, **options):
        refold.rewrite(source, tmp_path / name, recipe(*steps, {"split": {"val": 0.2, **options}}))
        return {s: [e["action"].item() for e in refold.open(tmp_path / name, s)] for s in ("train", "val")}

    first = split("first")
    assert first["val"] == [4.0, 10.0, 14.0, 16.0] and sorted(first["train"] + first["val"]) == list(range(20))
    assert split("other", seed=1)["val"] != first["val"]
    assert abs(np.mean(split("fitted", {"normalize": {"keys": "action", "method": "mean_std"}})["train"])) < 1e-6


def test_merged_rlds_keeps_its_splits_and_unites_its_classes(tmp_path):
    def source(name, classes, dtype):
        fields = [Field("phase", "category", "int64", names=classes), Field("action", dtype=dtype)]
        episodes = [{"phase": [0, 1], "action": [0.1, 0.2]}]
        return write_rlds(tmp_path / name, fields, {"train": episodes, name: episodes})

    sources = [source("a", ("reach", "grasp"), "float32"), source("b", ("lift", "reach"), "float64")]
    refold.rewrite(sources, tmp_path / "out")
    merged = refold.open(tmp_path / "out")
    assert merged.splits == {"train": 2, "a": 1, "b": 1}
    assert merged.schema["phase"].class_names(merged[1]["phase"]) == ["lift", "reach"]
    assert_same_episodes([merged[0], merged[1]], [refold.open(path)[0] for path in sources], ["action"])


def test_a_task_is_replaced_or_given():
    source = make_dataset([Field("task", "text", "string")], [{"task": ["a", "b", "ab"]}])
    assert run_steps(source, {"set_task": {"replace": {"a": "x"}}})[0]["task"] == ["x", "b", "ab"]
    assert run_steps(source, {"set_task": {"replace": {"a": "x"}, "text": "y"}})[0]["task"] == ["x", "y", "y"]
    assert run_steps(episodes_of([0, 1]), {"set_task": {"text": "go"}})[0]["language_instruction"] == ["go", "go"]
