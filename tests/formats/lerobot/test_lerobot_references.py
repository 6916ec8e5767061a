"""What refers to a frame, a task or a camera stays true of it."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refold
from refold.formats.lerobot.writer import LeRobotWriter
from tests.annotated import (
    BOX,
    DETECTION,
    EPISODES,
    LENGTHS,
    ROWS,
    SAY,
    STAGES,
    add_ranges,
    add_scores,
    declare,
    read_rows,
    row,
    set_columns,
    stage_of,
    write_annotated,
)
from tests.numbered import FRONT, WRIST, edit_info, read_json, write_numbered, write_video
from tests.support import contents, recipe, write_rlds

FRAME_OF = [t for length in LENGTHS for t in range(length)]
CUTS = {
    "trim": ["trim: {start: 3}"],
    "past a subtask": ["trim: {start: 5, stop: -3}"],
    "subsample": ["subsample: {every: 3}"],
    "all": ["filter: {episodes: [1, 2]}", "trim: {start: 1}", "subsample: {every: 5}"],
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return add_scores(add_ranges(write_annotated(tmp_path_factory.mktemp("annotated") / "source")))


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


@pytest.fixture
def run(cli, tmp_path):
    """Returns the output and the warnings."""

    def run(source, *steps, more=(), status=0, name="out"):
        sources = source if isinstance(source, list) else [source]
        result = cli("run", *sources, tmp_path / name, *(part for step in steps for part in ("-t", step)), *more)
        assert result.status == status, result.err
        return tmp_path / name, " ".join(result.err.split())

    return run


def active(frame, style="subtask", role=None):
    rows = [r for r in frame["language_persistent"] if r["style"] == style and role in (None, r["role"])]
    started = [r for r in rows if np.float32(r["timestamp"]) <= np.float32(frame["timestamp"])]
    (latest,) = (r for r in started if r["timestamp"] == max(other["timestamp"] for other in started))
    return latest["content"]


def answers(folder):
    events = (event for frame in read_rows(folder) for event in frame["language_events"])
    return [json.loads(e["content"]) for e in events if e["style"] == "vqa" and e["role"] == "assistant"]


def assert_scores_hold(folder, name="scores/value.parquet", is_scored=lambda number: True):
    keys = ("index", "episode_index", "frame_index", "number")
    frames = [{key: frame[key] for key in keys} for frame in read_rows(folder)]
    assert read_rows(folder, name) == [f for f in frames if f["number"] % 100 % 5 and is_scored(f["number"])]


@pytest.mark.parametrize("cut", CUTS)
def test_every_frame_keeps_its_subtask_and_its_score(original, run, cut):
    output, said = run(original, *CUTS[cut])
    frames, episodes = read_rows(output), read_rows(output, "meta/episodes/*/*.parquet")
    for frame in frames:
        was, episode = FRAME_OF[frame["number"]], episodes[frame["episode_index"]]
        assert active(frame) == stage_of(was)
        assert sum(r["style"] == "task_aug" for r in frame["language_persistent"]) == 2
        ranges = zip(*(episode[f"sparse_subtask_{n}"] for n in ("names", "start_frames", "end_frames")), strict=True)
        assert [name for name, start, end in ranges if start <= frame["frame_index"] <= end] == [stage_of(min(was, 8))]
    assert_scores_hold(output)
    scores = pq.ParquetFile(output / "scores/value.parquet")
    identity = json.loads(scores.schema_arrow.metadata[b"lerobot.scores.dataset"])
    assert identity == {"repo_id": "local/test", "total_episodes": len(episodes), "total_frames": len(frames)}
    assert scores.num_row_groups == len({r["episode_index"] for r in read_rows(output, "scores/*")})
    assert "unchanged" not in said


def test_a_plain_copy_changes_no_annotation_and_says_nothing(source, run):
    (source / "meta/notes.json").write_text("{}")
    edit_info(source, operator="ada")
    output, said = run(source)
    for key in ("language_persistent", "language_events"):
        assert [frame[key] for frame in read_rows(output)] == [frame[key] for frame in read_rows(source)]
    for name in ("scores/value.parquet", "meta/temporal_proportions_sparse.json", "meta/notes.json"):
        assert contents(output)[name] == contents(source)[name]
    assert read_json(output / "meta/info.json")["operator"] == "ada" and "warning" not in said


def test_subtasks_follow_recorded_times_that_are_written_anew(source, run):
    late = [t / 10 + 0.02 for t in FRAME_OF]
    rows = [[{**r, "timestamp": r["timestamp"] + 0.02} for r in f["language_persistent"]] for f in read_rows(source)]
    set_columns(source / ROWS, timestamp=pa.array(late, pa.float32()), language_persistent=rows)
    assert [active(frame) for frame in read_rows(run(source)[0])] == [stage_of(t) for t in FRAME_OF]


def test_annotations_of_two_speakers_keep_their_order(source, run):
    plans = [row("user", "mine", "plan", timestamp=0.0), row("assistant", "yours", "plan", timestamp=0.1)]
    set_columns(source / ROWS, language_persistent=[plans] * len(FRAME_OF))
    first = read_rows(run(source, "trim: {start: 4}")[0])[0]
    assert (active(first, "plan"), active(first, "plan", "user")) == ("yours", "mine")


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="this pyarrow has no JSON type")
def test_tool_calls_stay_json(source, run):
    def kind(call):
        return pa.list_(pa.struct([("role", pa.string()), ("style", pa.string()), ("tool_calls", pa.list_(call))]))

    said = [{"role": "assistant", "style": None, "tool_calls": [json.dumps(SAY)]}]
    events = pa.array([said * (t == 5) for t in FRAME_OF], kind(pa.string())).cast(kind(pa.json_()))
    set_columns(source / ROWS, language_events=events)
    output, _ = run(source, "trim: {start: 4, stop: 7}")
    assert [frame["language_events"] for frame in read_rows(output)] == [[], said, []] * 3


def test_speech_on_a_skipped_frame_moves_on_and_a_question_about_its_picture_goes(original, run):
    output, said = run(original, "subsample: {every: 2}")
    events = [frame["language_events"] for frame in read_rows(output)[:6]]
    assert [[e["style"] for e in own] for own in events] == [[], [], [], ["vqa", "vqa", "interjection", None], [], []]
    assert events[3][3]["tool_calls"] == [SAY]
    assert "move to the next frame" in said and "skipped frames' pictures are left out" in said


def test_rephrasings_go_only_where_the_task_changes(original, run):
    output, said = run(original, "set_task: {replace: {task 1: wave}}")
    for frame in read_rows(output):
        assert any(r["style"] == "task_aug" for r in frame["language_persistent"]) == (frame["episode_index"] != 1)
        assert active(frame) == stage_of(frame["frame_index"])
    assert "episode 1: 'language_persistent': the rephrasings" in said


@pytest.mark.parametrize(
    ("step", "camera"),
    [
        (f"rename: {{{FRONT}: {WRIST}, {WRIST}: {FRONT}}}", WRIST),
        (f"rename: {{{FRONT}: top/left}}", "observation.images.top.left"),
        (f"copy: {{{FRONT}: observation.images.again}}", FRONT),
        (f"drop: {{keys: [{WRIST}]}}", FRONT),
        (f"drop: {{keys: [{FRONT}]}}", None),
        (f"select: {{keys: [{WRIST}, task, 'language_*']}}", None),
    ],
)
def test_annotations_follow_their_camera(original, run, step, camera):
    output, said = run(original, step)
    frames = read_rows(output)
    assert [e["camera"] for e in frames[6]["language_events"]] == [camera] * 2 * bool(camera)
    assert len(frames[5]["language_events"]) == 2
    assert camera in read_json(output / "meta/info.json")["features"] if camera else "with that camera" in said


def boxed(*box, form="xyxy"):
    return {"detections": [{"label": "cup", "bbox_format": form, "bbox": list(box)}]}


LETTERBOX = "resize: {size: [48, 48], fit: pad}"  # Half the size, below a margin of 8.
GEOMETRY = [
    ([LETTERBOX], DETECTION, boxed(0.25, 0.5, 0.5, 0.666667)),
    ([LETTERBOX], boxed(24, 32, 48, 48), boxed(12, 24, 24, 32)),
    ([LETTERBOX], boxed(0.25, 0.5, 0.25, 0.25, form="xywh"), boxed(0.25, 0.5, 0.25, 0.166667, form="xywh")),
    ([LETTERBOX], {"label": "tip", "point": [0.5, 0.0]}, {"label": "tip", "point": [0.5, 0.166667]}),
    ([LETTERBOX], {"label": "cup", "count": 2}, {"label": "cup", "count": 2}),
    (["resize: {size: [32, 32]}"], DETECTION, DETECTION),
    ([f"flip: {{keys: [{WRIST}]}}"], DETECTION, DETECTION),
    (["flip"], DETECTION, boxed(0.5, 0.5, 0.75, 0.75)),
    (["flip"], {"subject": "cup", "relation": "left_of"}, {"subject": "cup", "relation": "right_of"}),
    (["flip"], [[0.1, 0.2], [0.3, 0.4]], [[0.9, 0.2], [0.7, 0.4]]),
    (["rotate: {degrees: 90}"], DETECTION, boxed(0.5, 0.5, 0.75, 0.75)),
    (["crop: {box: [32, 0, 96, 64]}", "trim: {start: 1}", "flip"], DETECTION, boxed(0.75, 0.5, 1, 0.75)),
    (["crop: {box: [48, 0, 96, 64]}"], DETECTION, None),
    (["crop: {box: [48, 0, 96, 64]}"], {"point": [0.25, 0.5]}, None),
]


def with_answer(source, answer):
    text = answer if isinstance(answer, str) else json.dumps(answer)
    events = [frame["language_events"] for frame in read_rows(source)]
    for own in (own for own in events if own and own[0]["style"] == "vqa"):
        own[1]["content"] = text
    set_columns(source / ROWS, language_events=events)
    return source


@pytest.mark.parametrize(("steps", "before", "after"), GEOMETRY)
def test_positions_move_with_the_pixels(source, run, steps, before, after):
    output, said = run(with_answer(source, before), "filter: {episodes: [0]}", *steps, more=["--images"])
    assert answers(output) == [after] * 2 * bool(after)
    assert after or ("no longer in view" in said and not read_rows(output)[6]["language_events"])


@pytest.mark.parametrize("answer", ["a cup [124, 25, 176, 113]", boxed(250, 500, 500, 750), {"at": {"x": 1, "y": 2}}])
def test_positions_in_an_unknown_form_stop_the_run(source, run, answer):
    with_answer(source, answer)
    assert "'language_events': the positions on" in run(source, "flip", status=2)[1]
    assert answers(run(source, "flip", more=["--allow-loss", "--images"])[0]) == []


def test_invert_brings_boxes_and_cameras_back(original, run, cli, tmp_path):
    output, _ = run(original, LETTERBOX, f"rename: {{{FRONT}: observation.images.top}}", more=["--images"])
    assert cli("invert", output, tmp_path / "back").status == 0
    np.testing.assert_allclose([a["detections"][0]["bbox"] for a in answers(tmp_path / "back")], [BOX] * 6, atol=1e-5)
    assert read_rows(tmp_path / "back")[6]["language_events"][0]["camera"] == FRONT
    assert_scores_hold(tmp_path / "back")


def test_times_and_proportions_of_subtasks(source, run):
    set_columns(source / EPISODES, dense_subtask_start_times=[[0, 1]] * 3, subtask_end_frames=[[3], None, [3, 9]])
    set_columns(source / EPISODES, subtask_start_times=[[0], [0, 1], [1]])
    output, _ = run(source, "trim: {start: 2, stop: 10}")
    episodes = read_rows(output, "meta/episodes/*/*.parquet")
    assert episodes[0]["sparse_subtask_start_times"] == [0, 0.2, 0.6]
    assert episodes[0]["sparse_subtask_end_times"] == [0.2, 0.6, 0.8]
    assert episodes[0]["dense_subtask_start_times"] == [0, 0.8]
    for name, expected in (("end_frames", [[1], None, [1, 7]]), ("start_times", [[0], [0, 0.8], [0.8]])):
        uneven = [episode[f"subtask_{name}"] for episode in episodes]
        assert [json.loads(own) if isinstance(own, str) else own for own in uneven] == expected
    proportions = read_json(output / "meta/temporal_proportions_sparse.json")
    assert list(proportions) == STAGES[:3] and list(proportions.values()) == pytest.approx([0.25, 0.5, 0.25])


@pytest.mark.parametrize("to", ["lerobot-v2.1", "rlds"])
def test_ranges_follow_into_other_formats(original, run, to):
    output, said = run(original, "drop: {keys: ['language_*', 'observation.*']}", "trim: {start: 3}", more=["--to", to])
    assert refold.open(output)[0]["episode/sparse_subtask_start_frames"].tolist() == [0, 1, 5]
    if to == "rlds":
        assert "scores/value.parquet of source: left out" in said
    else:
        assert_scores_hold(output)


def test_scores_follow_into_splits_and_back(source, run):
    add_scores(source, "sarm_progress.parquet")
    output, _ = run(source, "split: {val: 0.34, seed: 0}")
    again, _ = run(output, "trim: {start: 1}", name="again")
    chosen, _ = run(source, more=["--split", "train[1:]"], name="chosen")
    for folder in (output / "train", output / "val", again / "train", again / "val", chosen):
        assert_scores_hold(folder)
        assert_scores_hold(folder, "sarm_progress.parquet")


def test_scores_that_were_stale_already_are_not_made_to_look_right(source, run):
    indices = [r["index"] + (r["episode_index"] == 1) for r in read_rows(source, "scores/*")]
    set_columns(source / "scores/value.parquet", index=indices)
    output, said = run(source, "trim: {start: 1}")
    assert {r["episode_index"] for r in read_rows(output, "scores/*")} == {0, 2} and "did not line up" in said


def test_a_merge_unites_scores_subtasks_and_tools(source, run, tmp_path):
    other = add_scores(add_scores(add_ranges(write_annotated(tmp_path / "other", first=100))), "scores/own.parquet")
    for folder, names in ((source, ["reach", "grasp"]), (other, ["wipe", "reach"])):
        set_columns(folder / ROWS, subtask_index=[t % 3 - 1 for t in FRAME_OF])
        declare(folder, "int64", "subtask_index")
        pq.write_table(pa.table({"subtask_index": [0, 1], "subtask": names}), folder / "meta/subtasks.parquet")
        edit_info(folder, tools=[{"name": "say"}, {"name": names[0]}])
    output, _ = run([source, other])
    assert_scores_hold(output)
    assert_scores_hold(output, "scores/own.parquet", lambda number: number >= 100)
    texts = {r["subtask_index"]: r["subtask"] for r in read_rows(output, "meta/subtasks.parquet")}
    expected = [[None, *names][t % 3] for names in (["reach", "grasp"], ["wipe", "reach"]) for t in FRAME_OF]
    assert [texts.get(frame["subtask_index"]) for frame in read_rows(output)] == expected and len(texts) == 3
    assert [tool["name"] for tool in read_json(output / "meta/info.json")["tools"]] == ["say", "reach", "wipe"]

    add_scores(other, info='{"model":"another"}')
    assert "scores/value.parquet of other" in run([source, other], status=2, name="refused")[1]


@pytest.mark.parametrize("rows", [[], [row("user", "stop", "interjection")]], ids=["none", "no camera or tool"])
def test_a_merge_takes_annotations_whose_types_were_inferred_differently(source, run, tmp_path, rows):
    other = add_ranges(write_annotated(tmp_path / "other", first=100))
    set_columns(source / ROWS, language_events=[rows] * len(FRAME_OF))
    merged, _ = run([source, other], "trim: {start: 1}")
    assert answers(merged) == answers(run(merged, "trim: {start: 1}", name="again")[0]) == [DETECTION] * 6
    assert pq.read_table(merged / "data")["language_events"][0].as_py() == rows


@pytest.mark.parametrize("steps", [[], ["trim: {start: 1}"]])
def test_a_source_without_annotations_merges_with_one_that_has_them(tmp_path, run, steps):
    bare = write_numbered(tmp_path / "bare", LENGTHS, first=100)
    output, _ = run([bare, write_annotated(tmp_path / "annotated", cameras=[FRONT])], *steps)
    for frame in pq.read_table(output / "data").to_pylist():
        if frame["number"] < 100:
            assert active(frame) == stage_of(FRAME_OF[frame["number"]])
        else:
            assert frame["language_persistent"] == frame["language_events"] == []
    assert answers(output) == [DETECTION] * 6


def test_boxes_follow_the_map_of_their_own_source_in_a_merge(original, run):
    square, _ = run(original, "crop: {box: [0, 0, 64, 64]}", more=["--images"], name="square")
    wide, _ = run(original, more=["--images"], name="wide")
    output, _ = run([wide, square], LETTERBOX)
    assert answers(output) == [boxed(0.25, 0.5, 0.5, 0.666667)] * 6 + [boxed(0.375, 0.5, 0.75, 0.75)] * 6


def test_an_interrupted_run_resumes_to_the_same_bytes(original, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    steps = recipe({"trim": {"start": 3}}, {"drop": {"keys": [FRONT, WRIST]}})
    refold.rewrite(original, tmp_path / "whole", steps)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LeRobotWriter, "finish", stop)
        refold.rewrite(original, tmp_path / "resumed", steps)
    assert refold.rewrite(original, tmp_path / "resumed", steps).reused == len(LENGTHS)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


def test_what_is_unknown_is_named_when_it_may_be_stale(tmp_path, run):
    source = write_numbered(tmp_path / "source", LENGTHS)
    for name in ("LICENSE", "meta/keyframes.json"):
        (source / name).write_text("{}")
    edit_info(source, best_episode=2)
    set_columns(source / EPISODES, grasp_at=[3, 4, 5], success=[True] * 3)
    set_columns(source / ROWS, contact=[{"since": 3}] * len(FRAME_OF), coarse_task_index=[1] * len(FRAME_OF))
    declare(source, "int64", "coarse_task_index")
    declare(source, "struct", "contact")
    _, said = run(source, "trim: {start: 2}")
    assert all(name in said for name in ("meta/keyframes.json", "'best_episode'", "episode/grasp_at", "contact"))
    assert "coarse_task_index" in said and "LICENSE" not in said and "success" not in said
    assert "grasp_at" not in run(source, "filter: {episodes: [1]}", name="filtered")[1]


def test_side_files_of_rlds_are_named(tmp_path, run):
    source = write_rlds(tmp_path / "source")
    for name in ("keyframes.json", "norm_stats.json"):
        (source / name).write_text("{}")
    output, said = run(source, "trim: {start: 1}")
    assert "keyframes.json: copied unchanged" in said and "norm_stats.json is left out" in said
    assert not (output / "norm_stats.json").exists()
    assert "keyframes" not in run(source, name="copy")[1]


def test_annotations_follow_when_the_reader_drops_rows_that_have_no_frame(source, run):
    times = [t for t in range(sum(LENGTHS)) if t not in (1, 2, 3)]
    write_video(source / f"videos/{FRONT}/chunk-000/file-000.mp4", times, times=times)
    output, _ = run(source, more=["--read", "missing_frames=drop"])
    frames = read_rows(output)
    assert len(frames) < sum(LENGTHS)
    assert [active(frame) for frame in frames] == [stage_of(FRAME_OF[frame["number"]]) for frame in frames]
    starts = read_rows(output, "meta/episodes/*/*.parquet")[0]["sparse_subtask_start_frames"]
    assert [frames[start]["number"] for start in starts] == [0, 4, 8]
    assert_scores_hold(output)
