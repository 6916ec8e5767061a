import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import refold
from refold import RefoldError
from tests.numbered import FRONT, assert_holds, number_in, write_numbered
from tests.support import recipe, run_steps


def dataset(fields=None, **values):
    return refold.from_episodes([values], fps=30, fields=fields or {})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fps": 20}, [0, 1, 3, 4, 6]),
        ({"fps": 20, "align": "linear"}, [0, 1.5, 3, 4.5, 6]),
        ({"fps": 18, "align": "nearest"}, [0, 2, 3, 5]),
        ({"fps": 45}, [0, 0, 1, 2, 2, 3, 4, 4, 5, 6]),
        ({"fps": 30}, [*range(7)]),
    ],
)
def test_each_frame_is_the_value_at_its_time(options, expected):
    (episode,) = run_steps(dataset(state=np.arange(7.0)[:, None]), {"resample": options})
    assert (episode["state"].ravel().tolist(), episode.schema.fps) == (expected, options["fps"])


def test_a_rewrite_keeps_video_and_rows_in_step(tmp_path):
    source = write_numbered(tmp_path / "source", [7, 5], "long", fps=30)
    refold.rewrite(source, tmp_path / "out", recipe({"resample": {"fps": 20}}))
    assert_holds(tmp_path / "out", [[0, 1, 3, 4, 6], [7, 8, 10]])
    episode = run_steps(refold.open(source), {"resample": {"fps": 18, "align": "linear"}})[0]
    assert ([number_in(own) for own in episode[FRONT]], episode["number"].tolist()) == ([0, 2, 3, 5], [0, 1, 3, 5])


@pytest.mark.parametrize("form", ["quat_xyzw", "rotvec"])
def test_a_rotation_goes_the_short_way(form):
    def turns(frames):
        return Rotation.from_rotvec((2.6 + 0.4 * frames[:, None]) * [0, 0.6, 0.8])

    values = turns(np.arange(4)).as_rotvec() if form == "rotvec" else turns(np.arange(4)).as_quat(canonical=True)
    fields = {"state": {"parts": {"tool": {"span": [0, values.shape[1]], "rotation": form}}}}
    (episode,) = run_steps(dataset(fields, state=values), {"resample": {"fps": 120, "align": "linear"}})
    found = (Rotation.from_rotvec if form == "rotvec" else Rotation.from_quat)(episode["state"])
    assert (found.inv() * turns(np.arange(13) / 4)).magnitude().max() < 1e-7


@pytest.mark.parametrize(
    ("before", "options", "names", "message"),
    [
        ([{"delta": ["action"]}], {}, "abcd", "such deltas cannot be interpolated"),
        ([], {"keys": ["mode"]}, "abcd", "nothing between two values"),
        ([], {}, ["qx", "qy", "qz", "qw"], "may hold a rotation"),
    ],
)
def test_what_cannot_be_interpolated_is_refused(before, options, names, message):
    fields = {key: {"names": list(names)} for key in ("state", "action")}
    source = dataset(fields, state=np.ones((4, 4)), action=np.ones((4, 4)), mode=np.arange(4))
    with pytest.raises(RefoldError, match=message):
        run_steps(source, *before, {"resample": {"fps": 20, "align": "linear", **options}})
