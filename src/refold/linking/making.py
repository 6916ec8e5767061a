"""Make a link, and say how to train on it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping

from refold.data.dataset import Progress
from refold.data.field import Field
from refold.data.history import LINK_FILE, LINK_OWNER
from refold.errors import UsageError, listing, warn
from refold.formats.lerobot.convert import is_picture
from refold.formats.lerobot.layout import INFO_FILE
from refold.linking.chunks import Offsets
from refold.linking.frames import LinkedFrames
from refold.linking.metadata import Metadata
from refold.linking.record import Record, stamp_of
from refold.recipe.history import History
from refold.recipe.recipe import Recipe
from refold.rewriting.planning import refuse_overlap, require_rate
from refold.storage import Location
from refold.storage.location import final_name

_STATES = {"observation.state": "STATE", "observation.environment_state": "ENV"}
_DIFFUSION_HORIZON_STEP = 8  # Its U-Net halves the chunk three times.


def make_link(record: Record, folder: Location, recipe: Recipe, progress: Progress | None = None) -> LinkedFrames:
    """`record` says how to open the source. An earlier link in `folder` is replaced."""
    if "://" in str(folder):
        raise UsageError("lerobot reads a link from this machine's disk. Choose a folder there.", file=folder)
    names = {final_name(name) for name in folder.files(deep=True)} if folder.is_folder() else set()
    if (folder.exists() and not folder.is_folder()) or (names and LINK_FILE not in names):
        raise UsageError("it is no link, and not empty. Choose a new folder.", file=folder)
    dataset = record.open_source()
    refuse_overlap(dataset, folder)
    if dataset.reader.format == "link":
        raise UsageError("the source is a link itself. Link its source, with the steps of both.")
    if record.options.get("split") is None and len(dataset.splits) > 1 and "train" in dataset.splits:
        others = listing(name for name in dataset.splits if name != "train")
        warn(f"a link has one split, so it takes 'train' and leaves out {others}. Choose otherwise with --split.")
        record = record.model_copy(update={"options": {**record.options, "split": "train"}})
        dataset = record.open_source()
    frames = LinkedFrames(dataset, recipe.fit(dataset) if recipe.needs_fitting else recipe, record.cache)
    require_rate(frames.plan, record.fps)
    stamp, source = stamp_of(dataset, frames.recipe), str(dataset.reader.location.resolve())
    record = record.model_copy(update={"source": source, "stamp": stamp, "history": frames.history})
    frames.plan.warn(about_storage=False)
    for text in _warnings(frames):
        warn(text)
    frames.fill_cache()
    metadata = Metadata(frames, progress)
    (folder / INFO_FILE).remove()
    (folder / LINK_FILE).write_json(record.model_dump())
    metadata.write(folder)
    frames.close()
    return frames


def _warnings(frames: LinkedFrames) -> Iterator[str]:
    yield from frames.conversion.notes
    yield from (f"the link leaves out {loss}." for loss in frames.conversion.losses)
    per_frame = {key: field for key, field in frames.schema.items() if not field.per_episode}
    if unfit := _unfit_inputs(frames):
        yield f"a policy takes the present RGB pictures and numbers, so the command leaves out {listing(unfit)}."
    states = [field.key for field in frames.plan.schema.with_role("state")]
    if len(states) > 1 and "observation.state" not in per_frame:
        yield (
            "lerobot's policies read one 'observation.state', and would see none of these. To join them, add "
            f"-t 'concat: {{keys: [{', '.join(states)}], into: state}}'."
        )
    if "action" not in per_frame:
        yield "lerobot's policies need one 'action'. Give a field that role under `fields:`, or join some by `concat`."
    if not _cameras(frames) and "observation.environment_state" not in per_frame:
        yield (
            "lerobot's ACT and Diffusion need a camera of RGB bytes with the channels last, or else the state of the "
            "scene. To name that, add -t 'copy: {KEY: observation.environment_state}'."
        )
    if any(step.name == "normalize" for step in frames.plan.steps):
        yield "the trainer normalises the link's numbers itself, so the recipe's `normalize` is not needed."
    for key, label in History(frames.history).per_frame_deltas().items():
        yield (
            f"{label}: each frame of {key!r} is relative to its own state, so only a policy that predicts one step "
            "can train on it. For chunks, put `window` before it."
        )
    if _policy_options(frames) is None:
        yield "neither ACT nor Diffusion asks for the chunks of this recipe's `window`. Choose a policy that does."


def training_command(folder: Location, frames: LinkedFrames) -> list[str]:
    name = re.sub(r"[^\w.-]", "_", folder.resolve().name, flags=re.ASCII)
    options = {
        "dataset.repo_id": f"{LINK_OWNER}/{name}",
        "dataset.root": folder.resolve(),
        "dataset.discover_packages_path": "refold.lerobot",
        **{f"policy.{name}": value for name, value in (_policy_options(frames) or {"type": "act"}).items()},
        **({"policy.input_features": json.dumps(_usual_inputs(frames))} if _unfit_inputs(frames) else {}),
        "policy.push_to_hub": "false",
    }
    return ["lerobot-train", *(f"--{name}={value}" for name, value in options.items())]


def _cameras(frames: LinkedFrames) -> list[Field]:
    """Not robomimic's pictures from after the action, which no robot has when it acts."""
    later = {new for old, new in frames.conversion.keys.items() if old.startswith("next_obs/")}
    pictures = (field for field in frames.schema.values() if is_picture(field) and field.key not in later)
    return [field for field in pictures if field.kind == "image" and field.channels == 3]


def _unfit_inputs(frames: LinkedFrames) -> list[str]:
    """The trainer would give a policy every picture and observation."""
    cameras = _cameras(frames)
    fields = (field for field in frames.schema.values() if not field.per_episode and field not in cameras)
    return [f.key for f in fields if is_picture(f) or (f.key.startswith("observation") and not f.is_numeric)]


def _usual_inputs(frames: LinkedFrames) -> dict[str, object]:
    cameras = {field.key: ("VISUAL", (3, *field.fixed_shape[:2])) for field in _cameras(frames)}
    states = {key: (own, frames.schema[key].shape or (1,)) for key, own in _STATES.items() if key in frames.schema}
    return {key: {"type": own, "shape": shape} for key, (own, shape) in (cameras | states).items()}


def _policy_options(frames: LinkedFrames) -> Mapping[str, object] | None:
    """Those of a policy that asks for the link's chunks."""
    observed = {key: list(own) for key, own in frames.chunks.items() if key != "action"}
    actions: Offsets | None = frames.chunks.get("action")
    if actions is None and "action" in History(frames.history).per_frame_deltas():
        actions = [0]
    back = -min((own[0] for own in frames.chunks.values()), default=0)
    if actions is not None and list(actions) != list(range(-back, len(actions) - back)):
        return None
    if not observed and not back:
        return {"type": "act", **({"chunk_size": len(actions), "n_action_steps": len(actions)} if actions else {})}
    is_alike = all(key.startswith("observation.") and own == list(range(-back, 1)) for key, own in observed.items())
    if not is_alike or len(actions or ()) % _DIFFUSION_HORIZON_STEP:
        return None
    chunk = {"horizon": len(actions), "n_action_steps": (len(actions) - back + 1) // 2} if actions else {}
    return {"type": "diffusion", "n_obs_steps": back + 1, **chunk}
