"""Give a recipe's steps a checkpoint's statistics, in place of fitting them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from refold.errors import UsageError, warn
from refold.storage import PathLike, as_location
from refold.transforms.base import Transform
from refold.transforms.image.to_float import ToFloat
from refold.transforms.options import parse_options
from refold.transforms.vector.delta import Delta
from refold.transforms.vector.fast_tokens import FastTokens
from refold.transforms.vector.normalize import Normalize
from refold.transforms.vector.statistics_files import RELATIVE_ACTION, Entry, read_statistics

_OPENPI_WIDTH = 32
Step = TypeVar("Step", bound=Transform)


def with_statistics(
    steps: Sequence[Transform], path: PathLike, key: str | None, *, is_preset: bool
) -> tuple[Transform, ...]:
    """Every `normalize` that would be fitted takes them. A preset also gives way to what the file says of the robot."""
    if not any(isinstance(step, Normalize) and step.needs_data for step in steps):
        raise UsageError("the recipe has no `normalize` step that lacks statistics. Add one, or leave the file out.")
    found = read_statistics(path, key, "`statistics_key=NAME`, or --statistics-key NAME")
    if "actions" in found:
        found["actions"] = _without_padding(found["actions"])
    is_relative = any(isinstance(step, Delta) for step in steps)
    if (
        RELATIVE_ACTION not in found
        and any(isinstance(step, Normalize) and step.per_step for step in steps)
        and is_preset
    ):
        raise UsageError("it has no statistics of relative actions. For absolute ones, use `gr00t`.", file=path)
    if is_preset and is_relative and "observation.state" in found:
        warn(
            "these are LeRobot's statistics. Its policies predict absolute actions unless `use_relative_actions` was "
            "set, and this preset adds the state to them. If the checkpoint's are absolute, remove `delta` in a copy."
        )
    if is_preset and not is_relative and RELATIVE_ACTION in found:
        warn(
            "the file also has statistics of relative actions, and this preset takes the policy's for absolute. If the "
            "checkpoint's are relative, use `gr00t-eef` for poses, or for joints the optional lines of `gr00t`."
        )
    if is_preset and any(isinstance(step, FastTokens) and step.needs_data for step in steps):
        warn(
            "a checkpoint's ids mean something only to the FAST tokenizer that it was trained with, and this preset "
            "would fit another. Name its folder with `action_tokenizer=`, or `refold presets --action-tokenizer`."
        )
    # GR00T's file says which dimensions are relative. Joints may be, beside the poses.
    relative = found.get(RELATIVE_ACTION, {}).get("mask") if is_preset and is_relative else None
    # A dataset's stats.json describes its cameras too, but only a normalizer's state says what training used.
    sets_cameras = is_preset and as_location(path).name.endswith(".safetensors")
    taken: list[Transform] = []
    for step in steps:
        if isinstance(step, Normalize) and step.needs_data:
            step = _normalize(step, found, is_preset)
            if relative and "action" in step.keys:
                step = _changed(step, mask=[flag == step.per_step for flag in relative], dims=None, skip=None)
            taken.append(step)
        elif isinstance(step, Delta) and relative:
            taken.append(_changed(step, mask=relative, dims=None, skip=None))
        elif isinstance(step, ToFloat) and step.mean and sets_cameras:
            taken.extend(_to_float(step, found))
        else:
            taken.append(step)
    return tuple(taken)


def _changed(step: Step, **options: Any) -> Step:
    return parse_options(type(step), {**step.to_dict()[step.step_name], **options})


def _normalize(step: Normalize, found: Mapping[str, Entry], is_preset: bool) -> Normalize:
    options: dict[str, Any] = {"statistics": found}
    if step.per_step and RELATIVE_ACTION in found:
        options["entries"] = dict.fromkeys(step.keys, RELATIVE_ACTION)
    if is_preset and all("mask" in found.get(key, ()) for key in step.keys):
        options["skip"] = None  # OpenVLA's file says where the grippers are.
    return _changed(step, **options)


def _to_float(step: ToFloat, found: Mapping[str, Entry]) -> Iterator[Transform]:
    cameras = {
        key: {name: np.ravel(entry[name]).tolist() for name in ("mean", "std")}
        for key, entry in found.items()
        if np.shape(entry.get("mean", ())) == np.shape(entry.get("std", ())) == (3, 1, 1)
    }
    first = next(iter(cameras.values()), {})
    if all(own == first for own in cameras.values()):
        yield _changed(step, **first)
    else:
        yield from (_changed(step, keys=[key], **own) for key, own in cameras.items())


def _without_padding(entry: Entry) -> Entry:
    """openpi once fitted after padding with zeros. With no dataset, only those tell how wide an action is."""
    if not all(isinstance(values, list) and len(values) == _OPENPI_WIDTH for values in entry.values()):
        return entry
    width = max((dim + 1 for values in entry.values() for dim, value in enumerate(values) if value), default=None)
    return {name: values[:width] for name, values in entry.items()}
