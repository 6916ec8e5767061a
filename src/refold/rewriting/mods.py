"""The mods of rlds_dataset_mod, each as ordinary recipe steps chosen for the schema that it meets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from refold.data.dataset import Dataset
from refold.data.field import Field
from refold.data.schema import Schema
from refold.errors import UsageError, listing, located, suggest, warn
from refold.formats import opening
from refold.formats.rlds.folders import DEFAULT_CONFIG_FILE, find_by_name
from refold.media.codecs import IMAGE_FORMATS, can_hold
from refold.recipe import presets
from refold.recipe.recipe import Recipe
from refold.rewriting.job import Job
from refold.rewriting.planning import fitted_plan, plan_job
from refold.storage import Location, as_location
from refold.transforms.base import TRANSFORMS
from refold.transforms.image.cameras import cameras_of, strays

Steps = Iterator[dict[str, Any]]

_SIZE = (256, 256)
_SMALLEST_SIDE = 64
_GENTLER = (
    "To enlarge nothing and blend no depth, use: "
    "refold run SOURCE DEST -t 'resize: {size: [256, 256], upscale: false}' -t 'encode: {format: jpeg}'"
)


def _resize_and_jpeg_encode(schema: Schema) -> Steps:
    pictures = [
        field
        for field in schema.values()
        if field.key.split("/")[0] == "observation"
        and (field.kind in ("image", "depth") or (field.kind == "mask" and field.encoding in IMAGE_FORMATS))
        and min(field.size or (0, 0)) >= _SMALLEST_SIDE
    ]
    if not pictures:
        warn(f"resize_and_jpeg_encode: no picture under 'observation' is {_SMALLEST_SIDE} pixels or more a side.")
        return
    if resized := [field for field in pictures if field.size != _SIZE]:
        yield from _set_strays_aside(schema, resized)
        _announce(resized)
        keys = [field.key for field in resized]
        yield {
            "resize": {
                "keys": keys,
                "size": _SIZE,
                "depth_interpolation": "bilinear",
                "depth_rounding": "truncate",
            }
        }
    stored_as_images = [field for field in pictures if field.encoding in IMAGE_FORMATS]
    as_jpeg = [field.key for field in stored_as_images if field.kind == "image" and can_hold("jpeg", field)]
    as_png = [field.key for field in stored_as_images if field.key not in as_jpeg]
    yield from (
        {"encode": {"keys": keys, "format": name}} for name, keys in (("jpeg", as_jpeg), ("png", as_png)) if keys
    )


def _set_strays_aside(schema: Schema, resized: Sequence[Field]) -> Steps:
    """What cannot follow its camera is treated as upstream treats it, with a warning in place of the error."""
    on_another_grid = [
        field for field in resized if field.camera and field.camera != field.key and schema[field.camera] not in resized
    ]
    fields: dict[str, dict[str, Any]] = {field.key: {"camera": None} for field in on_another_grid}
    for field, cause, _ in strays(schema, cameras_of(schema, resized)):
        fate = "It is resized on its own" if field in resized else "Its values stay as they are"
        warn(f"{field.key!r} cannot follow a camera: {cause}. {fate}. A `refold run` recipe's `fields:` can settle it.")
        fields[field.key] = {"camera": None} if field.is_picture else {"kind": "array", "camera": None}
    if fields:
        yield {"declare": {"fields": fields}}


def _announce(resized: Sequence[Field]) -> None:
    enlarged = [field.key for field in resized if min(field.size or _SIZE) < _SIZE[0]]
    blended = [field.key for field in resized if field.kind == "depth"]
    deeds = [f"enlarges {listing(enlarged)}"] * bool(enlarged)
    deeds += [f"blends depth across edges in {listing(blended)}"] * bool(blended)
    if deeds:
        warn(f"resize_and_jpeg_encode {' and '.join(deeds)}, as rlds_dataset_mod does. {_GENTLER}")


def _filter_success(schema: Schema) -> Steps:
    if "episode/success" not in schema:
        alike = next((key for key in schema if key.endswith("success")), "KEY")
        raise UsageError(
            f"the episodes have no top-level 'success'. To filter on another field, use: "
            f"refold run SOURCE DEST -t 'filter: {{where: {alike}}}'"
        )
    yield {"filter": {"where": "episode/success"}}


def _flip(*names: str) -> Callable[[Schema], Steps]:
    def steps(schema: Schema) -> Steps:
        wanted = [f"observation/{name}" for name in names]
        keys = [key for key in wanted if key in schema]
        if not keys:
            images = listing(field.key for field in schema.values() if field.kind == "image") or "none"
            raise UsageError(
                f"there is no {' or '.join(map(repr, wanted))}. The images are: {images}. "
                "To flip one, use: refold run SOURCE DEST -t 'flip_channels: {keys: [KEY]}'"
            )
        yield {"flip_channels": {"keys": keys}}

    return steps


MODS: Mapping[str, Callable[[Schema], Steps]] = {
    "resize_and_jpeg_encode": _resize_and_jpeg_encode,
    "filter_success": _filter_success,
    "flip_image_channels": _flip("image"),
    "flip_wrist_image_channels": _flip("wrist_image", "hand_image"),
}


def mod_job(name: str, data_dir: Location, target_dir: Location, mods: Sequence[str], skip_bad: bool) -> Job:
    path = find_by_name(data_dir, name)
    dataset = opening.open(data_dir / path)
    job = plan_job(dataset, target_dir / path, _recipe_for(mods, dataset), skip_bad=skip_bad)
    # The mods have said in their own words what they enlarge.
    job.announce(allow_loss=False, about_storage=False)
    return job


def copy_default_config(name: str, data_dir: Location, target_dir: Location) -> None:
    """TFDS needs this file to load a dataset with configs by its bare name."""
    path = f"{name.partition(':')[0].split('/')[0]}/{DEFAULT_CONFIG_FILE}"
    if (data_dir / path).exists() and not (target_dir / path).exists():
        (target_dir / path).write((data_dir / path).read())


def _recipe_for(names: Sequence[str], dataset: Dataset) -> Recipe:
    """One recipe that applies these mods, recipe files and registered transforms in order."""
    if not names:
        raise UsageError(f"--mods is empty. {suggest('', MODS)}")
    steps: list[Any] = []
    for name in names:
        if name in MODS:
            schema = fitted_plan(Recipe.from_dict({"prepare": steps}), dataset)[1].schema
            with located(step=name):
                steps += MODS[name](schema)
        elif name in TRANSFORMS:
            steps.append(name)
        elif name in presets.names() or as_location(name).exists() or name.lower().endswith((".yaml", ".yml", ".json")):
            own = Recipe.load(name)
            if own.fits and len(names) > 1:
                raise UsageError(f"{name} is fitted, and its state would not hold beside other mods. Run it alone.")
            if len(names) == 1:
                return own
            steps += [step.transform for step in own.steps]
        else:
            hint = suggest(name, MODS)
            raise UsageError(f"no mod {name!r}. {hint} A recipe file or a transform (see --plugin) can be one, too.")
    return Recipe.from_dict({"prepare": steps})
