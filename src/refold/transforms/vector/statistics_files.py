"""Statistics in the files of OpenVLA, openpi, GR00T and LeRobot."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from refold.data.field import Role
from refold.data.schema import Schema
from refold.errors import DataError, UsageError, listing, located, require, suggest, warn
from refold.statistics import Moments
from refold.storage import Location, PathLike, as_location
from refold.utils import limits

Entry = Mapping[str, Any]
"""The statistics of one field, such as `mean` or `q01`, each a list with a number for every dimension."""
LAYOUTS = ("openvla", "openpi", "lerobot")
RELATIVE_ACTION = "relative_action"
"""GR00T's entry for the action after `delta`, with a row for each step. Its `mask` says what is relative."""

_STATISTIC = re.compile(r"min|max|mean|std|mask|count|q[\d.]+")
_OCTO_NAMES = {"p01": "q01", "p99": "q99"}
_FILE_NAMES: Mapping[Role | None, tuple[str, ...]] = {
    "action": ("action", "actions"),
    "state": ("observation/state", "observation.state", "state", "observation/proprio", "proprio"),
}
_NAMES_BY_LAYOUT = {
    "openvla": {"action": "action", "state": "proprio"},
    "openpi": {"action": "actions", "state": "state"},
    "lerobot": {"action": "action", "state": "observation.state"},
}


def _role_in_files(key: str) -> Role | None:
    return next((role for role, names in _FILE_NAMES.items() if key in names), None)


def usual_names(key: str, role: Role | None = None) -> list[str]:
    """What a file may call the field `key`, best first. Give a `role` only if no other field has it."""
    return [key, key.replace("/", "."), *_FILE_NAMES.get(role or _role_in_files(key), ())]


def read_statistics(path: PathLike | Location, dataset: str | None, how: str = "`dataset: NAME`") -> dict[str, Entry]:
    """The entries of a file in any of the layouts. `dataset` chooses among several sets, and users say it by `how`."""
    file = as_location(path)
    info = file.info()
    if info is None or file.is_folder():
        raise UsageError(f"no statistics file at {file}. A relative path starts at the working folder.")
    with located(file=file):
        if info.size > limits.METADATA_BYTES:
            raise DataError(f"it is past the limit of {limits.METADATA_BYTES >> 20} MiB.")
        read = {"jsonl": _merged_episodes, "safetensors": _tensors}.get(file.name.rpartition(".")[2])
        return entries_of(read(file) if read else file.read_json(), dataset, how)


def entries_of(data: Any, dataset: str | None, how: str = "`dataset: NAME`") -> dict[str, Entry]:
    data = data.get("norm_stats", data) if isinstance(data, Mapping) else {}
    sets = {name: found for name, inner in _items(data) if (found := _entries(inner) or _groups(inner))}
    if sets and dataset is None and len(sets) > 1:
        raise UsageError(f"it has statistics of {listing(sets)}. Say which with {how}.")
    if dataset is not None and dataset not in sets:
        raise UsageError(f"it has no dataset {dataset!r}. {suggest(dataset, sets) if sets else 'Remove the option.'}")
    chosen = sets[dataset or next(iter(sets))] if sets else _entries(data)
    entries = _joined(chosen) if isinstance(chosen, _Groups) else chosen
    if not entries:
        raise UsageError(
            "it holds no statistics. Give OpenVLA's dataset_statistics.json, openpi's norm_stats.json, "
            "GR00T's statistics.json, LeRobot's stats.json or normalizer_processor.safetensors, "
            "or a mapping such as {action: {mean: [...], std: [...]}}."
        )
    return entries


def _items(data: Any) -> list[tuple[str, Any]]:
    return [(str(name), value) for name, value in data.items()] if isinstance(data, Mapping) else []


def _entries(data: Any) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for key, given in _items(data):
        named = {_OCTO_NAMES.get(name, name): value for name, value in _items(given) if value is not None}
        entry = {name: v for name, v in named.items() if _STATISTIC.fullmatch(name) and not isinstance(v, Mapping)}
        if entry:
            entries[key] = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in entry.items()}
    return entries


class _Groups(NamedTuple):
    """One embodiment of GR00T, which has an entry for each group of joints, in the model's order."""

    state: dict[str, Entry]
    action: dict[str, Entry]
    relative_action: dict[str, Entry]


def _groups(data: Any) -> _Groups | None:
    given = dict(_items(data))
    given = dict(_items(given.get("statistics", given)))  # Older releases' metadata.json.
    groups = _Groups(*(_entries(given.get(name)) for name in _Groups._fields))
    return groups if groups.action else None


