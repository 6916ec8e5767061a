import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refold
from refold.media.video import decoding
from tests.numbered import (
    FRONT,
    WRIST,
    assert_holds,
    edit_info,
    number_in,
    read_json,
    read_lines,
    runs,
    write_lines,
    write_numbered,
    write_video,
)
from tests.support import sample_folders

V2_VIDEO = f"videos/chunk-000/{FRONT}/episode_000001.mp4"
V3_VIDEO = f"videos/{FRONT}/chunk-000/file-000.mp4"


def shown(episode, key=FRONT):
    return [number_in(picture) for picture in episode[key]]


@pytest.mark.parametrize("name", sample_folders("meta/info.json", "lerobot"))
def test_every_sample_opens_with_the_values_of_its_files(samples, name):
    folder = samples / "data" / name
    dataset = refold.open(folder)
    rows = pa.concat_tables(pq.ParquetFile(path).read() for path in sorted(folder.glob("data/*/*.parquet")))
    assert dataset.reader.lengths(dataset.spans[0]) == [len(episode) for episode in dataset]
    for key, field in dataset.schema.items():
        if key in rows.column_names and not field.is_picture:
            assert [v for episode in dataset for v in np.asarray(episode[key]).tolist()] == rows[key].to_pylist(), key
        elif field.kind == "image" and key not in rows.column_names:
            with av.open(str(min(path for path in folder.rglob("*.mp4") if key in path.parts))) as container:
                frames = [frame for frame, _ in zip(container.decode(video=0), range(8), strict=False)]
            np.testing.assert_array_equal(dataset[0].frame(7)[key], frames[7].to_ndarray(format="rgb24"))
    assert all(isinstance(episode["task"][0], str) for episode in dataset)


def test_depth_is_in_millimetres_and_tasks_are_text(samples):
    episode = refold.open(samples / "data/lerobot/synth_multicam_depth_v30")[1]
    expected = 600 + 20 * np.arange(15)[:, None, None] + np.arange(72 * 96).reshape(72, 96) // 4
    assert np.abs(episode["observation.images.depth"][..., 0] - expected).max() <= 1
    assert set(episode["task"]) == {"hebe die Dose über den Tisch", "put the can down"}


def test_wrong_metadata_is_named(samples):
    with pytest.warns(refold.RefoldWarning) as warnings:
        gr00t = refold.open(samples / "data/lerobot/gr00t_sim_v20")
        droid = refold.open(samples / "data/lerobot/droid_irregular_v30")
    said = " ".join(str(warning.message) for warning in warnings)
    assert "'observation.images.egoview', which has no files" in said and "h264, not av1" in said
    assert "observation.images.egoview" not in gr00t.schema
    assert gr00t.schema["annotation.human.validity"].names[1] == "valid"
    assert droid.schema["action.gripper_position"].dtype == "float64"


@pytest.mark.parametrize("kind", ["av1", "long", "open", "hevc", "mpeg4"])
def test_fifty_episodes_in_one_file_give_the_right_frames(tmp_path, kind):
    lengths = np.random.default_rng(0).integers(1, 8, 50).tolist()
    assert_holds(write_numbered(tmp_path, lengths, kind, aligned=False), runs(lengths))


def test_cameras_roll_over_at_different_points(tmp_path):
    lengths = [5, 3, 7, 2, 6, 4]
    assert_holds(write_numbered(tmp_path, lengths, "long", rollovers={FRONT: [2], WRIST: [1, 5]}), runs(lengths))


def test_threads_read_frames_in_any_order_with_few_decoders(tmp_path):
    dataset = refold.open(write_numbered(tmp_path, [30] * 8, "open", "v2.1"))
    dataset.reader._decoders = decoding.Decoders()

    def read(seed):
        rng = np.random.default_rng(seed)
        episode, frames = dataset[int(rng.integers(8))], rng.integers(30, size=3)
        values = episode.read([FRONT, "number"], frames)
        return [number_in(picture.array()) for picture in values[FRONT]] == values["number"].tolist()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(read, range(60)))
    assert 0 < len(dataset.reader._decoders._idle) <= 18
    dataset.reader.close()
    assert not dataset.reader._decoders._idle and read(0)
    assert shown(pickle.loads(pickle.dumps(dataset))[1]) == list(range(30, 60))


def test_neighbouring_frames_are_decoded_once(tmp_path, monkeypatch):
    dataset, steps = refold.open(write_numbered(tmp_path, [100], "long")), []
    step = decoding._Decoder._step
    monkeypatch.setattr(decoding._Decoder, "_step", lambda *arguments: steps.append(step(*arguments)))
    assert [number_in(dataset[0].frame(t)[FRONT]) for t in range(52, 70, 2)] == list(range(52, 70, 2))
    assert len(steps) <= 25


@pytest.mark.parametrize(
    "how",
    [
        {"options": {"movflags": "frag_keyframe+empty_moov"}},
        {"options": {"use_editlist": "0"}},
        {"times": range(3, 12)},
        {"times": [0, 1, 2, 5, 6, 7, 9, 13, 14]},
    ],
)
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_row_k_is_frame_k_where_their_numbers_agree(tmp_path, how, version):
    is_uneven = isinstance(how.get("times"), list)
    lengths = [9] if is_uneven or version == "v2.1" else [4, 5]
    folder = write_numbered(tmp_path, lengths, version=version)
    write_video(next(folder.rglob("*.mp4")), range(9), "long", **how)
    assert [shown(episode) for episode in refold.open(folder)] == [list(run) for run in runs(lengths)]


