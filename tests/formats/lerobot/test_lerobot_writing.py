import shutil

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import refold
from refold import Field
from refold.formats.lerobot import locating, sink
from refold.testing import make_dataset
from tests.numbered import (
    FRONT,
    WRIST,
    assert_holds,
    draw,
    edit_info,
    number_in,
    numbers_in_video,
    packets_in,
    read_json,
    read_lines,
    runs,
    write_numbered,
    write_video,
)
from tests.support import contents, psnr, recipe

LENGTHS = [6, 9, 4, 7, 5]
FORMATS = {"v2.1": "lerobot-v2.1", "v3.0": "lerobot"}


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr(locating, "_SHARD_BYTES", 1)


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(("version", "kind"), [("v2.1", "av1"), ("v2.1", "hevc"), ("v3.0", "long"), ("v2.0", "mpeg4")])
def test_a_filter_and_a_change_of_version_copy_the_packets(tmp_path, cli, version, kind, to):
    source = write_numbered(tmp_path / "in", LENGTHS, kind, version, {FRONT: [2], WRIST: [1, 4]})
    result = cli("run", source, tmp_path / "out", "--to", FORMATS[to], "-t", "filter: {episodes: [1, 3, 4]}")
    assert result.status == 0 and "warning" not in result.err
    assert_holds(tmp_path / "out", [runs(LENGTHS)[e] for e in (1, 3, 4)])
    assert set(packets_in(tmp_path / "out")) <= set(packets_in(source))
    assert read_json(tmp_path / "out/meta/info.json")["codebase_version"] == to


@pytest.mark.parametrize(("version", "written"), [("v2.0", "v2.1"), ("v2.1", "v2.1"), ("v3.0", "v3.0")])
def test_the_version_stays_and_side_files_come_along(tmp_path, version, written):
    source = write_numbered(tmp_path / "in", [3, 2], version=version)
    (source / "LICENSE").write_text("terms")
    (source / "meta/relative_stats.json").write_text("{}")
    with pytest.warns(refold.RefoldWarning, match="relative_stats.json is left out"):
        refold.rewrite(source, tmp_path / "out", recipe({"filter": {"episodes": [1]}}))
    assert read_json(tmp_path / "out/meta/info.json")["codebase_version"] == written
    assert (tmp_path / "out/LICENSE").read_text() == "terms"
    episode = refold.open(tmp_path / "out")[0]
    assert (episode["task"], episode["task_index"].tolist()) == (["task 1"] * 2, [0, 0])


def test_only_episodes_whose_cut_misses_a_key_frame_are_encoded_again(tmp_path, cli):
    lengths = [50, 20, 30, 50]
    source = write_numbered(tmp_path / "in", lengths, "long", aligned=False)
    result = cli("run", source, tmp_path / "out", "-t", "filter: {episodes: [0, 2, 3]}")
    assert result.err.startswith(f"warning: split 'train', episode 2: '{FRONT}' is encoded again")
    assert_holds(tmp_path / "out", [runs(lengths)[e] for e in (0, 2, 3)])
    before, after = packets_in(source), packets_in(tmp_path / "out")
    assert after[:50] == before[:50] and after[80:] == before[100:]
    np.testing.assert_array_equal(refold.open(tmp_path / "out")[1][FRONT], refold.open(source)[2][FRONT])


