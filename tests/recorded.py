"""Recordings in published layouts, from the real h5py and rosbags writers. Each picture shows its frame's number."""

import io
import json

import h5py
import numpy as np
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from tests.numbered import SIZE, draw

MS = 10**6
START = 1_700_000_000_123_456_789
"""No float holds it."""
JOINTS = ["shoulder", "elbow", "grip"]
CONTAINERS = ["mcap", "mcap-storage", "mcap-file", "db3", "db3-message", "db3-file", "bag", "bag-bz2", "bag-lz4"]


def picture(number, size=SIZE):
    """Its blocks are red, so that swapped colours lose the number."""
    return draw(number, size) * np.array([1, 0, 0], np.uint8)


def encoded(pixels, format="JPEG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, quality=90)
    return buffer.getvalue()


def numbers(first, frames, width):
    return (first + np.arange(frames)[:, None] + np.arange(width) / 100).astype(np.float32)


def write_aloha(path, first=0, frames=5, compress=False, cameras=("cam_high", "cam_left_wrist"), pictures=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(sim=False, compress=compress)
        for number, key in enumerate(["action", "observations/qpos", "observations/qvel", "observations/effort"]):
            file[key] = numbers(first + number / 4, frames, 14)
        lengths = []
        for camera in cameras:
            shown = pictures(camera) if pictures else np.stack([picture(first + t) for t in range(frames)])
            if compress:  # OpenCV takes RGB for BGR.
                files = [encoded(own[..., ::-1]) for own in shown]
                lengths.append([len(own) for own in files])
                shown = np.stack([np.frombuffer(own.ljust(max(lengths[-1]), b"\0"), np.uint8) for own in files])
            file.create_dataset(f"observations/images/{camera}", data=shown, chunks=(1, *shown.shape[1:]))
        if compress:
            file["compress_len"] = np.array(lengths, np.float32)
    return path


def write_demos(path, count=12, of_data=None, of_demo=None, camera="agentview_image"):
    """robomimic's layout. Demo n has 3 + n % 2 frames, which are numbered from 10 n."""
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update(of_data or {"env_args": json.dumps({"env_kwargs": {"control_freq": 20}})})
        for n in range(count):
            demo, frames = data.create_group(f"demo_{n}"), 3 + n % 2
            demo.attrs.update(num_samples=frames, **(of_demo or {}))
            demo["actions"], demo["obs/robot0_eef_pos"] = numbers(10 * n, frames, 7), numbers(n, frames, 3)
            demo["obs/robot0_eef_quat"] = np.tile([0.0, 0, 0, 1], (frames, 1))
            shown = np.stack([picture(10 * n + t) for t in range(frames)])
            demo.create_dataset(f"obs/{camera}", data=shown, compression="gzip")
    return path


def write_robotwin(folder):
    for name in ("data", "instructions"):
        (folder / name).mkdir(parents=True)
    for n in range(2):
        with h5py.File(folder / f"data/episode{n}.hdf5", "w") as file:
            file["observation/head_camera/rgb"] = np.array([encoded(picture(9 * n + t)[..., ::-1]) for t in range(3)])
            file["joint_action/vector"] = numbers(n, 3, 14)
        (folder / f"instructions/episode{n}.json").write_text(json.dumps({"seen": [f"lift {n}", "raise it"]}))
    return folder


class Bag:
    """`kind` is among CONTAINERS. Messages are given as keywords, and the header's stamp is by default the log's."""

    def __init__(self, path, kind="mcap"):
        path.parent.mkdir(parents=True, exist_ok=True)
        container, _, compression = kind.partition("-")
        self.is_ros1, self._connections = container == "bag", {}
        self.store = get_typestore(Stores.ROS1_NOETIC if self.is_ros1 else Stores.ROS2_HUMBLE)
        self.path = path.with_suffix(".bag") if self.is_ros1 else path
        if self.is_ros1:
            self.writer = rosbag1.Writer(self.path)
            if compression:
                self.writer.set_compression(rosbag1.Writer.CompressionFormat[compression.upper()])
        else:
            plugin = rosbag2.StoragePlugin.MCAP if container == "mcap" else rosbag2.StoragePlugin.SQLITE3
            self.writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
            if compression:
                self.writer.set_compression(
                    rosbag2.CompressionMode[compression.upper()], rosbag2.CompressionFormat.ZSTD
                )

    def __enter__(self):
        self.writer.open()
        return self

    def __exit__(self, *_):
        self.writer.close()

    def make(self, type_name, stamp=None, frame="", **values):
        if stamp is not None:
            values["header"] = self.make(
                "std_msgs/Header", **{"seq": 0} if self.is_ros1 else {}, frame_id=frame, stamp_=stamp
            )
        if "stamp_" in values:
            values["stamp"] = self.store.types["builtin_interfaces/msg/Time"](*divmod(values.pop("stamp_"), 10**9))
        return self.store.types[type_name.replace("/", "/msg/")](**values)

    def add(self, topic, time, message):
        if topic not in self._connections:
            self._connections[topic] = self.writer.add_connection(topic, message.__msgtype__, typestore=self.store)
        serialize = self.store.serialize_ros1 if self.is_ros1 else self.store.serialize_cdr
        self.writer.write(self._connections[topic], time, serialize(message, message.__msgtype__))

    def joints(self, time, positions, topic="/joint_states", stamp=None):
        values = {"position": np.array([*positions.values()], float), "velocity": np.zeros(0), "effort": np.zeros(0)}
        self.add(
            topic,
            time,
            self.make("sensor_msgs/JointState", time if stamp is None else stamp, name=[*positions], **values),
        )

    def image(self, time, pixels, encoding="rgb8", topic="/cam/image_raw", size=None, padding=0):
        rows = np.pad(np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8), [(0, 0), (0, padding)])
        (height, width), is_big = size or pixels.shape[:2], int(pixels.dtype.byteorder == ">")
        about = {"height": height, "width": width, "encoding": encoding, "is_bigendian": is_big, "step": rows.shape[1]}
        self.add(topic, time, self.make("sensor_msgs/Image", time, **about, data=rows.ravel()))

    def compressed(self, time, data, format="jpeg", topic="/cam/image_raw/compressed"):
        message = self.make("sensor_msgs/CompressedImage", time, format=format, data=np.frombuffer(data, np.uint8))
        self.add(topic, time, message)

    def vector(self, type_name, values):
        return self.make(f"geometry_msgs/{type_name}", **dict(zip("xyzw", map(float, values), strict=False)))


def joints_at(milliseconds):
    return {name: milliseconds + number / 10 for number, name in enumerate(JOINTS)}


def write_arm(path, kind="mcap", milliseconds=1000, compressed=False):
    """Joints at 100 Hz, in a changing order, and from 5 ms on a camera at 25 Hz. Both show their time in ms."""
    with Bag(path, kind) as bag:
        for now in range(0, milliseconds + 1, 5):
            time = START + now * MS
            if now % 10 == 0:
                bag.joints(time, dict(list(joints_at(now).items())[:: -1 if now % 20 else 1]))
                bag.joints(time, joints_at(now + 0.5), "/joint_commands")
            if now % 40 == 5:
                bag.compressed(time, encoded(picture(now))) if compressed else bag.image(time, picture(now))
            if now % 500 == 0:
                bag.add("/chatter", time, bag.make("std_msgs/String", data=f"at {now}"))
    return bag.path


def arm_options(compressed=False, fps=20):
    return {"topics": ["/joint_states", "/joint_commands", "/cam/image_raw" + "/compressed" * compressed], "fps": fps}
