import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import refold
from refold import RefoldError, RefoldWarning
from refold.testing import check_format
from tests.numbered import number_in
from tests.recorded import CONTAINERS, JOINTS, MS, START, Bag, arm_options, encoded, joints_at, picture, write_arm
from tests.support import contents

STATE, CAMERA = "joint_states/position", "cam/image_raw"


def joints_of(path, **options):
    return refold.open(path, **{"topics": ["/joint_states"], "fps": 20, **options})[0][STATE]


@pytest.mark.parametrize("kind", CONTAINERS)
def test_each_frame_holds_the_latest_sample_of_each_stream(tmp_path, kind):
    with pytest.warns(RefoldWarning, match="not chosen, /chatter"):
        (episode,) = refold.open(write_arm(tmp_path / "take", kind), **arm_options())
    now = np.arange(5, 966, 50)  # From the camera's first picture to its last.
    assert (episode["episode/start_time_ns"], episode.schema[STATE].names) == (START + 5 * MS, tuple(JOINTS))
    assert episode[STATE].tolist() == [[*joints_at(time).values()] for time in now // 10 * 10]
    assert [number_in(own) for own in episode[CAMERA]] == ((now - 5) // 40 * 40 + 5).tolist()
    assert (episode.schema[STATE].role, episode.schema["joint_commands/position"].role) == ("state", "action")
    timing = json.loads(episode["episode/timing"])["/cam/image_raw"]
    assert (timing["rate"], timing["most_age_ms"], timing["longest_gap_ms"]) == (25, 30, 40)


def test_nearest_and_linear_look_ahead(tmp_path):
    path, now = write_arm(tmp_path / "take"), np.arange(5, 966, 50)
    (nearest,), (linear,) = (refold.open(path, **arm_options(), align=align) for align in ("nearest", "linear"))
    np.testing.assert_allclose(linear[STATE][:, 0], now)
    for episode in (nearest, linear):
        assert [number_in(own) for own in episode[CAMERA]] == ((now - 5 + 19) // 40 * 40 + 5).tolist()


def test_a_folder_of_bags_keeps_the_contract_and_its_jpegs(tmp_path):
    for number, kind in zip((2, 10, 1), ("mcap", "db3", "bag"), strict=True):
        write_arm(tmp_path / f"bags/take_{number}", kind, 100 * number + 100, compressed=True)
    dataset = refold.open(tmp_path / "bags", **arm_options(True))
    assert [episode["episode/file"] for episode in dataset] == ["take_1.bag", "take_2", "take_10"]
    check_format("bag", tmp_path / "bags", **arm_options(True))
    refold.rewrite(dataset, tmp_path / "rlds", to="rlds")
    assert encoded(picture(45)) in b"".join(contents(tmp_path / "rlds").values())


def test_publishers_that_share_a_topic_are_joined_by_name(tmp_path):
    with Bag(tmp_path / "take") as bag:
        for now in range(0, 300, 10):
            bag.joints(START + now * MS, {"arm": now, "wrist": -now} if now % 30 else {"grip": now})
    assert joints_of(bag.path, fps=10).tolist() == [[0, 10, -10], [90, 110, -110], [210, 200, -200]]


def test_recordings_with_the_joints_in_another_order_are_put_right(tmp_path):
    for number, order in enumerate([1, -1]):
        with Bag(tmp_path / f"bags/{number}") as bag:
            for now in (0, 50):
                bag.joints(START + now * MS, dict(list(joints_at(now).items())[::order]))
    first, second = refold.open(tmp_path / "bags", topics=["/joint_states"], fps=20)
    assert first[STATE].tolist() == second[STATE].tolist()


def test_a_long_gap_is_an_error_and_a_slow_stream_is_held(tmp_path):
    with Bag(tmp_path / "take") as bag:
        for now in range(0, 3001, 10):
            if not 1000 < now < 1600:
                bag.joints(START + now * MS, joints_at(now))
            if now % 1000 == 0:
                bag.add("/battery", START + now * MS, bag.make("std_msgs/Float64", data=now))
    options = {"topics": ["/joint_states", "/battery"], "fps": 20}
    with pytest.raises(RefoldError, match="/joint_states has a gap of 0.6 s, 1 s into.*max_gap=61"):
        refold.open(bag.path, **options)
    (episode,) = refold.open(bag.path, **options, max_gap=61)
    assert episode[STATE][20:33, 0].tolist() == [1000] * 12 + [1600]
    assert episode["battery/data"].tolist() == [0] * 20 + [1000] * 20 + [2000] * 20 + [3000]


@pytest.mark.parametrize(
    ("stamp", "message"),
    [(lambda now: 0, "stamps of /other are zero"), (lambda now: (now + 7) * MS, "/other.*different clocks")],
)
def test_stamps_that_cannot_be_trusted_name_the_topic_and_the_option(tmp_path, stamp, message):
    with Bag(tmp_path / "take") as bag:
        for now in range(0, 200, 10):
            bag.joints(START + now * MS, joints_at(now))
            bag.joints(START + now * MS, joints_at(now), "/other", stamp(now))
    with pytest.raises(RefoldError, match=f"{message}.*clock=log"):
        joints_of(bag.path, topics=["/joint_states", "/other"])
    assert len(joints_of(bag.path, topics=["/joint_states", "/other"], clock="log")) == 4


def test_the_header_counts_and_not_the_time_of_arrival(tmp_path):
    with Bag(tmp_path / "take") as bag:
        for now in range(0, 300, 10):
            bag.joints(START + now * MS, joints_at(now))
            bag.joints(START + (now + 30) * MS, joints_at(now), "/late", START + now * MS)
    for clock, lag in (("header", 0), ("log", 30)):
        (episode,) = refold.open(bag.path, topics=["/joint_states", "/late"], fps=20, clock=clock)
        assert set(episode[STATE][:, 0] - episode["late/position"][:, 0]) == {lag}


def test_a_transform_between_two_frames_is_interpolated_as_a_rotation(tmp_path):
    def edge(time, parent, child, position, turn):
        parts = {"translation": bag.vector("Vector3", position), "rotation": bag.vector("Quaternion", turn)}
        own = {"child_frame_id": child, "transform": bag.make("geometry_msgs/Transform", **parts)}
        return bag.make(
            "tf2_msgs/TFMessage", transforms=[bag.make("geometry_msgs/TransformStamped", time, parent, **own)]
        )

    mount = Rotation.from_euler("x", 0.5)
    with Bag(tmp_path / "take") as bag:
        bag.add("/tf_static", START, edge(5, "world", "base", [1, 2, 3], mount.as_quat()))
        bag.add("/tf_static", START, edge(5, "wrist", "tool", [0.2, 0, 0], [0, 0, 0, 1]))
        for step in range(4):  # Its quaternion changes sign at each step.
            time, turn = START + step * 100 * MS, Rotation.from_euler("z", step).as_quat() * (-1) ** step
            bag.add("/tf", time, edge(time, "world", "wrist", [step, 0, 0], turn))
    poses = refold.open(bag.path, transforms="base:tool", fps=40, align="linear")[0]["tf/base/tool"]
    steps = np.arange(13)[:, None] / 4
    wrist = Rotation.from_rotvec(steps * [0, 0, 1])
    expected = mount.inv().apply(steps * [1, 0, 0] + wrist.apply([0.2, 0, 0]) - [1, 2, 3])
    np.testing.assert_allclose(poses[:, :3], expected, atol=1e-9)
    assert (Rotation.from_quat(poses[:, 3:]).inv() * mount.inv() * wrist).magnitude().max() < 1e-7


@pytest.mark.parametrize("kind", ["mcap", "mcap-storage", "bag", "bag-lz4"])
def test_a_killed_recorder_leaves_its_whole_messages(tmp_path, kind):
    path = write_arm(tmp_path / "take", kind, 4000)
    whole, file = joints_of(path), path if path.is_file() else next(path.glob("*.mcap"))
    (file.parent / "metadata.yaml").unlink(missing_ok=True)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 6 // 10])
    with pytest.warns(RefoldWarning, match=r"recorder was killed.*\d whole messages are read.*[Ll]ost"):
        left = joints_of(path)
    assert len(whole) / 4 < len(left) <= len(whole) and left.tolist() == whole[: len(left)].tolist()


def test_a_killed_sqlite_recorder_has_its_last_messages_in_its_log(tmp_path):
    file = next(write_arm(tmp_path / "take", "db3").glob("*.db3"))
    with closing(sqlite3.connect(file)) as database:
        rows = database.execute("SELECT * FROM messages WHERE timestamp > ?", [START + 500 * MS]).fetchall()
        database.execute("DELETE FROM messages WHERE timestamp > ?", [START + 500 * MS])
        database.commit()
        database.execute("PRAGMA journal_mode=WAL")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        database.commit()
        killed = shutil.copytree(file.parent, tmp_path / "killed")
    before = contents(killed)
    assert joints_of(killed)[-1, 0] == 1000 and contents(killed) == before


@pytest.mark.parametrize("kind", ["mcap-storage", "db3", "bag-bz2"])
def test_a_corrupt_file_names_itself_and_can_be_skipped(cli, tmp_path, kind):
    paths = [write_arm(tmp_path / f"bags/take{number}", kind, 300) for number in range(3)]
    file = paths[1] if paths[1].is_file() else next(paths[1].glob("take*"))
    data = file.read_bytes()
    start = {"mcap-storage": 200, "db3": 100, "bag-bz2": 4300}[kind]
    file.write_bytes(data[:start] + b"\xff" * 300 + data[start + 300 :])
    run = ["--to", "rlds", "--read", "topics=/joint_states", "--fps", "20"]
    failed = cli("run", tmp_path / "bags", tmp_path / "out", *run)
    assert failed.status and file.name in failed.err and "corrupt" in failed.err
    assert cli("run", tmp_path / "bags", tmp_path / "rest", *run, "--skip-bad").status == 0
    assert len(refold.open(tmp_path / "rest")) == 2


def test_a_topic_that_is_misspelt_gets_a_suggestion(tmp_path):
    with pytest.raises(RefoldError, match="no topic /joint_state.*/joint_states"):
        joints_of(write_arm(tmp_path / "take", milliseconds=100), topics=["/joint_state"])


def test_a_topic_that_cuts_the_episode_short_is_named(tmp_path):
    with Bag(tmp_path / "take") as bag:
        for now in range(0, 3001, 20):
            bag.joints(START + now * MS, joints_at(now))
            if now <= 500:
                bag.image(START + now * MS, picture(now))
    with pytest.warns(RefoldWarning, match="/cam/image_raw ends early, so 2.5 s of the other streams are left out"):
        assert len(joints_of(bag.path, topics=["/joint_states", "/cam/image_raw"])) == 11


def test_a_trajectorys_lists_are_matched_by_joint_name(tmp_path):
    with Bag(tmp_path / "take") as bag:
        for now, names in ((0, ["a", "b"]), (50, ["b", "a"])):
            lists = {"positions": np.array([now + "ab".index(name) for name in names], float)}
            lists |= dict.fromkeys(("velocities", "accelerations", "effort"), np.zeros(0))
            start = bag.make("builtin_interfaces/Duration", sec=0, nanosec=0)
            points = [bag.make("trajectory_msgs/JointTrajectoryPoint", **lists, time_from_start=start)]
            message = bag.make("trajectory_msgs/JointTrajectory", START + now * MS, joint_names=names, points=points)
            bag.add("/arm", START + now * MS, message)
    assert refold.open(bag.path, topics=["/arm"], fps=20)[0]["arm/points/positions"].tolist() == [[[0, 1]], [[50, 51]]]
