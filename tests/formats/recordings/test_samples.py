"""Real recordings, against what h5py, zarr and rosbags read from them."""

import shlex

import h5py
import numpy as np
import pytest
import zarr
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

import refold
from refold.testing import check_format

FORMATS = {
    "isaaclab-stack": ("hdf5", {"fps": 20}),
    "maniskill-pickcube": ("hdf5", {}),
    "robomimic-reach": ("hdf5", {"fps": 20}),
    "pusht": ("zarr", {}),
    "rover-arm-joints": ("bag", {"fps": 10, "topics": ["/joint_states", "/imu/data"]}),
    "anvil-arm-stub": ("bag", {"fps": 30, "topics": ["/joint_states", "/cam_waist/image_raw/compressed"]}),
}


@pytest.fixture
def recordings(samples):
    return samples / "data/recordings"


def has(episode, mask):
    return mask not in episode or episode[mask]


def arrays_in(group):
    found = {}
    group.visititems(lambda path, node: found.update({path: node[()]}) if isinstance(node, h5py.Dataset) else None)
    return found


@pytest.mark.parametrize(
    ("name", "parent", "splits"),
    [
        ("isaaclab-stack", "data", {"train": 10}),
        ("robomimic-reach", "data", {"train": 18, "valid": 1}),
        ("maniskill-pickcube", "/", {"train": 2}),
    ],
)
def test_every_array_and_attribute_equals_h5pys(recordings, name, parent, splits):
    dataset = refold.open(recordings / name)
    assert dataset.splits == splits
    numbers = [int(episode["episode/group"].rpartition("_")[2]) for episode in refold.open(recordings / name, "train")]
    assert numbers == sorted(numbers)
    with h5py.File(next((recordings / name).glob("*.h*5"))) as file:
        assert len(file[parent]) == len(dataset)
        for episode in dataset:
            group = file[episode["episode/group"]]
            for path, values in arrays_in(group).items():
                ours = episode[path if path in episode and has(episode, f"episode/has/{path}") else f"episode/{path}"]
                if f"episode/final/{path}" in episode and has(episode, f"episode/final/{path}_mask"):
                    ours = np.concatenate([ours, [episode[f"episode/final/{path}"]]])
                assert ours.shape == values.shape and np.can_cast(values.dtype, ours.dtype), path
                np.testing.assert_array_equal(ours, values, path)
            for attribute, value in group.attrs.items():
                assert episode[f"episode/{attribute}"] == value


def test_a_replay_buffer_equals_zarrs(recordings):
    dataset, group = refold.open(recordings / "pusht"), zarr.open(next(recordings.glob("pusht/*.zarr")), mode="r")
    assert np.cumsum([len(episode) for episode in dataset]).tolist() == group["meta/episode_ends"][:].tolist()
    assert (dataset.schema.fps, dataset.schema["img"].kind) == (10, "image")
    for key, array in group["data"].arrays():
        np.testing.assert_array_equal(np.concatenate([episode[key] for episode in dataset]), array[:], key)


def messages_in(path, topic):
    with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
        chosen = [own for own in reader.connections if own.topic == topic]
        return [(time, reader.deserialize(data, own.msgtype)) for own, time, data in reader.messages(chosen)]


def held(messages, ticks):
    times = [message.header.stamp.sec * 10**9 + message.header.stamp.nanosec for _, message in messages]
    return [messages[number][1] for number in np.searchsorted(times, ticks, "right") - 1]


def test_a_bag_in_simulation_time_equals_rosbags(recordings):
    (episode,) = refold.open(recordings / "rover-arm-joints", **FORMATS["rover-arm-joints"][1])
    ticks = episode["episode/start_time_ns"] + np.arange(len(episode)) * 10**8
    joints, imu = (
        held(messages_in(recordings / "rover-arm-joints/rosbag", t), ticks) for t in ("/joint_states", "/imu/data")
    )
    assert len(episode) > 500
    names = episode.schema["joint_states/position"].names
    expected = [[message.position[message.name.index(name)] for name in names] for message in joints]
    np.testing.assert_array_equal(episode["joint_states/position"], expected)
    np.testing.assert_array_equal(
        episode["imu/data/orientation"], [[getattr(m.orientation, a) for a in "xyzw"] for m in imu]
    )


def test_a_split_bag_is_one_recording(recordings):
    messages = messages_in(recordings / "split-db3/wbag", "AAA")
    (episode,) = refold.open(recordings / "split-db3", topics=["AAA"], fps=100_000, max_gap=1000)
    assert episode["episode/start_time_ns"] == messages[0][0]
    assert episode["AAA/data"][0] == messages[0][1].data


def test_every_standard_message_is_decoded_as_rosbags_does(recordings):
    from refold.formats.bags.finding import Bag
    from refold.formats.bags.recording import Recording
    from refold.storage import as_location

    def plain(value):
        if hasattr(value, "__msgtype__"):
            return {name: plain(own) for name, own in vars(value).items() if name.islower() and name[0] != "_"}
        return [plain(own) for own in value] if isinstance(value, list) else value

    file, store = next(recordings.glob("ros2-sensor-msgs/*.mcap")), get_typestore(Stores.ROS2_HUMBLE)
    ours = Recording(as_location(file.parent), Bag(file.name, [file.name])).messages(lambda _: True)
    with file.open("rb") as stream:
        theirs = list(make_reader(stream).iter_messages(log_time_order=False))
    compared = 0
    for (time, _, stored), (schema, channel, message) in zip(ours, theirs, strict=True):
        assert (stored.channel.topic, time) == (channel.topic, message.log_time)
        decoded = stored.decode()
        if schema.name.startswith("sensor_msgs"):
            np.testing.assert_equal(decoded, plain(store.deserialize_cdr(message.data, schema.name)), channel.topic)
            compared += 1
    assert compared == 77


@pytest.mark.parametrize("name", ["anvil-arm-stub", "rover-arm-joints", "split-db3", "ros2-sensor-msgs"])
def test_a_bag_lists_its_topics_and_a_command_that_works_or_says_what_it_needs(cli, recordings, name):
    listed = cli("inspect", recordings / name)
    assert listed.status == 0 and "MESSAGES" in listed.out
    result = cli(*shlex.split(listed.out.splitlines()[-1])[1:])
    assert result.status == 0 or (name == "ros2-sensor-msgs" and "Leave one out" in result.err), result.err


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_each_keeps_the_contract_and_feeds_the_loader(recordings, name):
    format, options = FORMATS[name]
    check_format(format, recordings / name, **options)
    dataset = refold.open(recordings / name, "train", **options)
    key = (dataset.schema.with_role("action") or dataset.schema.with_role("state"))[0].key
    batch = next(iter(refold.Loader(dataset, refold.Recipe(), 4, shuffle=False)))
    np.testing.assert_array_equal(batch[key], dataset[0][key][:4])