def test_otherwise_a_frame_is_found_by_its_time(tmp_path):
    folder = write_numbered(tmp_path / "in", [4, 5], version="v2.1")
    write_video(folder / V2_VIDEO, range(100, 115), fps=30)
    assert shown(refold.open(folder)[1]) == [100, 103, 106, 109, 112]
    refold.rewrite(folder, tmp_path / "out")
    assert shown(refold.open(tmp_path / "out")[1]) == [100, 103, 106, 109, 112]


def test_a_frame_missing_in_the_middle_of_a_shared_file_spoils_its_episode_only(tmp_path):
    folder = write_numbered(tmp_path, [4, 5, 3])
    kept = [number for number in range(12) if number != 6]
    write_video(folder / V3_VIDEO, kept, times=kept)
    dataset = refold.open(folder)
    assert shown(dataset[0]) + shown(dataset[2]) == [0, 1, 2, 3, 9, 10, 11]
    with pytest.raises(refold.DataError, match=r"episode 1.*4 frames for the episode's 5 rows, and none for row 2"):
        shown(dataset[1])


def test_files_are_followed_where_the_metadata_is_stale(tmp_path):
    folder = write_numbered(tmp_path, [3, 4, 5], version="v2.1")
    lines = read_lines(folder / "meta/episodes.jsonl")
    write_lines(folder / "meta/episodes.jsonl", [{**lines[2], "length": 9}, lines[0]])
    edit_info(folder, chunks_size=2)
    with pytest.warns(refold.RefoldWarning) as warnings:
        dataset = refold.open(folder)
        assert [shown(episode) for episode in dataset] == [[0, 1, 2], [7, 8, 9, 10, 11]]
    said = " ".join(str(warning.message) for warning in warnings)
    assert "2 episodes, not 3" in said and "found by their names" in said and "5 rows, not the 9" in said
    assert dataset.reader.lengths(dataset.spans[0]) == [3, 5]


def test_declared_splits_are_read_and_linked_folders_entered(tmp_path):
    folder = write_numbered(tmp_path / "in", [2, 3, 4])
    edit_info(folder, splits={"train": "0:2", "val": "2:3"})
    shutil.move(folder / "videos", tmp_path / "elsewhere")
    (folder / "videos").symlink_to(tmp_path / "elsewhere")
    (folder / "videos/loop").symlink_to(folder)
    assert refold.open(folder).splits == {"train": 2, "val": 1}
    assert shown(refold.open(folder, "val")[0]) == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v1.6"}, "reads v2.0, v2.1 and v3.0"),
        ({"fps": 0}, "frame rate is 0"),
        ({"fps": "fast"}, "not what lerobot writes"),
        ({"features": []}, "not what lerobot writes"),
        ({"data_path": "../other/{file_index}.parquet"}, "leaves the dataset's folder"),
        ({"data_path": "data/{shard}.parquet"}, "unknown field 'shard'"),
    ],
)
def test_bad_metadata_is_refused(tmp_path, cli, changes, message):
    edit_info(write_numbered(tmp_path, [2]), **changes)
    result = cli("inspect", tmp_path)
    assert result.status == 1 and message in result.err


def test_further_values_of_episodes_are_fields_and_are_written_back(tmp_path):
    folder = write_numbered(tmp_path / "in", [2, 3], version="v2.1")
    more = [{"success": bool(e), "by": f"arm {e}", "plan": [{"skill": "pick", "end": e}]} for e in range(2)]
    lines = [{**line, **own} for line, own in zip(read_lines(folder / "meta/episodes.jsonl"), more, strict=True)]
    write_lines(folder / "meta/episodes.jsonl", lines)
    assert [bool(episode["episode/success"]) for episode in refold.open(folder)] == [False, True]
    refold.rewrite(folder, tmp_path / "v3", to="lerobot")
    refold.rewrite(tmp_path / "v3", tmp_path / "v2", to="lerobot-v2.1")
    assert read_lines(tmp_path / "v2/meta/episodes.jsonl") == lines


def test_columns_that_refold_cannot_decode_are_copied(tmp_path, cli):
    folder = write_numbered(tmp_path / "in", [2, 3])
    file, events = folder / "data/chunk-000/file-000.parquet", [[{"role": "user", "at": 0.5}] * n for n in range(5)]
    pq.write_table(pq.read_table(file).append_column("language_events", pa.array(events)), file)
    feature = {"dtype": "language", "shape": [1], "names": None}
    edit_info(folder, features={**read_json(folder / "meta/info.json")["features"], "language_events": feature})
    assert cli("run", folder, tmp_path / "out", "-t", "trim: {start: 1}").status == 0
    written = pq.read_table(tmp_path / "out/data/chunk-000/file-000.parquet")["language_events"].to_pylist()
    assert written == [events[1], events[3], events[4]]
    for to in ("rlds", "lerobot-v2.1"):
        result = cli("run", folder, tmp_path / to, "--to", to)
        assert result.status == 2 and "- language_events" in result.err
