"""Raw recordings become datasets that the real lerobot and TFDS read, with every value kept."""

import numpy as np
import pytest

import refold
from tests.conformance import test_lerobot, tfds
from tests.formats.recordings.test_samples import FORMATS
from tests.recorded import arm_options, write_aloha, write_arm


@pytest.fixture(scope="module")
def sources(samples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for number in range(2):
        write_aloha(folder / f"aloha/episode_{number}.hdf5", 10 * number, compress=True)
        write_arm(folder / f"bags/take_{number}", ["mcap", "bag"][number], compressed=True)
    real = {
        name: refold.open(
            samples / "data/recordings" / name,
            "train[:2]" if name in ("pusht", "isaaclab-stack") else "train",
            **options,
        )
        for name, (_, options) in FORMATS.items()
    }
    return {**real, "aloha": refold.open(folder / "aloha"), "bags": refold.open(folder / "bags", **arm_options(True))}


def assert_keeps_every_value(source, folder):
    """Keys change, and states are joined, so each number is looked for among all of the copy's."""
    for before, after in zip(source, refold.open(folder), strict=True):
        for key, field in source.schema.items():
            values = np.asarray(before[key])
            if field.is_numeric and not field.is_picture and not field.per_episode:
                kept = [
                    np.reshape(after[own], (len(after), -1)).T
                    for own, f in after.schema.items()
                    if f.is_numeric and not f.is_picture and not f.per_episode
                ]
                columns = {column.astype(float).tobytes() for matrix in kept for column in matrix}
                assert all(column.astype(float).tobytes() in columns for column in values.reshape(len(before), -1).T), (
                    key
                )
            else:
                assert any(np.array_equal(np.ravel(values), np.ravel(after[own])) for own in after), key


def test_lerobot_reads_them(sources, tmp_path):
    for name, dataset in sources.items():
        refold.rewrite(dataset, tmp_path / name, to="lerobot", images=True)
        assert_keeps_every_value(dataset, tmp_path / name)
    common = {"call": "read", "backend": "pyav", "most": 12, "offsets": test_lerobot.OFFSETS}
    answers = test_lerobot.ask(test_lerobot.NEW, [{**common, "folder": tmp_path / name} for name in sources])
    for name, answer in zip(sources, answers, strict=True):
        test_lerobot.assert_lerobot_reads(answer, tmp_path / name)


def test_tfds_reads_them(sources, tmp_path):
    for name, dataset in sources.items():
        refold.rewrite(dataset, tmp_path / name, to="rlds")
        assert_keeps_every_value(dataset, tmp_path / name)
    for folder, answer in tfds.read_all(tfds.NEW, [tmp_path / name for name in sources]).items():
        tfds.assert_reads_as(answer, refold.open(folder))
