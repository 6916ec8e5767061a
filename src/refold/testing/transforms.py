"""The contract of a transform, and made-up data to try one on."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import Field, mask_key, shape_fits
from refold.data.schema import Schema
from refold.errors import redirect_warnings
from refold.formats.memory import MemoryReader
from refold.formats.rlds.convert import RldsConventions
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.transforms.across_frames import AcrossFrames
from refold.transforms.base import Transform

_CAMERA = "observation/image"
_FIELDS = (
    Field(_CAMERA, "image", "uint8", (24, 32, 3), "png"),
    Field("observation/depth", "depth", "uint16", (24, 32, 1), "png", camera=_CAMERA, unit="mm"),
    Field("observation/intrinsics", "intrinsics", shape=(3, 3), camera=_CAMERA),
    Field("observation/state", shape=(7,)),
    Field("action", shape=(7,)),
    Field("language_instruction", "text", "string"),
    Field("reward"),
    Field("episode/success", dtype="bool"),
)
_EPISODES_CHECKED = 3
_FRAMES_CHECKED = 4


def make_dataset(
    fields: Iterable[Field] = _FIELDS,
    episodes: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
    seed: int = 0,
) -> Dataset:
    """A dataset in memory, by default of a camera with depth, a state, an action and an instruction.

    `episodes` is a list, or lists by split. Each maps a key to its values, frames first. Without it there are
    three episodes of random values.
    """
    schema, rng = Schema(fields), np.random.default_rng(seed)
    if episodes is None:
        episodes = [{key: _random(field, length, rng) for key, field in schema.items()} for length in (5, 3, 4)]
    splits = episodes if isinstance(episodes, Mapping) else {"train": episodes}
    return Dataset(_MadeUp("made_up", schema.with_guessed_roles(), splits))


class _AsSpelt(RldsConventions):
    """Made-up keys are read as RLDS's are, and no field is added to them."""

    needs_flags = False


class _MadeUp(MemoryReader):
    """A test states its fields in full, and may want wrong values, so they are neither renamed nor checked."""

    conventions = _AsSpelt()

    def _values(self, given: Any) -> tuple[Mapping[str, Any], int]:
        if isinstance(given, Episode):
            return given.columns, len(given)
        return given, next((len(given[key]) for key, field in self.schema.items() if not field.per_episode), 0)


def _random(field: Field, length: int, rng: np.random.Generator) -> Any:
    def element() -> Any:
        shape = [int(rng.integers(5, 9)) if side is None else side for side in field.shape]
        if field.dtype == "string":
            return rng.choice(["task: Pick up the cup", "open the drawer", "Stop."], shape).tolist()
        if field.kind == "boxes":
            return np.sort(rng.uniform(0, 24, (*shape[:-1], 2, 2)), axis=-2).reshape(shape).astype(field.dtype)
        if field.dtype == "bool":
            return np.asarray(rng.random(shape) < 0.8)
        values = rng.normal(size=shape) if field.dtype.startswith("float") else rng.integers(0, 128, shape)
        return np.asarray(values, field.dtype)

    return element() if field.per_episode else [element() for _ in range(length)]


def check_transform(
    step: Transform | Mapping[str, Any] | str, dataset: Dataset | None = None, *, after: Sequence[Any] = ()
) -> None:
    """Raise AssertionError unless the step keeps the contract on the first episodes of `dataset`.

    The output is what the plan says; inputs are not edited; a whole episode, single frames, `apply` and
    `apply_batch` agree; a saved recipe does the same; a seed fixes what is random; the inverse meets its bound.
    `after` lists steps that make its input, such as a `window`.
    """
    dataset = make_dataset() if dataset is None else dataset
    with redirect_warnings():
        if after:
            earlier = Recipe.from_dict(after).fit(dataset).plan(dataset.schema)
            made = map(earlier.run, islice(dataset, _EPISODES_CHECKED))
            dataset = Dataset(_MadeUp("made_up", earlier.schema, {"train": list(filter(None, made))}))
        recipe = Recipe.from_dict([step]).fit(dataset)
        reloaded = Recipe.from_dict(json.loads(json.dumps(recipe.to_dict())))
        require(reloaded == recipe, "the recipe is another after saving and loading")
        plan = recipe.plan(dataset.schema)
        for index in range(min(len(dataset), _EPISODES_CHECKED)):
            source = dataset[index]
            frames = [source.frame(t) for t in range(min(len(source), _FRAMES_CHECKED))]
            output = plan.run(source)
            if output is not None:
                check_episode(output)
            if output is not None and not any(isinstance(op, AcrossFrames) for op in plan.steps[0].ops):
                _check_serving(recipe, reloaded, plan, frames, output if len(output) == len(source) else None)
            for t, frame in enumerate(frames):
                require_same(source.frame(t), frame, "the step edited the dataset's")


