"""What a recorder leaves when it is killed, and lists of episodes that disagree with the files."""

import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import refold
from tests.formats.lerobot.damage import (
    LINES,
    TABLE,
    contents,
    cut,
    data_file,
    edit_list,
    list_only,
    read_all,
    remove_footer,
    set_cell,
    sound,
    video_file,
    write_recording,
    write_stills,
)
from tests.numbered import FRONT, assert_holds, edit_info, read_json, runs, write_numbered, write_video

LENGTHS = [4, 6, 3, 5]
RIGHT = sound(LENGTHS)


def lost(dataset):
    left_out = dataset.reader.left_out
    return sum(each.episodes for each in left_out), sum(each.frames for each in left_out)


@pytest.mark.parametrize(
    ("data_cuts", "options"),
    [([], {}), ([2], {}), ([], {"compression": "zstd", "data_page_version": "2.0"})],
    ids=["by info.json", "by a sibling", "other pages"],
)
def test_a_recording_that_was_never_finalised_is_whole_in_a_copy(tmp_path, data_cuts, options):
    source = write_recording(tmp_path / "in", LENGTHS, data_cuts=data_cuts, video_cuts=[3], **options)
    remove_footer(source / data_file(len(data_cuts)))
    shutil.rmtree(source / "meta/episodes")
    write_stills(source, 4, [18, 19])
    dataset, episodes, said = read_all(source)
    assert episodes == RIGHT and contents(pickle.loads(pickle.dumps(dataset))[3]) == RIGHT[3]
    assert "has no footer" in said and f"left out: images/{FRONT}/episode-000004/" in said
    refold.rewrite(dataset, tmp_path / "out")
    assert_holds(tmp_path / "out", runs(LENGTHS))
    assert read_all(tmp_path / "out")[2] == ""


@pytest.mark.parametrize("name", ["synth_image_v30", "synth_multicam_depth_v30", "synth_image_depth_v30"])
def test_lerobots_own_files_are_read_without_their_footers(samples, tmp_path, name):
    original = samples / "data/lerobot" / name
    source = shutil.copytree(original, tmp_path / "in", copy_function=shutil.copyfile)
    remove_footer(source / data_file(0))
    remove_footer(source / TABLE)
    rescued, whole = refold.open(source), refold.open(original)
    assert list(rescued.schema) == list(whole.schema)
    for ours, theirs in zip(rescued, whole, strict=True):
        np.testing.assert_equal({key: ours[key] for key in ours}, {key: theirs[key] for key in theirs})


@pytest.mark.parametrize("has_table", [False, True])
def test_a_file_that_is_cut_gives_its_whole_episodes_and_counts_the_rest(tmp_path, has_table):
    source = write_recording(tmp_path, LENGTHS)
    cut(source / data_file(0), pq.read_metadata(source / data_file(0)).row_group(2).column(3).data_page_offset)
    if not has_table:
        remove_footer(source / TABLE)
    dataset, episodes, _ = read_all(source)
    assert episodes[:2] == RIGHT[:2]
    assert ["its rows are missing" in str(error) for error in episodes[2:]] == [True, True] * has_table
    assert lost(dataset) == ((0, 0) if has_table else (2, 8))


def test_an_episode_that_a_cut_divides_is_not_taken_for_whole(tmp_path):
    source = write_recording(tmp_path, LENGTHS)
    file = source / data_file(0)
    pq.write_table(pq.read_table(file), file, row_group_size=12)
    cut(file, pq.read_metadata(file).row_group(1).column(1).data_page_offset)
    assert "cut short after 2 of its 3 rows" in str(read_all(source)[1][2])
    (source / TABLE).unlink()
    dataset, episodes, said = read_all(source)
    assert episodes == RIGHT[:2] and "episode 2 in" in said and lost(dataset) == (2, 8)


