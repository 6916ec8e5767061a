"""What a user's step can do with public names alone."""

import numpy as np
import pytest

import refold
from refold import Field
from refold.testing import check_transform, make_dataset
from tests.support import recipe, run_steps

WINDOW = {"window": {"keys": ["action"], "future": 3}}
ACTIONS = np.float32([[1, 0], [2, 3], [0, 0], [4, 5]])
CHUNKS = ACTIONS[np.minimum(np.arange(4)[:, None] + np.arange(3), 3)]


@pytest.fixture
def dataset():
    fields = [Field("action", shape=(2,)), Field("observation/state", shape=(2,))]
    return make_dataset(fields, [{"action": ACTIONS, "observation/state": np.ones((4, 2))}])


def steps_of(bind):
    return type("Own", (refold.Transform,), {"step_name": "own", "bind": lambda _, schema: bind(schema)})()


@refold.register("chunk_as_row")
class ChunkAsRow(refold.Transform):
    """A chunk of whole numbers as one row, perhaps without the zeros at its end."""

    varying: bool = False
    takes: str = "elements"

    def bind(self, schema):
        chunk = schema["action"]
        shape = (None if self.varying else 6,)
        row = chunk.derive(kind="tokens", dtype="int64", shape=shape, window=chunk.window[:-1], fill=-1)
        yield refold.Compute(row, [chunk], self.encode, takes=self.takes)
        yield refold.Undo(refold.Compute(chunk, [row], self.decode, takes=self.takes))

    def encode(self, chunk):
        row = chunk.reshape(*chunk.shape[:-2], 6).astype(np.int64)
        return np.trim_zeros(row, "b") if self.varying else row

    def decode(self, row):
        row = np.pad(row, (0, 6 - len(row))) if self.varying else row
        return row.reshape(*row.shape[:-1], 3, 2).astype(np.float32)


@pytest.mark.parametrize("options", [{}, {"takes": "arrays"}, {"varying": True}])
def test_a_whole_window_becomes_one_row_and_comes_back(dataset, options):
    check_transform({"chunk_as_row": options}, dataset, after=[WINDOW])
    fitted = recipe(WINDOW, {"delta": ["action"]}, {"chunk_as_row": options}).fit(dataset)
    batch = next(iter(refold.Loader(dataset, fitted, batch_size=4, shuffle=False)))
    assert batch["action"][3].tolist() == [3, 4] * 3
    assert batch["action_window_mask"].sum(axis=1).tolist() == [3, 3, 2, 1]
    observation = {"observation/state": np.ones(2, np.float32)}
    for _, trace in (fitted.apply(observation), fitted.stream()(observation)):
        np.testing.assert_array_equal(fitted.invert({"action": batch["action"][3]}, trace)["action"], CHUNKS[3])
    given = {key: value for key, value in batch.items() if key.startswith("action")}
    restored = fitted.invert(given, fitted.apply_batch([observation] * 4)[1])
    np.testing.assert_equal(restored, {"action": CHUNKS, "action_mask": batch["action_window_mask"]})


def test_rows_of_varying_length_are_padded_and_invert_leaves_the_padding_out(dataset):
    fitted = recipe(WINDOW, {"chunk_as_row": {"varying": True}}).fit(dataset)
    batch = next(iter(refold.Loader(dataset, fitted, batch_size=4, shuffle=False)))
    assert (batch["action"][0].tolist(), batch["action_mask"][0].sum()) == ([1, 0, 2, 3, -1, -1], 4)
    given = {key: batch[key] for key in ("action", "action_mask")}
    np.testing.assert_equal(fitted.invert(given), {"action": CHUNKS})


def test_an_outer_window_stays(dataset):
    steps = [WINDOW, {"window": {"keys": ["action"], "history": 1}}, "chunk_as_row"]
    np.testing.assert_array_equal(run_steps(dataset, *steps)[0].frame(1)["action"], CHUNKS[:2].reshape(2, 6))


@pytest.mark.filterwarnings("ignore::refold.RefoldWarning")
def test_a_row_made_of_deltas_against_different_frames_is_not_inverted(dataset):
    fitted = recipe({"delta": ["action"]}, WINDOW, "chunk_as_row").fit(dataset)
    with pytest.raises(refold.UsageError, match="move this after `window`"):
        fitted.invert({"action": [0] * 6}, fitted.apply({"observation/state": [1, 1]})[1])


def test_a_stream_joins_a_history_of_texts():
    dataset = make_dataset([Field("word", "text", "string")], [{"word": ["a", "b", "c"]}])
    join = steps_of(lambda schema: [refold.Compute(Field("word", "text", "string"), [schema["word"]], "".join)])
    steps = [{"window": {"keys": ["word"], "history": 1}}, join]
    stream = recipe(*steps).fit(dataset).stream()
    assert [stream({"word": word})[0]["word"] for word in "abc"] == ["aa", "ab", "bc"]
    assert run_steps(dataset, *steps)[0]["word"] == ["aa", "ab", "bc"]


def test_a_function_of_the_whole_episode_runs_in_a_stream(dataset):
    def bind(schema):
        speed = Field("speed", shape=(2,))
        yield refold.AcrossFrames(
            speed, [schema["action"]], lambda x: np.diff(x, axis=0, prepend=x[:1]), back=1, looks_ahead=False
        )

    expected = [[0, 0], [1, 3], [-2, -3], [4, 5]]
    assert run_steps(dataset, steps_of(bind))[0]["speed"].tolist() == expected
    stream = recipe(steps_of(bind)).stream()
    assert [stream({"action": action})[0]["speed"].tolist() for action in ACTIONS] == expected


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: x[1:], "3 frames for 4"),
        (lambda x: x[:, :1], r"returned float32 \(1\)"),
        (lambda x: x.no, "raised at"),
    ],
)
def test_a_wrong_result_across_frames_names_the_step(dataset, function, complaint):
    step = steps_of(lambda schema: [refold.AcrossFrames(schema["action"], [schema["action"]], function)])
    with pytest.raises(refold.UsageError, match=rf"step 1 \(own\).*{complaint}"):
        run_steps(dataset, step)[0]["action"]


def test_moving_keeping_a_value_and_warning():
    def bind(schema):
        force, size = schema["force"], refold.scratch("size")
        unit = force.replace(key="direction")
        yield refold.Note("the size is left out.")
        yield refold.Compute(size, [force], np.linalg.norm)
        yield refold.Compute(force, [force, size], np.divide)
        yield refold.Move([("force", unit)], drop=["force"])
        yield refold.Undo(refold.Compute(force, [unit, size], np.multiply))

    steps = recipe(steps_of(bind))
    with pytest.warns(refold.RefoldWarning, match=r"step 1 \(own\): the size"):
        inputs, trace = steps.apply({"force": [3.0, 4.0]})
    np.testing.assert_equal(inputs, {"direction": [0.6, 0.8]})
    assert steps.invert({"direction": [1.0, 0.0]}, trace)["force"].tolist() == [5, 0]


@pytest.mark.parametrize("given", [{"moves": {"action": "u"}}, {"moves": [("action", "u")]}, {"drop": "action"}])
def test_a_move_that_is_written_wrongly_shows_how(given):
    with pytest.raises(refold.UsageError, match="To rename"):
        refold.Move(**given)