@pytest.mark.parametrize("kind", ["av1", "long", "open", "hevc"])
def test_streams_stay_in_step_after_a_merge_a_filter_a_trim_and_a_subsample(tmp_path, cli, kind):
    first = write_numbered(tmp_path / "a", [12, 24, 12], kind, rollovers={FRONT: [1], WRIST: []}, aligned=False)
    second = write_numbered(tmp_path / "b", [9, 14], "h264", "v2.1", {FRONT: [], WRIST: []}, first=500)
    expected = [*runs([12, 24, 12]), *runs([9, 14], 500)]
    assert cli("run", first, second, tmp_path / "merged", "-t", "filter: {episodes: [1..4]}").status == 0
    assert_holds(tmp_path / "merged", expected[1:])
    assert [e["task"][0] for e in refold.open(tmp_path / "merged")] == ["task 1", "task 0", "task 500", "task 501"]
    steps = ["-t", "trim: {start: 3, stop: -1}", "-t", "subsample: {fps: 5}"]
    assert cli("run", tmp_path / "merged", tmp_path / "cut", *steps).status == 0
    assert_holds(tmp_path / "cut", [numbers[3:-1:2] for numbers in expected[1:]])
    assert read_json(tmp_path / "cut/meta/info.json")["fps"] == 5


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc"])
def test_encode_sets_the_codec_and_its_key_frames(tmp_path, codec):
    source = write_numbered(tmp_path / "in", [130, 1])
    steps = [{"resize": {"size": [48, 64]}}, {"encode": {"format": codec, "keyframe_interval": 10, "crf": 20}}]
    refold.rewrite(source, tmp_path / "out", recipe(*steps))
    assert_holds(tmp_path / "out", runs([130, 1]))
    with av.open(str(next((tmp_path / "out").rglob("*.mp4")))) as container:
        stream = container.streams.video[0]
        keys = sorted(round(p.pts * p.time_base * 10) for p in container.demux(stream) if p.size and p.is_keyframe)
        assert (stream.codec.canonical_name, stream.height, stream.width) == (codec, 48, 64)
    assert keys[0] == 0 and max(np.diff(keys)) <= 10 and len(keys) < 40
    details = read_json(tmp_path / "out/meta/info.json")["features"][FRONT]["info"]
    assert (details["video.codec"], details["video.g"], details["video.crf"]) == (codec, 10, 20)


def test_a_higher_quality_is_closer_to_the_source(tmp_path):
    pictures = (
        np.random.default_rng(0).integers(0, 256, (2, 16, 16, 1), np.uint8).repeat(4, 1).repeat(4, 2).repeat(3, 3)
    )
    source = make_dataset([Field(FRONT, "image", "uint8", (64, 64, 3))], [{FRONT: pictures}])
    scores = []
    for quality in (10, 90):
        steps = recipe({"encode": {"format": "h264", "quality": quality}})
        refold.rewrite(source, tmp_path / str(quality), steps, to="lerobot", fps=29.97)
        scores.append(psnr(refold.open(tmp_path / str(quality))[0][FRONT], pictures))
    assert scores[1] > max(40, scores[0] + 10)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-t", "resize: {size: [33, 48]}"], "h264 cannot take 'observation.images.front' at 33x48"),
        (["-t", "resize: {size: [2, 2]}", "-t", "encode: {format: hevc}"], "its encoder refuses that size"),
        (["-t", "resize: {size: [2, 2]}", "-t", "encode: {format: av1}"], "its encoder refuses that size"),
        (["-t", "encode: {format: av1}", "--to", "rlds"], "RLDS holds no video"),
        (["-t", "encode: {format: av1}", "--images"], "--images writes no video"),
        (["-t", "encode: {format: h264, crf: 60}"], "from 0 to 51"),
        (["-t", "encode: {format: png, keyframe_interval: 3}"], "are for video"),
        (["--fps", "5"], "subsample: {fps: 5}"),
        (["--fps", "0"], "frames per second"),
        (["--to", "rlds", "--images"], "no option 'images'"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, cli, flags, message):
    result = cli("run", write_numbered(tmp_path / "in", [2]), tmp_path / "out", *flags)
    assert result.status == 2 and message in result.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("dtype", ["uint16", "float32", "int32"])
def test_depth_is_exact_by_default(tmp_path, dtype):
    depth = np.random.default_rng(0).uniform(0, 60000, (3, 20, 30)).astype(dtype)
    source = make_dataset([Field("observation/depth", "depth", dtype, (20, 30))], [{"observation/depth": depth}])
    refold.rewrite(source, tmp_path / "out", to="lerobot", fps=5)
    (found,) = (refold.open(tmp_path / "out")[0][key] for key in refold.open(tmp_path / "out").schema if "depth" in key)
    assert found.dtype == dtype and found.tobytes() == depth.tobytes()


