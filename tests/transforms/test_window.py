import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold import Field, UsageError
from refold.media import codecs
from refold.testing import check_transform, make_dataset
from tests.actions import robot
from tests.support import recipe, run_steps, write_rlds


@given(st.integers(1, 9), st.integers(0, 4), st.integers(1, 50), st.integers(1, 3), st.booleans())
def test_a_window_is_the_plain_loop(length, history, future, stride, zero):
    actions = np.arange(1, 1 + 2 * length).reshape(length, 2)
    options = {"history": history, "future": future, "stride": stride, **({"pad": "zero", "dims": [0]} if zero else {})}
    (episode,) = run_steps(robot([actions]), {"window": {"keys": "action", **options}})
    for t in range(length):
        frame = episode.frame(t)
        for slot, step in enumerate(range(t - history * stride, t + future * stride, stride)):
            inside, nearest = 0 <= step < length, actions[min(max(step, 0), length - 1)]
            assert frame["action_mask"][slot] == inside
            assert frame["action"][slot].tolist() == [0 if zero and not inside else nearest[0], nearest[1]]


def test_a_second_window_comes_first_and_ands_into_the_mask():
    steps = [
        {"window": {"keys": "action", "future": 3, "real_after_end": 1}},
        {"window": {"keys": "action*", "history": 1}},
    ]
    (episode,) = run_steps(robot([[10, 11, 12]]), *steps)
    assert episode["action"][[0, 2]].tolist() == [[[10, 11, 12]] * 2, [[11, 12, 12], [12, 12, 12]]]
    assert episode["action_mask"][[0, 2]].astype(int).tolist() == [[[0, 0, 0], [1, 1, 1]], [[1, 1, 1], [1, 1, 0]]]


def test_pictures_text_and_rows_can_be_windowed():
    fields = [
        Field("image", "image", "uint8", (2, 2, 3)),
        Field("text", "text", "string"),
        Field("rows", shape=(None, 2)),
    ]
    values = {
        "image": np.ones((2, 2, 2, 3), np.uint8),
        "text": ["a", "b"],
        "rows": [np.ones((n, 2), "f4") for n in (1, 2)],
    }
    steps = [
        {"window": {"keys": ["image", "rows"], "history": 1, "pad": "zero"}},
        {"window": {"keys": "text", "future": 2}},
    ]
    (batch,) = refold.Loader(make_dataset(fields, [values]), recipe(*steps), 2, shuffle=False)
    assert batch["image"].max(axis=(2, 3, 4)).tolist() == [[0, 1], [1, 1]] and batch["text"] == [["a", "b"], ["b", "b"]]
    assert batch["rows_mask"].astype(int).tolist() == [[[0, 0], [1, 0]], [[1, 0], [1, 1]]]


def test_only_the_frames_that_a_sample_needs_are_decoded(tmp_path, monkeypatch):
    field = Field("image", "image", "uint8", (4, 4, 3), "png")
    source = write_rlds(tmp_path, [field], [{"image": np.zeros((40, 4, 4, 3), np.uint8)}])
    loader = refold.Loader(refold.open(source), recipe({"window": {"keys": "image", "history": 2, "stride": 9}}))
    decoded = []
    monkeypatch.setattr(codecs, "decode_image", lambda *a, real=codecs.decode_image: decoded.append(1) or real(*a))
    assert loader.samples()[12]["image"].shape == (3, 4, 4, 3) and len(decoded) == 3


def test_a_goal_is_a_later_frame_and_the_last_in_evaluation_mode():
    dataset, goal = robot([np.arange(6)]), recipe({"goal_frame": "action"})
    loader = refold.Loader(dataset, goal, 6)
    pairs = {
        pair for _ in range(60) for batch in loader for pair in zip(batch["action"], batch["goal/action"], strict=True)
    }
    assert pairs == {(5, 5)} | {(t, later) for t in range(5) for later in range(t + 1, 6)}
    assert next(iter(refold.Loader(dataset, goal, 6, training=False)))["goal/action"].tolist() == [5] * 6


@pytest.mark.parametrize(
    "step", [{"window": {"keys": "observation/*", "history": 2}}, {"goal_frame": "observation/image"}]
)
def test_the_contract_holds_and_apply_points_to_the_stream(step):
    check_transform(step)
    with pytest.raises(UsageError, match=r"recipe.stream\(\)"):
        recipe(step).apply(make_dataset()[0].frame(0))
