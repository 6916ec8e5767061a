"""What the real lerobot leaves when it is killed while it records."""

from pathlib import Path

import numpy as np
import pytest

import refold
from scripts.environments import lerobot_python, run_offline
from tests.numbered import FRONT, draw, number_in, runs

# More than lerobot keeps in memory, so that it has begun its table of episodes. The last is interrupted.
LENGTHS = [3, 4, 5] * 4


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    np.save(folder / "pictures.npy", [draw(number) for number in range(sum(LENGTHS))])
    python, script = lerobot_python("0.7.1")[0], Path(__file__).with_name("recorder_side.py")
    run_offline(python, script, folder, *LENGTHS, env={"HF_HOME": str(folder / "hub")})
    return folder


@pytest.mark.parametrize("name", ["plain", "batched"])
def test_a_copy_has_every_episode_that_was_saved(recordings, tmp_path, name):
    with pytest.warns(refold.RefoldWarning):
        summary = refold.rewrite(recordings / name, tmp_path)
    assert "episode-000011" in summary.left_out[0]
    for episode, (found, numbers) in enumerate(zip(refold.open(tmp_path), runs(LENGTHS[:-1]), strict=True)):
        assert found["action"].tolist() == [[number, episode] for number in numbers]
        assert found["pose"][:, 1, 1].tolist() == list(numbers)
        assert found["is_even"].tolist() == [number % 2 == 0 for number in numbers]
        assert (found["note"], set(found["task"])) == ([f"row {n}" for n in numbers], {f"task {episode % 2}"})
        for camera in (FRONT, "observation.images.still"):
            assert [number_in(picture) for picture in found[camera]] == list(numbers)
