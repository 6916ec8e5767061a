"""Numbered datasets laid out as lerobot's recorder leaves them, and ways to damage them."""

import warnings

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

import refold
from tests.numbered import FRONT, draw, edit_info, number_in, read_json, read_lines, write_lines, write_numbered

TABLE = "meta/episodes/chunk-000/file-000.parquet"
LINES = "meta/episodes.jsonl"


def data_file(number):
    return f"data/chunk-000/file-{number:03}.parquet"


def video_file(number):
    return f"videos/{FRONT}/chunk-000/file-{number:03}.mp4"


def write_recording(folder, lengths, version="v3.0", data_cuts=(), video_cuts=(), **parquet_options):
    """In v3.0 each episode is a row group, and the cuts are the episodes that start a new file."""
    write_numbered(folder, lengths, version=version, rollovers={FRONT: list(video_cuts)})
    if version == "v3.0":
        declared = [key for key in read_json(folder / "meta/info.json")["features"] if key != FRONT]
        rows, bounds = pq.read_table(folder / data_file(0)).select(declared), [0, *data_cuts, len(lengths)]
        for file in range(len(bounds) - 1):
            with pq.ParquetWriter(folder / data_file(file), rows.schema, **parquet_options) as writer:
                for episode in range(bounds[file], bounds[file + 1]):
                    writer.write_table(rows.filter(pc.field("episode_index") == episode))
        files = [sum(cut <= episode for cut in data_cuts) for episode in range(len(lengths))]
        edit_list(folder / TABLE, lambda lines: [{**e, "data/file_index": files[e["episode_index"]]} for e in lines])
    return folder


def edit_list(path, change):
    """`change` takes the rows of a Parquet or JSONL file as dicts, and returns the new ones."""
    if path.suffix == ".jsonl":
        write_lines(path, change(read_lines(path)))
    else:
        table = pq.read_table(path)
        pq.write_table(pa.Table.from_pylist(change(table.to_pylist()), metadata=table.schema.metadata), path)


def set_cell(path, row, column, value):
    edit_list(path, lambda lines: [{**line, column: value} if n == row else line for n, line in enumerate(lines)])


def list_only(folder, lengths, count):
    """As if the metadata had last been written after `count` episodes."""
    edit_list(folder / (TABLE if (folder / TABLE).exists() else LINES), lambda lines: lines[:count])
    edit_info(folder, total_episodes=count, total_frames=sum(lengths[:count]), splits={"train": f"0:{count}"})


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def remove_footer(path):
    cut(path, -8 - pq.read_metadata(path).serialized_size)


def write_stills(folder, episode, numbers, joint="-"):
    own = folder / f"images/{FRONT}/episode{joint}{episode:06}"
    own.mkdir(parents=True)
    for frame, number in enumerate(numbers):
        Image.fromarray(draw(number)).save(own / f"frame{joint}{frame:06}.png")


def contents(episode):
    """Its rows' numbers, the numbers that its frames show, and its tasks."""
    return episode["number"].tolist(), [number_in(picture) for picture in episode[FRONT]], set(episode["task"])


def read_all(folder, **options):
    """The dataset, the contents or the error of each episode, and the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset, episodes = refold.open(folder, **options), []
        for position in range(len(dataset)):
            try:
                episodes.append(contents(dataset[position]))
            except refold.DataError as error:
                episodes.append(error)
    return dataset, episodes, " ".join(str(warning.message) for warning in caught)


def sound(lengths):
    """What `read_all` gives for an undamaged dataset."""
    starts = [sum(lengths[:episode]) for episode in range(len(lengths))]
    numbers = [list(range(start, start + length)) for start, length in zip(starts, lengths, strict=True)]
    return [(own, own, {f"task {episode % 2}"}) for episode, own in enumerate(numbers)]
