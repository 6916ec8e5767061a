"""Work out the fields from the arrays and attributes of some episodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from refold.data.field import EPISODE_PREFIX, Field, Role
from refold.data.kinds import attach_cameras, attach_rows
from refold.data.parts import COMPONENTS, VectorPart
from refold.data.schema import Schema
from refold.errors import DataError, listing, located, warn
from refold.formats.hdf5.layouts import Layout
from refold.formats.recorded.arrays import Row, StoredArray, common_field, field_of
from refold.utils import limits

FINAL = f"{EPISODE_PREFIX}final/"
"""Before the key of an array's one row after the last action."""
_CLOCKS = ("actions", "action")


class Contents(NamedTuple):
    """Of one episode."""

    arrays: Mapping[str, StoredArray]
    """By their paths within it."""
    values: Mapping[str, StoredArray]
    """Its attributes, and what it shares with the other episodes of its file."""
    length: int


def count_frames(arrays: Mapping[str, StoredArray]) -> int:
    """The actions' rows, or else those of most arrays. Some may have one more."""
    lengths = {path: array.shape[0] for path, array in arrays.items() if array.shape}
    if not lengths:
        raise DataError("it holds no array with a row for each frame. Remove it, or pass --skip-bad.")
    of_actions = [n for path, n in lengths.items() if path.partition("/")[0] in _CLOCKS]
    counts = Counter(of_actions or [n for n in lengths.values() if n > 1] or lengths.values())
    length = max(counts, key=lambda n: (counts[n] + counts[n + 1], counts[n], n))
    if length > limits.EPISODE_FRAMES:
        raise DataError(f"it has {length:,} frames, which is past the limit of {limits.EPISODE_FRAMES:,}.")
    return length


class Source(NamedTuple):
    """Where a field's values lie."""

    path: str
    form: Literal["frames", "final", "whole", "value"]
    axes: int | None = None
    """An array may have other axes in other episodes, as a placeholder has, and is then another field."""


def matches(key: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(key, glob) for glob in globs)


def survey(episodes: Sequence[Contents], layout: Layout) -> tuple[dict[str, Field], dict[str, Source]]:
    sizes: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for episode in episodes:
        for path, array in episode.arrays.items():
            sizes.setdefault((path, len(array.shape)), []).append(((*array.shape, -1)[0], episode.length))
    sources: dict[str, Source] = {}
    odd = []
    for (path, axes), own in sizes.items():
        varies = matches(path, layout.by_scene) and _widths_differ(episodes, Source(path, "whole", axes))
        is_listed = varies or matches(path, layout.not_per_frame)
        if path not in sources and not is_listed and _is_per_frame(own):
            sources[path] = Source(path, "frames", axes)
            if any(rows == length + 1 for rows, length in own):
                sources[FINAL + path] = Source(path, "final", axes)
        else:
            key = EPISODE_PREFIX + path
            sources[f"{key}_{axes}d" if key in sources else key] = Source(path, "whole", axes)
            odd += [path] * (not is_listed and any(rows > max(1, length // 2) for rows, length in own))
    if odd:
        warn(f"{listing(odd)}: not one row for each frame, so each is kept whole, as {EPISODE_PREFIX}{odd[0]}.")
    for name in dict.fromkeys(name for episode in episodes for name in episode.values):
        is_taken = EPISODE_PREFIX + name in sources
        sources[f"{EPISODE_PREFIX}{'attributes/' * is_taken}{name}"] = Source(name, "value")
    return {key: common_field(_fields(key, source, episodes)) for key, source in sources.items()}, sources


def _widths_differ(episodes: Sequence[Contents], source: Source) -> bool:
    return len({array.shape[1:] for episode in episodes if (array := array_of(episode, source))}) > 1


def _is_per_frame(sizes: Sequence[tuple[int, int]]) -> bool:
    """Takes the rows and the frames of each episode. If most agree, an episode where they do not has a fault."""
    is_fixed = len({rows for rows, _ in sizes}) == 1 and len({length for _, length in sizes}) > 1
    return not is_fixed and 2 * sum(rows - length in (0, 1) for rows, length in sizes) >= len(sizes)


def array_of(episode: Contents, source: Source) -> StoredArray | None:
    if source.form == "value":
        return episode.values.get(source.path)
    array = episode.arrays.get(source.path)
    if array is None or len(array.shape) != source.axes:
        return None
    if source.form == "final":
        return Row(array, episode.length) if array.shape[0] == episode.length + 1 else None
    return array


def _fields(key: str, source: Source, episodes: Sequence[Contents]) -> Iterator[Field]:
    arrays = [array for episode in episodes if (array := array_of(episode, source))]
    with located(field=key):
        # One without rows cannot show what its bytes are.
        for array in [array for array in arrays if 0 not in array.shape] or arrays:
            yield field_of(key, array, per_frame=source.form == "frames" and bool(array.shape))


def with_meanings(fields: Mapping[str, Field], layout: Layout, fps: float | None) -> Schema:
    schema = attach_rows(attach_cameras(Schema((_meant(field, layout) for field in fields.values()), fps)))
    # Later observations and earlier actions have the keys of a state and an action, but are neither.
    plain = [key for key in schema if key.startswith(("next_obs/", FINAL)) or key == "obs/actions"]
    guessed = schema.without(plain).with_guessed_roles()
    none: list[Role] = [role for role, globs in layout.roles.items() if not globs]
    return schema.with_fields(field for field in guessed.values() if field.role not in none)


def _meant(field: Field, layout: Layout) -> Field:
    key, width = field.key.removeprefix(FINAL), (field.shape[-1:] or (0,))[0] or 0
    if field.kind == "depth" and field.encoding != "jpeg":
        return field.replace(unit=layout.depth_unit)
    if field.kind != "array" or not field.is_numeric:
        return field
    form = next((form for glob, form in layout.rotations.items() if fnmatchcase(key, glob)), None)
    if form and width == (size := len(COMPONENTS[form])):
        field = field.replace(parts=[VectorPart("rotation", (0, size), rotation=form)])
    elif form and width >= size + 3 and (width == size + 3 or key.startswith("env_states/")):
        field = field.replace(parts=[VectorPart("pose", (0, size + 3), pose=form)])
    return field.replace(role=next((role for role, globs in layout.roles.items() if matches(field.key, globs)), None))
