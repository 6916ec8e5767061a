"""A dataset that is damaged in any one way gives the right data, or a message that names the place."""

import os
import random
import re
import shutil
from itertools import combinations

import pyarrow.parquet as pq
import pytest

import refold
from tests.formats.lerobot.damage import cut, read_all, set_cell, sound, write_recording
from tests.numbered import edit_info, read_json, read_lines

LENGTHS = {"uneven": [4, 7, 3, 5, 9, 6], "even": [4] * 6}
TRIALS = int(os.environ.get("REFOLD_DAMAGE_TRIALS", "60"))


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


def other_values(value, column):
    """Near misses, and what other rows have."""
    if isinstance(value, list):
        return [None, [], ["another task"]]
    if isinstance(value, str):
        return [None, ""]
    near = [value + 1, value - 1, value * 3] if isinstance(value, int) else [value + 0.1, value - 0.1, value + 9]
    return [other for other in dict.fromkeys([None, *near, *column]) if other != value]


def damages_of_files(folder):
    """Each as the files that it touches, what it is, and a function of a copy's folder that does it."""
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*") if path.is_file())
    for name in names:
        stem, _, ending = name.rpartition(".")
        yield [name], "missing", lambda copy, name=name: (copy / name).unlink()
        for double in (f"{stem} copy.{ending}", re.sub(r"\d\.(\w+)$", r"9.\1", name)):
            if double != name and re.match("data|videos|meta/episodes/", name):
                yield [double], "doubled", lambda copy, a=name, b=double: shutil.copy(copy / a, copy / b)
        for share in (0, 0.2, 0.4, 0.6, 0.8, 0.99):
            size = int((folder / name).stat().st_size * share)
            yield [name], f"cut to {size}", lambda copy, name=name, size=size: cut(copy / name, size)
    for a, b in combinations((name for name in names if not name.startswith("meta")), 2):
        if (folder / a).parent == (folder / b).parent:
            yield [a, b], "swapped", lambda copy, a=a, b=b: swap(copy / a, copy / b)
            yield [a, b], "overwritten", lambda copy, a=a, b=b: shutil.copy(copy / a, copy / b)


def damages_of_cells(folder):
    for path in sorted([*folder.glob("meta/**/*.parquet"), *folder.glob("meta/*.jsonl")]):
        name = str(path.relative_to(folder))
        lines = read_lines(path) if path.suffix == ".jsonl" else pq.read_table(path).to_pylist()
        for row, line in enumerate(lines):
            for column, value in line.items():
                for other in other_values(value, [own[column] for own in lines]):
                    cell = row, column, other
                    yield [name], f"cell {cell}", lambda copy, name=name, cell=cell: set_cell(copy / name, *cell)
    for key in ("fps", "total_episodes", "total_frames"):
        for other in other_values(read_json(folder / "meta/info.json")[key], [0, "many"]):
            yield ["meta/info.json"], f"{key} {other}", lambda copy, cell={key: other}: edit_info(copy, **cell)


def cannot_be_known(lengths, names, how):
    """Nothing in a video says whose it is, so one with the right number of frames passes for the right one."""
    return lengths == "even" and how in ("swapped", "overwritten") and names[0].endswith(".mp4")


@pytest.mark.parametrize("kind", [damages_of_files, damages_of_cells], ids=["files", "cells"])
@pytest.mark.parametrize(("version", "lengths"), [("v3.0", "uneven"), ("v3.0", "even"), ("v2.1", "uneven")])
@pytest.mark.slow
def test_every_outcome_is_the_right_data_or_names_the_place(tmp_path, version, lengths, kind):
    source = write_recording(tmp_path / "source", LENGTHS[lengths], version, data_cuts=[3, 5], video_cuts=[2, 4])
    right, failures = sound(LENGTHS[lengths]), []
    damages = [each for each in kind(source) if not cannot_be_known(lengths, *each[:2])]
    for trial, (names, how, damage) in enumerate(random.Random(0).sample(damages, min(TRIALS, len(damages)))):
        copy = shutil.copytree(source, tmp_path / str(trial))
        damage(copy)
        try:
            _, episodes, said = read_all(copy)
        except refold.DataError as error:
            if not any(name in str(error) for name in names):
                failures.append((names, how, str(error)))
            continue
        errors = [episode for episode in episodes if isinstance(episode, Exception)]
        given = [episode for episode in episodes if episode not in errors]
        is_named = any(name in said for name in names) or re.search(r"episode \d", said)
        if (
            any(episode not in right for episode in given)
            or any("episode" not in error.place or "file" not in error.place for error in errors)
            or (not errors and given != right and not is_named)
            or (how == "doubled" and not (given == right and names[0] in said))
        ):
            failures.append((names, how, said, [episode for episode in episodes if episode not in right]))
    assert not failures, "\n".join(map(str, failures))
