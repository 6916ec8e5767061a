"""ACT's temporal ensembling, on the commands that `invert` gives."""

import numpy as np
import pytest

import refold


@pytest.fixture
def stream():
    return refold.Recipe().stream()


@pytest.mark.parametrize("every", [1, 3])
def test_each_step_averages_the_chunks_that_reach_it(every, stream):
    chunks = np.random.default_rng(0).normal(size=(12, 5, 2))
    for _ in range(2):
        stream.reset()
        for t in range(12):
            predictions = [chunks[s, t - s] for s in range(0, t + 1, every) if t - s < 5]
            expected = np.average(predictions, axis=0, weights=np.exp(-0.3 * np.arange(len(predictions))))
            np.testing.assert_allclose(stream.ensemble(None if t % every else chunks[t], decay=0.3), expected)


def test_relative_chunks_meet_in_absolute_units():
    recipe = refold.Recipe.from_dict([{"window": {"keys": "action", "future": 4}}, {"delta": {"keys": "action"}}])
    stream, path = recipe.stream(), np.arange(10.0)[:, None] ** 2
    for t in range(6):
        _, trace = stream.apply({"observation/state": path[t] - 1})
        commands = recipe.invert({"action": path[t : t + 4] - (path[t] - 1)}, trace)["action"]
        np.testing.assert_allclose(stream.ensemble(commands), path[t], rtol=1e-6)


@pytest.mark.parametrize(
    ("commands", "told"),
    [
        (np.zeros(2), "one chunk"),
        (np.zeros((1, 4, 2)), "batch axis"),
        (np.zeros((4, 3)), "3 dim"),
        ([[0, np.nan]], "NaN"),
    ],
)
def test_a_refused_chunk_leaves_the_stream_as_it_was(commands, told, stream):
    stream.ensemble([[1, 2], [3, 4]])
    with pytest.raises(refold.RefoldError, match=told):
        stream.ensemble(commands)
    assert stream.ensemble().tolist() == [3, 4]
    with pytest.raises(refold.UsageError, match="no chunk reaches"):
        stream.ensemble()
