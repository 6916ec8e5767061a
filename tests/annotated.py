"""Numbered LeRobot datasets with all that lerobot's tools store about frames, made with pyarrow alone."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.numbered import FRONT, WRIST, edit_info, read_json, write_numbered

ROWS, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
LENGTHS = (12, 14, 10)
STAGES = ["reach", "grasp", "lift", "place"]
BOX = [0.25, 0.5, 0.5, 0.75]  # Pixels 24 to 48 of 96 across, and 32 to 48 of 64 down.
DETECTION = {"detections": [{"label": "cup", "bbox_format": "xyxy", "bbox": BOX}]}
SAY = {"type": "function", "function": {"name": "say", "arguments": {"text": "on it"}}}


def stage_of(frame):
    return STAGES[frame // 4]


def row(role, content, style, camera=None, **more):
    return {"role": role, "content": content, "style": style, "camera": camera, "tool_calls": None, **more}


def question(answer, camera=FRONT, style="vqa"):
    text = answer if isinstance(answer, str) else json.dumps(answer)
    return [row("user", "where?", style, camera), row("assistant", text, style, camera)]


def set_columns(file, **columns):
    table = pq.read_table(file)
    table = table.drop_columns([name for name in columns if name in table.column_names])
    for name, values in columns.items():
        table = table.append_column(name, values if isinstance(values, pa.Array) else pa.array(values))
    pq.write_table(table, file)


def declare(folder, dtype, *keys):
    added = {key: {"dtype": dtype, "shape": [1], "names": None} for key in keys}
    edit_info(folder, features={**read_json(folder / "meta/info.json")["features"], **added})


def write_annotated(folder, answer=DETECTION, first=0, cameras=(FRONT, WRIST)):
    """A subtask every four frames. Frame 5 has an interjection, and frames 6 and 7 a question about the front."""
    write_numbered(folder, LENGTHS, rollovers={key: [] for key in cameras}, first=first)
    spoken = [row("user", "faster", "interjection"), row("assistant", None, None, tool_calls=[SAY])]
    persistent, events = [], []
    for length in LENGTHS:
        rows = [row("assistant", stage_of(t), "subtask", timestamp=t / 10) for t in range(0, length, 4)]
        rows += [row("user", text, "task_aug", timestamp=0.0) for text in ("do it", "get it done")]
        persistent += [rows] * length
        events += [{5: spoken, 6: question(answer), 7: question(answer)}.get(t, []) for t in range(length)]
    set_columns(folder / ROWS, language_persistent=persistent, language_events=events)
    declare(folder, "language", "language_persistent", "language_events")
    return folder


def add_ranges(folder):
    """SARM's columns. Each episode has three subtasks, and the last lasts to its end."""
    starts, ends = [[0, 4, 8]] * 3, [[3, 7, length - 1] for length in LENGTHS]
    columns = {"names": [STAGES[:3]] * 3, "start_frames": starts, "end_frames": ends}
    columns.update(start_times=[[0, 0.4, 0.8]] * 3, end_times=[[0.4, 0.8, length / 10] for length in LENGTHS])
    set_columns(folder / EPISODES, **{f"sparse_subtask_{name}": values for name, values in columns.items()})
    (folder / "meta/temporal_proportions_sparse.json").write_text(json.dumps(dict.fromkeys(STAGES[:3], 1 / 3)))
    return folder


def add_scores(folder, name="scores/value.parquet", info="{}"):
    """The score of a frame is its `number`. Every fifth has none."""
    rows = pq.read_table(folder / ROWS, columns=["index", "episode_index", "frame_index", "number"])
    rows = rows.filter(pa.array([number % 5 > 0 for number in rows["number"].to_pylist()]))
    identity = json.dumps({"repo_id": "local/test", "total_episodes": len(LENGTHS), "total_frames": sum(LENGTHS)})
    about = {"format": "lerobot.scores", "schema_version": "1", "dataset": identity, "info": info}
    metadata = {f"lerobot.scores.{key}": value for key, value in about.items()} if "/" in name else None
    (folder / name).parent.mkdir(exist_ok=True)
    pq.write_table(rows.replace_schema_metadata(metadata), folder / name)
    return folder


def read_rows(folder, pattern="data/*/*.parquet"):
    return [row for file in sorted(folder.glob(pattern)) for row in pq.ParquetFile(file).read().to_pylist()]