def check_episode(episode: Episode) -> None:
    columns = {key: episode[key] for key in episode}
    for t in range(min(len(episode), _FRAMES_CHECKED)):
        frame = episode.frame(t)
        whole = {key: column if episode.schema[key].per_episode else column[t] for key, column in columns.items()}
        require_same(frame, whole, "a single frame and the whole episode differ in")
        for key, field in episode.schema.items():
            if field.is_numeric and frame[key] is not None and not isinstance(frame[key], list):
                found = f"{frame[key].dtype} {frame[key].shape}"
                fits = frame[key].dtype == field.dtype and shape_fits(frame[key].shape, field.window + field.shape)
                require(fits, f"{key!r} is {found}, but the schema says {field.describe()}")


def _check_serving(
    recipe: Recipe, reloaded: Recipe, plan: Plan, frames: Sequence[dict[str, Any]], episode: Episode | None
) -> None:
    given = copy.deepcopy(frames)
    batch, _ = recipe.apply_batch(given)
    for t, frame in enumerate(given):
        outputs, trace = recipe.apply(frame)
        require_same(reloaded.apply(frame)[0], outputs, "the saved and loaded recipe differs in")
        drawn = [each.apply(frame, training=True, seed=t)[0] for each in (recipe, reloaded)]
        require_same(drawn[0], drawn[1], "one seed gave two results for")
        if episode is not None:
            require_same(episode.frame(t), outputs, "the dataset and `apply` differ in")
        if plan.steps[0].scope != "batch":
            unpadded = {key: _without_padding(batch, key, t, value) for key, value in outputs.items()}
            require_same(unpadded, outputs, "`apply_batch` and `apply` differ in")
        _check_inverse(plan, frame, recipe.invert(outputs, trace))
        require_same(frame, frames[t], "the step edited its input")


def _without_padding(batch: Mapping[str, Any], key: str, sample: int, like: Any) -> Any:
    value = batch[key][sample]
    if not isinstance(like, np.ndarray) or value.shape == like.shape:
        return like if like is None else value
    real = batch[mask_key(key) if mask_key(key) in batch else key][sample]
    return value[real].reshape(like.shape) if real.sum() == np.prod(like.shape[: real.ndim]) else like


def _check_inverse(plan: Plan, frame: Mapping[str, Any], restored: Mapping[str, Any]) -> None:
    for undo in plan.steps[0].undos:
        for key in (key for key in undo.op.flows if key in frame and frame[key] is not None):
            require(key in restored, f"the inverse does not give back {key!r}")
            if not np.any(undo.bound):
                require_same({key: restored[key]}, {key: frame[key]}, "the inverse is declared exact, but changes")
            elif np.all(np.isfinite(undo.bound)):
                error = np.abs(np.asarray(restored[key], np.float64) - frame[key])
                require(not np.any(error > undo.bound), f"the inverse is off by {error.max(initial=0)} in {key!r}")


def require_same(found: Mapping[str, Any], expected: Mapping[str, Any], complaint: str) -> None:
    require(found.keys() == expected.keys(), f"{complaint} the keys {sorted(found.keys() ^ expected.keys())}")
    for key in found:
        try:
            np.testing.assert_equal(found[key], expected[key])
        except AssertionError as error:
            raise AssertionError(f"{complaint} {key!r}") from error


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)