def test_depth_video_is_made_on_request_and_loses_nothing_more_afterwards(tmp_path):
    key, depth = "observation.depth", np.random.default_rng(0).integers(200, 4000, (5, 64, 64, 1), np.uint16)
    source = make_dataset([Field(key, "depth", "uint16", (64, 64, 1), unit="mm")], [{key: depth}])
    refold.rewrite(source, tmp_path / "video", recipe({"encode": {"keys": key, "format": "hevc"}}), to="lerobot", fps=5)
    stored = refold.open(tmp_path / "video")[0][key]
    assert 0 < np.abs(stored.astype(int) - depth).max() <= 2
    refold.rewrite(tmp_path / "video", tmp_path / "cut", recipe({"trim": {"start": 1}}))
    refold.rewrite(tmp_path / "video", tmp_path / "small", recipe({"resize": {"keys": key, "size": 32}}))
    cut, small = refold.open(tmp_path / "cut"), refold.open(tmp_path / "small")
    assert (cut.schema[key].encoding, small.schema[key].encoding) == ("hevc", "png")
    np.testing.assert_array_equal(cut[0][key], stored[1:])
    np.testing.assert_array_equal(small[0][key], stored[:, 1::2, 1::2])


@pytest.mark.parametrize("to", FORMATS.values())
def test_statistics_are_pooled_over_all_frames(tmp_path, small_tasks, to):
    lengths = [3, 30, 8]
    refold.rewrite(write_numbered(tmp_path / "in", lengths), tmp_path / "first", to=to)
    # The second copy carries the first's statistics of each episode's pixels.
    refold.rewrite(tmp_path / "first", tmp_path / "out", recipe({"filter": {"episodes": [1, 2]}}))
    stats, numbers = read_json(tmp_path / "out/meta/stats.json"), np.arange(3, 41)
    action = np.stack([numbers, np.sin(numbers)], 1).astype(np.float32).astype(float)
    pixels = np.stack([draw(number) for number in numbers]).reshape(-1, 3) / 255
    for key, values, tolerance in (
        ("action", action, 1e-9),
        ("index", numbers[:, None] - 3, 1e-9),
        (FRONT, pixels, 0.02),
    ):
        expected = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
        expected.update({f"q{q:02}": np.quantile(values, q / 100, axis=0) for q in (1, 10, 50, 90, 99)})
        for name in expected.keys() - ({"min", "max"} if key == FRONT else set()):
            np.testing.assert_allclose(np.ravel(stats[key][name]), expected[name], atol=tolerance, err_msg=name)
        assert stats[key]["count"] == [38]
    assert np.shape(stats[FRONT]["q50"]) == (3, 1, 1)
    if to == "lerobot":
        line = pq.read_table(tmp_path / "out/meta/episodes/chunk-000/file-001.parquet").to_pylist()[0]
        np.testing.assert_allclose(line["stats/action/q10"], np.quantile(action[30:], 0.1, axis=0))
    else:
        line = read_lines(tmp_path / "out/meta/episodes_stats.jsonl")[1]
        np.testing.assert_allclose(line["stats"]["action"]["std"], action[30:].std(axis=0))


