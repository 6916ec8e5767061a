import numpy as np
import pytest

import refold
from refold import UsageError
from refold.testing import make_dataset
from tests.support import recipe

SEEN = ["observation/image", "observation/state"]
STEPS = [
    {"select": [*SEEN, "action"]},
    {"resize": {"size": 12}},
    {"window": {"keys": SEEN, "history": 1}},
    {"window": {"keys": SEEN[1], "history": 1, "stride": 2, "pad": "zero"}},
    {"window": {"keys": "action", "future": 4}},
    {"delta": {"keys": "action", "state": "now"}},
    {"random_resized_crop": {"size": 8}},
    {"normalize": ["action", SEEN[1]]},
]
STEPS.insert(1, {"copy": {SEEN[1]: "now"}})


def test_a_stream_gives_what_the_loader_gives_and_inverts_to_the_actions():
    dataset = make_dataset()
    fitted = recipe(*STEPS).fit(dataset)
    samples = iter(refold.Loader(dataset, fitted, shuffle=False, training=False))
    stream, camera_buffer = fitted.stream(), np.empty((24, 32, 3), np.uint8)
    for episode in dataset:
        stream.reset()
        for t in range(len(episode)):
            frame = episode.frame(t)
            camera_buffer[:] = frame[SEEN[0]]
            inputs, trace = stream.apply({**frame, SEEN[0]: camera_buffer})
            sample = {key: values[0] for key, values in next(samples).items()}
            np.testing.assert_equal(inputs, {key: sample[key] for key in sample if not key.startswith("action")})
            chunk = episode["action"][np.minimum(np.arange(t, t + 4), len(episode) - 1)]
            np.testing.assert_allclose(fitted.invert({"action": sample["action"]}, trace)["action"], chunk, atol=1e-5)


def test_a_stream_keeps_copies_of_what_it_is_given():
    stream, state = recipe({"window": {"keys": "state", "history": 2}}).stream(), np.zeros(1)
    for value in (1, 2, 3, 4):
        state[:] = value
        inputs, _ = stream({"state": state})
    assert inputs["state"].ravel().tolist() == [2, 3, 4]


def test_a_robot_cannot_see_ahead_but_can_be_given_a_goal():
    with pytest.raises(UsageError, match="later frames of 'state'"):
        recipe({"window": {"keys": "state", "future": 2}}).stream().apply({"state": 1.0})
    image = np.zeros((8, 8, 3), np.uint8)
    stream = recipe({"goal_frame": "image"}, {"resize": {"size": 4}}).stream()
    assert stream.apply({"image": image, "goal/image": image})[0]["goal/image"].shape == (4, 4, 3)


@pytest.mark.parametrize("earlier", [{"normalize": SEEN[1]}, {"select": SEEN}])
def test_a_goal_that_earlier_steps_would_pass_over_is_refused(earlier):
    stream = recipe(earlier, {"goal_frame": SEEN[1]}).fit(make_dataset()).stream()
    with pytest.raises(UsageError, match="Move `goal_frame` before"):
        stream.apply({**make_dataset()[0].frame(0), f"goal/{SEEN[1]}": np.zeros(7)})