def _joined(groups: _Groups) -> dict[str, Entry]:
    def join(entries: list[Entry]) -> Entry:
        joined = {}
        for name in (name for name in entries[0] if name != "count" and all(name in entry for entry in entries)):
            runs = [np.array(entry[name], np.float64, ndmin=1) for entry in entries]
            steps = np.broadcast_shapes(*(run.shape[:-1] for run in runs))
            joined[name] = np.concatenate([np.broadcast_to(r, (*steps, r.shape[-1])) for r in runs], -1).tolist()
        return joined

    try:
        joined = {
            name: join([*own.values()]) for name, own in (("state", groups.state), ("action", groups.action)) if own
        }
        if relative := groups.relative_action:
            mask = [name in relative for name, entry in groups.action.items() for _ in np.ravel(entry["min"])]
            entries = [relative.get(name, entry) for name, entry in groups.action.items()]
            joined[RELATIVE_ACTION] = {**join(entries), "mask": mask}
        return joined
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"the statistics of its groups cannot be joined ({error!r}). Restore the file.") from None


def _tensors(file: Location) -> dict[str, Entry]:
    """The state of LeRobot's normalizer, whose tensors are called FEATURE.STATISTIC."""
    library = require("safetensors", "lerobot")
    try:
        tensors = require("safetensors.numpy", "lerobot").load(file.read())
    except (library.SafetensorError, KeyError) as error:
        raise DataError(f"this is not the state of LeRobot's normalizer ({error}). Restore the file.") from None
    entries: dict[str, Any] = {}
    for name, values in sorted(tensors.items()):
        key, _, statistic = name.rpartition(".")
        entries.setdefault(key, {})[statistic] = values
    return entries


def _merged_episodes(file: Location) -> dict[str, Entry]:
    """LeRobot 2.1 keeps only each episode's statistics. Quantiles cannot be pooled from those."""

    def moments(entry: Entry) -> Moments:
        low, high, mean, std = (np.array(entry[name], np.float64) for name in ("min", "max", "mean", "std"))
        return Moments(np.array(entry["count"][0]), low, high, mean, std**2 * entry["count"][0])

    try:
        episodes = [json.loads(line)["stats"] for line in file.read().splitlines() if line.strip()]
        merged = {key: functools.reduce(Moments.merge, (moments(e[key]) for e in episodes)) for key in episodes[0]}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(f"this is not LeRobot's episodes_stats.jsonl ({error!r}). Restore the file.") from None
    return {key: {"min": m.min, "max": m.max, "mean": m.mean, "std": m.std, "count": m.n} for key, m in merged.items()}


def laid_out(
    entries: Mapping[str, Entry], schema: Schema, layout: str, dataset: str, episodes: int | None
) -> dict[str, Any]:
    """The JSON of a file in one of the layouts, from entries by field."""
    if layout not in LAYOUTS:
        raise UsageError(f"statistics have no format {layout!r}. {suggest(layout, LAYOUTS)}")
    roles = {key: _role_in_files(key) for key in entries}
    for role in _FILE_NAMES:
        if role and role not in roles.values() and len(fields := schema.with_role(role)) == 1:
            roles[fields[0].key] = role
    needed = ("mean", "std", "min", "max", "q01", "q99")[: {"openpi": 2, "lerobot": 4, "openvla": 6}[layout]]
    named: dict[str, Entry] = {}
    for key, entry in entries.items():
        name = _NAMES_BY_LAYOUT[layout].get(roles[key] or "", key)
        name = name.replace("/", ".") if layout == "lerobot" else name
        if name in named:
            raise UsageError(f"{layout} calls both {key!r} and another field {name!r}. Rename one of them.")
        if missing := [statistic for statistic in needed if statistic not in entry]:
            raise UsageError(f"{layout} needs {listing(missing)} of {key!r}. Fit it, with `method: quantile`.")
        if layout != "openvla" and not all(entry.get("mask", ())):
            note = "Its file has no place for that, so the code that reads it must leave them too."
            warn(f"some dimensions of {key!r} are left as they are, which {layout} does not do. {note}")
        named[name] = {statistic: np.asarray(value).tolist() for statistic, value in entry.items()}
    if layout == "openpi":
        kept = ("mean", "std", "q01", "q99")
        return {"norm_stats": {name: {s: entry.get(s) for s in kept} for name, entry in named.items()}}
    if layout == "lerobot":
        return {
            name: {s: np.atleast_1d(value).tolist() for s, value in entry.items() if s != "mask"}
            for name, entry in named.items()
        }
    frames = next((int(np.max(entry["count"])) for entry in named.values() if "count" in entry), None)
    counts = {name: n for name, n in (("num_transitions", frames), ("num_trajectories", episodes)) if n is not None}
    return {dataset: {name: {s: entry[s] for s in (*needed, "mask")} for name, entry in named.items()} | counts}