def test_pages_are_not_read_by_a_schema_that_does_not_fit_them(tmp_path):
    source = write_numbered(tmp_path, LENGTHS)  # Its columns are not in the order of info.json.
    remove_footer(source / data_file(0))
    with pytest.raises(refold.DataError, match=r"file-000\.parquet: the Parquet file is corrupt"):
        refold.open(source)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_the_episode_that_was_being_listed_is_read(tmp_path, version):
    source = write_recording(tmp_path, LENGTHS, version)
    list_only(source, LENGTHS, 3)
    edit_info(source, splits={"train": "0:2", "val": "2:3"})
    dataset, episodes, said = read_all(source)
    assert sorted(episodes) == RIGHT and dataset.splits == {"train": 3, "val": 1} and "episode 3" in said
    assert lost(read_all(source, unlisted="skip")[0]) == (1, 5)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("listed", [[0, 1], [0, 3], [2, 3]])
def test_episodes_that_were_taken_off_the_list_are_named_and_read_on_request(tmp_path, version, listed):
    source = write_recording(tmp_path, LENGTHS, version)
    edit_list(source / (TABLE if version == "v3.0" else LINES), lambda lines: [lines[n] for n in listed])
    frames = sum(LENGTHS[n] for n in listed)
    edit_info(source, total_episodes=2, total_frames=frames)
    dataset, episodes, said = read_all(source)
    assert episodes == [RIGHT[n] for n in listed] and lost(dataset) == (2, 18 - frames)
    assert "--read unlisted=read" in said and read_all(source, unlisted="read")[1] == RIGHT


def test_the_episodes_of_a_lost_table_are_read(tmp_path):
    source = write_recording(tmp_path, LENGTHS, video_cuts=[3])
    edit_list(source / TABLE, lambda lines: lines[2:])
    (source / TABLE).rename(source / TABLE.replace("file-000", "file-001"))
    _, episodes, said = read_all(source)
    assert episodes == RIGHT and f"{TABLE} is missing" in said


def test_a_last_line_that_is_cut_costs_no_episode(tmp_path):
    source = write_recording(tmp_path, LENGTHS, "v2.1")
    cut(source / LINES, -20)
    _, episodes, said = read_all(source)
    assert episodes == RIGHT and "line 4 of meta/episodes.jsonl is cut short" in said


@pytest.mark.parametrize("left", ["pictures", "a temporary video", "nothing"])
def test_an_episode_whose_video_was_not_added_yet(tmp_path, left):
    source = write_recording(tmp_path / "in", LENGTHS)
    write_video(source / video_file(0), range(13), keys=[4, 10])
    list_only(source, LENGTHS, 3)
    if left == "pictures":
        write_stills(source, 3, range(13, 18))
    elif left == "a temporary video":
        write_video(source / f"tmpa1b2c3/{FRONT}_003.mp4", range(13, 18))
    dataset = refold.open(source)
    assert lost(dataset) == ((1, 5) if left == "nothing" else (0, 0))
    refold.rewrite(dataset, tmp_path / "out")
    assert_holds(tmp_path / "out", runs(LENGTHS[:3] if left == "nothing" else LENGTHS))


@pytest.mark.parametrize("waiting", [[2], [0, 1, 2]], ids=["one episode", "all"])
def test_depth_that_was_never_encoded(samples, tmp_path, waiting):
    original, key = samples / "data/lerobot/synth_multicam_depth_v30", "observation.images.depth"
    source = shutil.copytree(original, tmp_path / "in", copy_function=shutil.copyfile)
    depths = [episode[key] for episode in refold.open(original)]
    for episode in waiting:
        set_cell(source / TABLE, episode, f"videos/{key}/file_index", None)
        (source / f"images/{key}/episode-{episode:06}").mkdir(parents=True)
        for frame, depth in enumerate(depths[episode][..., 0]):
            stored = np.float32(depth / 1000) if len(waiting) == 1 else depth
            Image.fromarray(stored).save(source / f"images/{key}/episode-{episode:06}/frame-{frame:06}.tiff")
    if len(waiting) == 3:
        shutil.rmtree(source / "videos" / key)
    refold.rewrite(source, tmp_path / "out")
    for episode, depth in zip(refold.open(tmp_path / "out"), depths, strict=True):
        np.testing.assert_array_equal(episode[key], depth)


