"""LeRobot datasets with the frame number drawn into each frame, made and read with pyarrow and PyAV alone."""

import json
import os
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import refold
from refold.utils.threads import same_scheduling

os.environ.setdefault("SVT_LOG", "1")

FRONT, WRIST = "observation.images.front", "observation.images.wrist"
SIZE = (64, 96)
ENCODERS = {
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}),
    "h264": ("libx264", {"g": "4", "bf": "0", "preset": "ultrafast"}),
    # Long groups with B-frames, whose key frames fall where they will.
    "long": ("libx264", {"g": "50", "preset": "veryfast", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}),
    "open": ("libx264", {"g": "12", "preset": "veryfast", "x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
    "hevc": ("libx265", {"g": "12", "preset": "ultrafast", "x265-params": "log-level=none:scenecut=0:pools=none"}),
    "mpeg4": ("mpeg4", {"g": "4", "b": "400k"}),
}


def draw(number, size=SIZE):
    """Twelve bits as blocks of black and white, which survive any codec."""
    bits = (number >> np.arange(12) & 1).reshape(3, 4).astype(np.uint8) * 200 + 20
    rows, columns = np.arange(size[0]) * 3 // size[0], np.arange(size[1]) * 4 // size[1]
    return np.repeat(bits[rows][:, columns, None], 3, axis=2)


def number_in(picture):
    height, width = picture.shape[:2]
    centres = picture[np.arange(1, 6, 2) * height // 6][:, np.arange(1, 8, 2) * width // 8, 0]
    return int(((centres.ravel() > 120) << np.arange(12)).sum())


def write_video(path, numbers, kind="h264", fps=10, times=None, keys=(), options=None, size=SIZE):
    """`keys` are positions that must be key frames, and `times` each frame's time, in frames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(ENCODERS[kind][0], fps, dict(ENCODERS[kind][1]))
        stream.height, stream.width = size
        stream.codec_context.thread_count = 1
        with same_scheduling():
            container.start_encoding()
        for position, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(draw(number, size), "rgb24")
            frame.pts = position if times is None else times[position]
            if position in keys:
                frame.pict_type = av.video.frame.PictureType.I
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def numbers_in_video(path):
    with av.open(str(path)) as container:
        return [number_in(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def packets_in(folder):
    found = []
    for path in sorted(Path(folder).rglob("*.mp4")):
        with av.open(str(path)) as container:
            found += [bytes(packet) for packet in container.demux(video=0) if packet.size]
    return found


def write_numbered(folder, lengths, kind="h264", version="v3.0", rollovers=None, first=0, fps=10, aligned=True):
    """Row n of the whole has `number` first + n, and so has its frame. `rollovers` is, by camera, the episodes that
    start a new file. With `aligned`, each episode starts at a key frame."""
    folder, starts, count = Path(folder), np.cumsum([0, *lengths]).tolist(), len(lengths)
    is_v3, rollovers = version == "v3.0", rollovers or {FRONT: []}
    (folder / "meta").mkdir(parents=True)
    lines = [{"episode_index": e, "tasks": [f"task {first + e % 2}"], "length": n} for e, n in enumerate(lengths)]
    for key, cuts in rollovers.items():
        bounds = [0, *cuts, count] if is_v3 else range(count + 1)
        for file, (low, high) in enumerate(zip(bounds, bounds[1:], strict=False)):  # noqa: RUF007
            name = f"{key}/chunk-000/file-{file:03}.mp4" if is_v3 else f"chunk-000/{key}/episode_{file:06}.mp4"
            keys = [start - starts[low] for start in starts[low:high]] * aligned
            write_video(
                folder / "videos" / name, range(first + starts[low], first + starts[high]), kind, fps, keys=keys
            )
            for e in range(low, high) if is_v3 else ():
                place = {"chunk_index": 0, "file_index": file}
                place.update(from_timestamp=(starts[e] - starts[low]) / fps)
                place.update(to_timestamp=(starts[e + 1] - starts[low]) / fps)
                lines[e].update({f"videos/{key}/{name}": value for name, value in place.items()})
    episode, frame = np.repeat(np.arange(count), lengths), np.concatenate([np.arange(n) for n in lengths])
    number = first + np.arange(starts[-1])
    action = np.stack([number, np.sin(number)], 1).astype(np.float32)
    scalars = {"number": number, "timestamp": (frame / fps).astype(np.float32), "frame_index": frame}
    scalars.update(episode_index=episode, index=number - first, task_index=episode % 2)
    rows = pa.table({"action": pa.FixedSizeListArray.from_arrays(action.ravel(), 2), **scalars})
    tasks = [{"task_index": n, "task": f"task {first + n}"} for n in range(2)]
    (folder / "data/chunk-000").mkdir(parents=True)
    if is_v3:
        pq.write_table(rows, folder / "data/chunk-000/file-000.parquet", row_group_size=37)
        for e, line in enumerate(lines):
            line.update({"data/chunk_index": 0, "data/file_index": 0})
            line.update(dataset_from_index=starts[e], dataset_to_index=starts[e + 1])
        (folder / "meta/episodes/chunk-000").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(lines), folder / "meta/episodes/chunk-000/file-000.parquet")
        indexed = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": []})}
        pq.write_table(pa.Table.from_pylist(tasks, metadata=indexed), folder / "meta/tasks.parquet")
    else:
        for e in range(count):
            pq.write_table(rows[starts[e] : starts[e + 1]], folder / f"data/chunk-000/episode_{e:06}.parquet")
        write_lines(folder / "meta/episodes.jsonl", lines)
        write_lines(folder / "meta/tasks.jsonl", tasks)
    features = {key: {"dtype": values.dtype.name, "shape": [1], "names": None} for key, values in scalars.items()}
    features["action"] = {"dtype": "float32", "shape": [2], "names": ["number", "wave"]}
    camera = {"dtype": "video", "shape": [*SIZE, 3], "names": ["height", "width", "channels"]}
    features.update(dict.fromkeys(rollovers, camera))
    info = {"codebase_version": version, "fps": fps, "features": features, "splits": {"train": f"0:{count}"}}
    (folder / "meta/info.json").write_text(json.dumps({**info, "total_episodes": count, "total_frames": starts[-1]}))
    return folder


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_json(path):
    return json.loads(path.read_text())


def edit_info(folder, **changes):
    (folder / "meta/info.json").write_text(json.dumps({**read_json(folder / "meta/info.json"), **changes}))


def assert_holds(folder, expected):
    """The dataset has exactly these numbers, episode by episode: for refold, and in its files as lerobot finds them."""
    dataset, flat = refold.open(folder), [number for numbers in expected for number in numbers]
    cameras = [key for key, field in dataset.schema.items() if field.kind == "image"]
    assert [episode["number"].tolist() for episode in dataset] == [list(numbers) for numbers in expected]
    for key in cameras:
        assert [number_in(picture) for episode in dataset for picture in episode[key]] == flat
    rng = np.random.default_rng(0)
    for position in rng.integers(len(dataset), size=25).tolist():
        t = int(rng.integers(len(expected[position])))
        frame = dataset[position].frame(t)
        assert [number_in(frame[key]) for key in cameras] == [expected[position][t]] * len(cameras)

    info, lengths = read_json(folder / "meta/info.json"), [len(numbers) for numbers in expected]
    rows = pa.concat_tables(pq.ParquetFile(path).read() for path in sorted(folder.glob("data/*/*.parquet")))
    assert rows["number"].to_pylist() == flat
    assert rows["index"].to_pylist() == list(range(len(flat)))
    assert rows["episode_index"].to_pylist() == np.repeat(np.arange(len(lengths)), lengths).tolist()
    assert rows["frame_index"].to_pylist() == [t for length in lengths for t in range(length)]
    np.testing.assert_allclose(rows["timestamp"], np.array(rows["frame_index"]) / info["fps"], atol=1e-6)
    assert (info["total_episodes"], info["total_frames"]) == (len(lengths), len(flat))
    for key in cameras:
        files = sorted(path for path in folder.rglob("*.mp4") if key in path.parts)
        shown = [numbers_in_video(path) for path in files]
        assert [number for numbers in shown for number in numbers] == flat
        tables = sorted(folder.glob("meta/episodes/*/*.parquet"))
        lines = [line for path in tables for line in pq.ParquetFile(path).read().to_pylist()]
        for line, numbers in zip(lines, expected, strict=bool(tables)):
            start, stop = (round(line[f"videos/{key}/{end}_timestamp"] * info["fps"]) for end in ("from", "to"))
            assert shown[line[f"videos/{key}/file_index"]][start:stop] == list(numbers)


def runs(lengths, first=0):
    starts = first + np.cumsum([0, *lengths])
    return [range(start, start + length) for start, length in zip(starts.tolist(), lengths, strict=False)]
