"""Put the steps that a checkpoint's data went through before its own, and work out what the robot must provide."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from refold.data.dataset import Dataset
from refold.data.field import Field, Role, describe_shape
from refold.data.history import LINK_FILE, LINK_OWNER, Json
from refold.data.schema import Schema
from refold.errors import RefoldError, UsageError, listing, warn
from refold.recipe.checkpoints.config import Feature
from refold.recipe.checkpoints.folders import read_object
from refold.recipe.checkpoints.processors import ACTION, STATE, Checkpoint
from refold.recipe.history import AppliedStep, History
from refold.recipe.plan import Plan
from refold.recipe.steps import Fit, Sections, list_steps, parse_steps
from refold.storage import PathLike, as_location
from refold.transforms.base import FittedTransform, Transform
from refold.transforms.keys.renaming import Rename
from refold.transforms.ops import Move

CHECKPOINT = "checkpoint"
"""The name of the one source that a checkpoint's recipe is fitted to."""

_ROLES: Mapping[str, Role] = {ACTION: "action", STATE: "state"}
_OF_BASE_MODELS = r"\.(camera\d|empty_camera_\d|\w+_0_rgb)$"
_FILL_IN_CAMERAS = ("smolvla", "pi0", "pi05", "pi0_fast", "pi0fast")


class _TrainingData(NamedTuple):
    history: History
    names: Mapping[str, Any]
    """Every key that the trainer saw, with the names of its dimensions."""
    fps: float | None

    @classmethod
    def of(cls, given: Dataset | PathLike) -> _TrainingData:
        if isinstance(given, Dataset):
            return cls(History.of(given), {key: field.names for key, field in given.schema.items()}, given.schema.fps)
        # Only its metadata is read, so a link will do whose source is not on this machine.
        if str(given).startswith("hf://"):
            from refold.storage.hub.locating import locate

            folder = locate(str(given), "dataset")
        else:
            folder = as_location(given)
        if not (folder / "meta/info.json").exists():
            raise UsageError(f"{folder} has no meta/info.json. Name the folder that was the trainer's --dataset.root.")
        info = read_object(folder / "meta/info.json")
        files = (file for name in (LINK_FILE, "refold.json") if (file := folder / name).exists())
        entries: Sequence[Json] = next((read_object(file).get("history", ()) for file in files), ())
        names = {key: feature.get("names") for key, feature in info.get("features", {}).items()}
        return cls(History(entries, folder.name), names, info.get("fps"))


def with_training_data(checkpoint: Checkpoint, trained_on: Dataset | PathLike | None) -> Sections:
    data = _recorded_data(checkpoint) if trained_on is None else _TrainingData.of(trained_on)
    schema, earlier = _input_of(checkpoint, data), list[Transform]()
    optional = _optional_cameras(checkpoint, data)
    if data and trained_on is not None and (data.history.stages or data.history.steps):
        schema, earlier = _robots_part(data.history, checkpoint)
        _check_fit(checkpoint, _plan(earlier, schema).schema, optional, data.history.name)
        schema = schema.with_fields(field for key, field in _input_of(checkpoint, data).items() if key in optional)
    elif data and trained_on is not None:
        data.history.require_readable()
        _require_keys(checkpoint, [*data.names, *checkpoint.texts], optional, data.history.name)
    if checkpoint.is_relative and not _plan(earlier, schema).schema[ACTION].window:
        # Its statistics are those of chunks, each relative to one state.
        earlier += parse_steps("transforms", [{"window": {"keys": [ACTION], "future": checkpoint.policy.chunk}}])
    steps = (*earlier, *parse_steps("transforms", checkpoint.steps))
    plan = _plan(steps, schema)
    states = {
        step.chain: {"name": step.transform.step_name, "state": step.transform.state}
        for step in plan.listed
        if isinstance(step.transform, FittedTransform) and step.transform.needs_data
    }
    fit = Fit(Schema(schema.portable().values(), data and data.fps), states)
    return Sections({}, (), steps, _targets(plan, checkpoint, optional), {CHECKPOINT: fit})


def _plan(steps: Sequence[Transform], schema: Schema) -> Plan:
    plan = Plan(schema)
    for listed in list_steps({}, (), steps):  # Each step that learns has its state already.
        plan = plan.extended(listed)
    return plan


def _recorded_data(checkpoint: Checkpoint) -> _TrainingData | None:
    """The dataset that train_config.json names, if it is on this machine."""
    data, about = None, {}
    with suppress(RefoldError, OSError, TypeError, AttributeError):
        about = dict(read_object(checkpoint.folder / "train_config.json").get("dataset") or {})
        home = Path(os.environ.get("HF_HOME", "~/.cache/huggingface")) / "lerobot"
        root = str(about.get("root") or Path(os.environ.get("HF_LEROBOT_HOME", home)) / about["repo_id"])
        data = None if "://" in root else _TrainingData.of(root)
    if data:
        done = [step.bound.name for step in data.history.steps if _runs_on_robot(step)]
        done += ["steps that need a plugin"] * data.history.has_gaps
    else:
        done = ["a link"] * str(about.get("repo_id")).startswith(f"{LINK_OWNER}/")
    if done:
        warn(
            f"{checkpoint.folder} was trained on {about.get('root') or about.get('repo_id')}, whose data went through "
            f"{listing(dict.fromkeys(done))}. This recipe does not do that on the robot. Name that folder with "
            "`trained_on=`, or --trained-on."
        )
    return data