def spoil(video, how):
    data = video.read_bytes()
    start = data.index(b"mdat") + 4
    size = int.from_bytes(data[start - 8 : start - 4], "big") - 8
    if how == "missing":
        video.unlink()
    elif how == "short":
        write_video(video, range(6, 14))
    elif how == "truncated":
        video.write_bytes(data[: len(data) // 2])
    else:
        junk = bytes(size // 2) if how == "zeroed" else np.random.default_rng(0).bytes(size // 2)
        video.write_bytes(data[: start + size // 2] + junk + data[start + size // 2 * 2 :])


@pytest.mark.parametrize("flags", [["--to", "lerobot"], ["-t", "resize: {size: [32, 48]}"], ["--to", "rlds"]])
@pytest.mark.parametrize(
    ("how", "kind"),
    [("missing", "h264"), ("short", "h264"), ("truncated", "h264"), ("zeroed", "av1"), ("garbled", "long")],
)
def test_a_bad_video_stops_the_run_or_is_skipped_without_a_gap(tmp_path, cli, small_tasks, how, kind, flags):
    source = write_numbered(tmp_path / "in", LENGTHS[:3], kind, "v2.1")
    spoil(source / f"videos/chunk-000/{FRONT}/episode_000001.mp4", how)
    result = cli("run", source, tmp_path / "out", *flags)
    assert result.status == 1 and "episode 1" in result.err and "episode_000001.mp4" in result.err
    with pytest.raises(refold.RefoldError):
        refold.open(tmp_path / "out")
    result = cli("run", source, tmp_path / "out", *flags, "--skip-bad")
    assert result.status == 0 and "1 skipped" in result.out
    if "rlds" in flags:
        assert [number_in(e["observation/front"][0]) for e in refold.open(tmp_path / "out")] == [0, 15]
    else:
        assert_holds(tmp_path / "out", runs(LENGTHS[:3])[::2])


@pytest.mark.parametrize("to", FORMATS.values())
def test_the_bytes_do_not_depend_on_workers_or_on_an_interruption(tmp_path, small_tasks, monkeypatch, to):
    source = write_numbered(tmp_path / "in", [5, 4, 6, 100, 3], rollovers={FRONT: [], WRIST: [2]})
    changes = [{"resize": {"keys": FRONT, "size": 64}}, {"encode": {"keys": FRONT, "format": "av1"}}]
    steps = recipe({"filter": {"episodes": [1], "exclude": True}}, *changes, {"split": {"val": 1, "seed": 1}})
    refold.rewrite(source, tmp_path / "one", steps, 1, to=to)
    refold.rewrite(source, tmp_path / "four", steps, 4, to=to)
    assert contents(tmp_path / "one") == contents(tmp_path / "four")

    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        refold.rewrite(source, tmp_path / "resumed", steps, 1, to=to, progress=interrupt)
    with pytest.raises(refold.DataError, match="unfinished"):
        refold.open(tmp_path / "resumed")
    monkeypatch.setattr("refold.rewriting.task.Survey", None)
    assert refold.rewrite(source, tmp_path / "resumed", steps, 2, to=to).reused == 2
    assert contents(tmp_path / "resumed") == contents(tmp_path / "one")
    monkeypatch.setattr(sink.TaskSink, "add", None)
    assert refold.rewrite(source, tmp_path / "resumed", steps, to=to).reused == 5


def test_finished_tasks_are_redone_when_their_numbers_change(tmp_path, cli, small_tasks):
    source = write_numbered(tmp_path / "in", LENGTHS, version="v2.1")
    video = source / f"videos/chunk-000/{FRONT}/episode_000001.mp4"
    shutil.move(video, tmp_path / "kept.mp4")

    def interrupt(done, total):
        if done == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        refold.rewrite(source, tmp_path / "out", workers=1, to="lerobot", skip_bad=True, progress=interrupt)
    shutil.move(tmp_path / "kept.mp4", video)
    refold.rewrite(source, tmp_path / "out", to="lerobot", skip_bad=True)
    assert_holds(tmp_path / "out", runs(LENGTHS))


def test_overwriting_leaves_nothing_of_the_earlier_output_and_a_refusal_leaves_it_whole(tmp_path, cli):
    source = write_numbered(tmp_path / "in", LENGTHS, version="v2.1")
    assert cli("run", source, tmp_path / "out", "-t", "split: {val: 2}").status == 0
    before = contents(tmp_path / "out")
    broken = shutil.copytree(source, tmp_path / "broken")
    spoil(broken / f"videos/chunk-000/{FRONT}/episode_000001.mp4", "short")
    assert cli("run", broken, tmp_path / "out", "--overwrite").status == 1
    assert contents(tmp_path / "out") == before
    assert cli("run", source, tmp_path / "out", "--to", "lerobot", "--overwrite").status == 0
    assert cli("run", source, tmp_path / "fresh", "--to", "lerobot").status == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_dry_run_writes_nothing(tmp_path, cli):
    result = cli(
        "run", write_numbered(tmp_path / "in", LENGTHS), tmp_path / "out", "-t", "trim: {start: 5}", "--dry-run"
    )
    assert result.status == 0 and "about 3 of 5 kept" in result.out and not (tmp_path / "out").exists()


def test_sound_is_not_dropped_unasked(tmp_path, cli):
    source = write_numbered(tmp_path / "in", [4], version="v2.1")
    video = next(source.rglob("*.mp4"))
    with av.open(str(shutil.move(video, tmp_path / "silent.mp4"))) as silent, av.open(str(video), "w") as container:
        pictures, sound = container.add_stream_from_template(silent.streams.video[0]), container.add_stream("aac", 8000)
        for packet in filter(lambda packet: packet.size, silent.demux()):
            packet.stream = pictures
            container.mux(packet)
        samples = av.AudioFrame.from_ndarray(np.zeros((2, 3200), np.float32), "fltp", "stereo")
        samples.sample_rate = 8000
        container.mux([*sound.encode(samples), *sound.encode()])
    result = cli("run", source, tmp_path / "out")
    assert result.status == 2 and "episode 0: the sound" in result.err and not (tmp_path / "out").exists()
    assert cli("run", source, tmp_path / "out", "--allow-loss").status == 0
    assert numbers_in_video(next((tmp_path / "out").rglob("*.mp4"))) == [0, 1, 2, 3]


def test_gr00t_keeps_its_annotations_and_modality(samples, tmp_path, cli):
    source, old = samples / "data/lerobot/gr00t_sim_v20", "pick the cupcake from the counter and place it in the plate"
    steps = [{"filter": {"episodes": [4]}}, {"trim": {"stop": 6}}, {"set_task": {"replace": {old: "serve it"}}}]
    steps += [{"rename": {"observation.images.ego_view": "observation.images.head"}}]
    steps += [{"slice": {"key": "action", "into": {"action": [7, 13]}}}]
    with pytest.warns(refold.RefoldWarning, match="modality.json loses action.left_arm, action.left_leg"):
        refold.rewrite(source, tmp_path / "out", recipe(*steps))
    tasks = [line["task"] for line in read_lines(tmp_path / "out/meta/tasks.jsonl")]
    row = pq.read_table(tmp_path / "out/data/chunk-000/episode_000000.parquet").to_pylist()[0]
    keys = ("task_index", "annotation.human.action.task_description", "annotation.human.validity")
    assert [tasks[row[key]] for key in keys] == ["serve it", "serve it", "valid"] and len(tasks) == 2
    modality = read_json(tmp_path / "out/meta/modality.json")
    assert modality["video"] == {"ego_view": {"original_key": "observation.images.head"}}
    assert modality["action"] == {"left_hand": {"start": 0, "end": 6}}
    assert modality["state"] == read_json(source / "meta/modality.json")["state"]


def test_merged_annotations_keep_their_texts(samples, tmp_path):
    source = samples / "data/lerobot/gr00t_sim_v20"
    refold.rewrite(source, tmp_path / "one", recipe({"filter": {"episodes": [3]}}, {"set_task": {"text": "salt"}}))
    refold.rewrite([tmp_path / "one", refold.open(source, "train[4:]")], tmp_path / "both")
    both, key = refold.open(tmp_path / "both"), "annotation.human.action.task_description"
    texts = [both.schema[key].class_names(episode[key])[0] for episode in both]
    assert texts == [episode["task"][0] for episode in both] == ["salt", refold.open(source)[4]["task"][0]]


def test_merging_reports_how_the_sources_differ(tmp_path, cli):
    first = write_numbered(tmp_path / "a", [3], rollovers={FRONT: [], WRIST: []})
    second = write_numbered(tmp_path / "b", [4], first=50)
    write_video(next(second.rglob("*.mp4")), range(50, 54), size=(96, 128))
    features = read_json(second / "meta/info.json")["features"]
    edit_info(second, features={**features, "action": {**features["action"], "names": ["wave", "grip"]}})
    result = cli("run", first, second, tmp_path / "out")
    assert result.status == 2 and not (tmp_path / "out").exists()
    for difference in (f"{WRIST}: it is missing from b", "(96, 128, 3) in b", "action: its dimensions are"):
        assert difference in result.err
    steps = ["-t", f"drop: [{WRIST}]", "-t", "resize: {size: [48, 64]}"]
    result = cli("run", first, second, tmp_path / "out", *steps, "--allow-loss")
    assert result.status == 0 and result.err.count("lost:") == 1
    assert_holds(tmp_path / "out", [range(3), range(50, 54)])
    result = cli("run", first, write_numbered(tmp_path / "c", [2], fps=30), tmp_path / "other")
    assert result.status == 2 and "10 fps in a, 30 fps in c" in result.err
    assert "lies inside the source" in cli("run", first, second, second / "out").err