def test_pictures_stand_in_for_a_video_that_has_no_index(tmp_path):
    source = write_recording(tmp_path, LENGTHS, "v2.1")
    video = source / f"videos/chunk-000/{FRONT}/episode_000003.mp4"
    cut(video, video.read_bytes().index(b"moov") - 4)
    write_stills(source, 3, range(13, 18), "_")
    assert read_all(source)[1] == RIGHT


@pytest.mark.parametrize("fault", ["a frame is missing", "a file is missing"])
def test_frames_are_not_dealt_out_unless_they_come_out_even(tmp_path, fault):
    source = write_recording(tmp_path, [4] * 4, video_cuts=[1, 3])
    (source / TABLE).unlink()
    (source / video_file(1)).unlink()
    if fault == "a frame is missing":
        write_video(source / video_file(1), [4, 6, 7, 8, 9, 10, 11])
    dataset, episodes, _ = read_all(source)
    assert episodes == sound([4]) and lost(dataset) == (3, 12)


@pytest.mark.parametrize("numbers", [[0, 0, 0, 1], [0, 1, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]])
def test_stale_video_numbers_are_overruled_by_counting(tmp_path, numbers):
    source = write_recording(tmp_path, [4] * 4, video_cuts=[2])
    for row, number in enumerate(numbers):
        set_cell(source / TABLE, row, f"videos/{FRONT}/file_index", number)
    _, episodes, said = read_all(source)
    assert episodes == sound([4] * 4) and "names the wrong video" in said


@pytest.mark.parametrize("count", [4, 70], ids=["few files", "many files"])
def test_a_column_that_only_some_files_have(tmp_path, count):
    source = write_numbered(tmp_path, [1] * count, rollovers={FRONT: []}, version="v3.0")
    rows = pq.read_table(source / data_file(0))
    pq.write_table(rows[:1], source / data_file(0))
    pq.write_table(rows[1:2].append_column("middle", pa.array([2.5])), source / data_file(1))
    pq.write_table(rows[2:].append_column("last", pa.array([1.5] * (count - 2))), source / data_file(2))
    edit_list(source / TABLE, lambda lines: [{**e, "data/file_index": min(e["episode_index"], 2)} for e in lines])
    dataset, _, said = read_all(source)
    assert [list(dataset[n]["last"]) for n in (0, 2)] == [[None], [1.5]]
    assert list(dataset[1]["middle"]) == [2.5] if count == 4 else "left out: the column 'middle'" in said


def test_a_copy_keeps_columns_that_only_later_files_have(tmp_path):
    source = write_recording(tmp_path / "in", [1, 2], "v2.1")
    file, events = source / "data/chunk-000/episode_000001.parquet", [[{"at": 0.5}], []]
    rows = pq.read_table(file).append_column("force", pa.array([1.5, 2.5]))
    pq.write_table(rows.append_column("language_events", pa.array(events)), file)
    refold.rewrite(source, tmp_path / "out", to="lerobot")
    written = pq.read_table(tmp_path / "out" / data_file(0)).to_pydict()
    assert (written["force"], written["language_events"]) == ([None, 1.5, 2.5], [None, *events])


def test_swapped_data_files_of_v2_are_told_by_their_rows(tmp_path):
    source = write_recording(tmp_path, LENGTHS[:2], "v2.1")
    first, second = sorted(source.glob("data/*/*"))
    rows = first.read_bytes()
    shutil.copy(second, first)
    assert "holds the rows of episode 1" in str(read_all(source)[1][0])
    second.write_bytes(rows)
    _, episodes, said = read_all(source)
    assert episodes == RIGHT[:2] and "are swapped" in said


