"""Ask the real TFDS, in its own environment and with no network."""

import json
import pickle
import tempfile
from pathlib import Path

import numpy as np

from scripts.environments import run_offline, tfds_python

NEW, OLD = "4.9.10", "4.9.2"


def ask(release, requests):
    """Each request names a function of tfds_side.py as `call`, beside its arguments."""
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "requests.json"), Path(scratch, "answers.pickle")
        asked.write_text(json.dumps(requests, default=str))
        run_offline(tfds_python(release), Path(__file__).with_name("tfds_side.py"), asked, answered)
        return pickle.loads(answered.read_bytes())


def read_all(release, folders):
    folders = list(folders)
    return dict(zip(folders, ask(release, [{"call": "read", "folder": folder} for folder in folders]), strict=True))


def assert_reads_as(answer, dataset):
    """TFDS finds in a dataset exactly what refold does: splits, order, keys, dtypes and values."""
    assert "error" not in answer, answer["error"]
    assert {split: len(episodes) for split, episodes in answer["splits"].items()} == dataset.splits
    theirs = [episode for split in dataset.splits for episode in answer["splits"][split]]
    for ours, values in zip(dataset, theirs, strict=True):
        assert set(values) == {key for key, field in ours.schema.items() if len(ours) or field.per_episode}
        for key, value in values.items():
            pairs = [(ours[key], value)] if ours.schema[key].per_episode else zip(ours[key], value, strict=True)
            for mine, other in pairs:
                _assert_same_element(mine, other, key)


def _assert_same_element(mine, other, key):
    if isinstance(mine, np.ndarray | np.generic):
        assert isinstance(other, list) or (mine.dtype, mine.shape) == (other.dtype, other.shape), key
        np.testing.assert_array_equal(mine, other, err_msg=key)
    elif mine is not None:  # TFDS makes up a value for an optional one that is absent.
        np.testing.assert_equal(_as_bytes(mine), other if isinstance(other, list) else other.tolist(), key)


def _as_bytes(value):
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    return [_as_bytes(item) for item in value] if isinstance(value, list) else value