def _input_of(checkpoint: Checkpoint, data: _TrainingData | None) -> Schema:
    """What the model's features are before its processors, as a robot has them."""

    def field(key: str, feature: Feature) -> Field:
        own = checkpoint.renamed.get(key, key)
        if feature.type == "VISUAL":
            return Field(own, "image", "uint8", (*feature.shape[1:], 3))
        names = (data and data.names.get(own)) or (checkpoint.policy.action_feature_names if key == ACTION else None)
        names = [name for group in names.values() for name in group] if isinstance(names, dict) else names
        fitting = names if names and feature.shape == (len(names),) else None
        return Field(own, shape=feature.shape, names=fitting, role=_ROLES.get(key))

    texts = (Field(key, "text", "string", role="instruction") for key in sorted(checkpoint.texts))
    return Schema([*(field(key, feature) for key, feature in checkpoint.features.items()), *texts])


def _optional_cameras(checkpoint: Checkpoint, data: _TrainingData | None) -> set[str]:
    """A base model lists all the cameras that it can take, and fills in those that the data lacks."""
    if checkpoint.policy.type not in _FILL_IN_CAMERAS:
        return set()
    cameras = {key for key, feature in checkpoint.features.items() if feature.type == "VISUAL"}
    others = cameras - checkpoint.renamed.keys()
    if data:
        absent = others - data.names.keys()
    else:
        spare = _OF_BASE_MODELS if others != cameras else "empty_camera"
        absent = {key for key in others if re.search(spare, key)}
    return absent if absent != cameras else set()


def _runs_on_robot(step: AppliedStep) -> bool:
    return step.listed.section == "transforms" and any(op.runs_on_robot for op in step.bound.ops)


def _robots_part(history: History, checkpoint: Checkpoint) -> tuple[Schema, list[Transform]]:
    """The data as it was before the first step that a robot must repeat, and the steps from there on."""
    history.require_readable()
    if broken := [step.label for step in history.steps if not step.is_intact and _runs_on_robot(step)]:
        raise UsageError(
            f"{listing(broken)} holds for only a part of {history.name}, after a merge or an inversion, so no one "
            "recipe leads there from the robot. Train on a dataset that one recipe has made."
        )
    if checkpoint.policy.chunk > 1 and (label := history.per_frame_deltas().get(ACTION)):
        raise UsageError(
            f"in {history.name}, {label} made each frame's action relative to its own state, and this policy predicts "
            f"chunks of {checkpoint.policy.chunk}, whose later states are not known. Train it on a link whose recipe "
            "has `window` before `delta`."
        )
    start: Schema | None = None
    steps: list[Transform] = []
    for number, stage in enumerate(history.stages):
        own = [step for step in history.steps if step.stage == number]
        for step in own:
            if start is None and _runs_on_robot(step):
                start = step.bound.before
            steps += _repeated(step) if start is not None else ()
        if renamed := stage.rewrite.renamed:
            start = stage.plan.schema if start is None else start
            present = _plan(steps, start).schema
            steps += [Rename(keys=names)] if (names := {k: v for k, v in renamed.items() if k in present}) else []
    if start is None:
        start = history.stages[-1].plan.schema if history.stages else Schema()
    return start, steps


def _repeated(step: AppliedStep) -> Iterator[Transform]:
    """A later rewrite's repairs are the recordings' own affair, unless the steps after them need their keys."""
    bound = step.bound
    before, after = ({key: field.shape for key, field in own.items()} for own in (bound.before, bound.after))
    if _runs_on_robot(step) or before != after or any(isinstance(op, Move) for op in bound.ops):
        yield step.listed.transform


def _require_keys(checkpoint: Checkpoint, present: Sequence[str], optional: set[str], name: str) -> None:
    if missing := [key for key in _input_of(checkpoint, None) if key not in present and key not in optional]:
        raise UsageError(
            f"its model reads {listing(missing)}, and {name} gives {listing(present)}. "
            "Name the dataset or the link that it was trained on."
        )


def _check_fit(checkpoint: Checkpoint, given: Schema, optional: set[str], name: str) -> None:
    _require_keys(checkpoint, list(given), optional, name)
    for key, field in _input_of(checkpoint, None).items():
        if key in given and field.is_numeric and (given[key].shape or (1,)) != field.shape:
            told = (
                f"its model takes {key!r} as {describe_shape(field.shape)}, and {name} gives {given[key].describe()}."
            )
            if not field.is_picture:
                raise UsageError(f"{told} Name the dataset or the link that it was trained on.")
            if checkpoint.policy.type not in _FILL_IN_CAMERAS:  # Those resize, and keep their base model's sizes.
                warn(f"{told} Is that the data that it was trained on?")


def _targets(plan: Plan, checkpoint: Checkpoint, optional: set[str]) -> tuple[str, ...]:
    """The inputs that some step names, but that the model does not need from the robot."""
    # The trainer lists every observation and action of its dataset, but these policies read only the usual ones.
    usual = (key for key, feature in checkpoint.features.items() if feature.type in ("VISUAL", "ENV") or key == STATE)
    read = {*usual, *checkpoint.texts} - optional
    needed = {source for key in read for source in (plan.lineage[key].inputs if key in plan.lineage else [key])}
    needed -= {field.key for field in plan.input.with_role("action")} | {ACTION}
    named = {source for lineage in plan.lineage.values() for source in lineage.inputs}
    return tuple(key for key in plan.input if key in named | {ACTION} and key not in needed)