@pytest.mark.parametrize(
    "tasks",
    [[(0, None), (1, "task 1")], [(0, " "), (1, "task 1")], [(0, "open"), (0, "task 0"), (1, "task 1")], [], None],
    ids=["null", "blank", "doubled", "none", "no file"],
)
def test_the_list_of_episodes_settles_a_task_that_the_table_does_not(tmp_path, tasks):
    source = write_recording(tmp_path, LENGTHS[:2], "v2.1")
    edit_list(source / "meta/tasks.jsonl", lambda _: [{"task_index": n, "task": text} for n, text in tasks or ()])
    if tasks is None:
        (source / "meta/tasks.jsonl").unlink()
    _, episodes, said = read_all(source)
    assert episodes == RIGHT[:2] and "meta/tasks.jsonl" in said
    if tasks != [(0, " "), (1, "task 1")]:
        set_cell(source / LINES, 0, "tasks", [])
        assert "Fix meta/tasks.jsonl" in str(read_all(source)[1][0])


def test_a_listed_task_that_no_row_has_is_named(tmp_path):
    source = write_recording(tmp_path, LENGTHS[:2])
    set_cell(source / TABLE, 1, "tasks", ["open the jar"])
    assert "lists the task 'open the jar', but its rows have 'task 1'" in read_all(source)[2]


def test_a_page_with_a_wrong_checksum_is_refused(tmp_path):
    source = write_recording(tmp_path, LENGTHS, data_cuts=[3], compression="none", write_page_checksum=True)
    data = bytearray((source / data_file(1)).read_bytes())
    data[data.index(np.float32(np.sin(15)).tobytes())] ^= 1
    (source / data_file(1)).write_bytes(data)
    *episodes, error = read_all(source)[1]
    assert episodes == RIGHT[:3] and error.cause == "checksum" and "file-001.parquet" in str(error)


@pytest.mark.parametrize("name", [data_file(0), TABLE, "meta/tasks.parquet"])
def test_no_damaged_byte_ends_in_a_traceback(tmp_path, name):
    source = write_recording(tmp_path, [2], compression="none")
    data, rng, refused = (source / name).read_bytes(), np.random.default_rng(0), 0
    for position in rng.integers(len(data), size=25).tolist():
        (source / name).write_bytes(data[:position] + bytes([rng.choice([0, 1, 255])]) + data[position + 1 :])
        try:
            _, episodes, said = read_all(source)
        except refold.RefoldError as error:
            episodes, said = [], str(error)
        refused += episodes != sound([2]) or bool(said)
    assert refused


@pytest.mark.parametrize("stated", [1e12, 1e-9, True, None, [10], float("nan")])
def test_an_odd_frame_rate_is_refused_by_name(tmp_path, stated):
    (tmp_path / "meta").mkdir()
    (tmp_path / "meta/info.json").write_text('{"codebase_version": "v3.0"}')
    edit_info(tmp_path, fps=stated)
    with pytest.raises(refold.DataError, match=r"info\.json.*Set `fps`"):
        refold.open(tmp_path)


def test_counts_may_be_written_as_text_or_with_a_point(tmp_path):
    features = read_json(write_recording(tmp_path, LENGTHS) / "meta/info.json")["features"]
    features["action"]["shape"] = [2.0]
    edit_info(tmp_path, total_episodes="4", total_frames=18.0, chunks_size="1000", features=features)
    assert read_all(tmp_path)[1:] == (RIGHT, "")


def test_a_frame_rate_may_be_text_and_is_compared_with_the_rows(tmp_path):
    edit_info(write_recording(tmp_path, LENGTHS), fps="30")
    dataset, episodes, said = read_all(tmp_path)
    assert dataset.schema.fps == 30 and episodes == RIGHT and "0.1 seconds apart" in said
