"""Find a lerobot checkpoint, and tell those of other trainers from it."""

from __future__ import annotations

import shlex
from typing import Any

from refold.errors import MetadataError, UsageError
from refold.recipe import presets
from refold.storage import Location, PathLike, as_location

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "policy_preprocessor.json"
POSTPROCESSOR_FILE = "policy_postprocessor.json"

# From a step's folder, from `checkpoints`, and from the trainer's `--output_dir`.
_USUAL_PLACES = ("pretrained_model", "last/pretrained_model", "checkpoints/last/pretrained_model")


def find_checkpoint(path: PathLike) -> Location | None:
    """The folder with a checkpoint's files. None if `path` is a file, a preset or nothing."""
    if str(path).startswith("hf://"):
        from refold.storage.hub.locating import locate

        place = locate(str(path), "model")
    else:
        place = as_location(path)
    if not place.is_folder():
        return None
    for folder in (place, *(place / name for name in _USUAL_PLACES)):
        if _is_lerobots(folder):
            return folder
    if str(path) in presets.names():
        return None
    raise UsageError(_advice(place), file=place)


def read_object(file: Location) -> dict[str, Any]:
    data = file.read_json()
    if not isinstance(data, dict):
        raise MetadataError("it is not a JSON object. Restore the file.", file=file)
    return data


def _config(folder: Location) -> dict[str, Any]:
    return read_object(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}


def _is_lerobots(folder: Location) -> bool:
    return (folder / PREPROCESSOR_FILE).exists() or bool(_config(folder).keys() & {"input_features", "input_shapes"})


def _advice(folder: Location) -> str:
    if not (found := _foreign(folder)):
        return (
            f"it is a folder, but no lerobot checkpoint, which has a {CONFIG_FILE} that lists `input_features`. "
            "Name a checkpoint's `pretrained_model` folder, a recipe file or a preset."
        )
    trainer, preset, name, note = found
    is_on_hub = str(folder).startswith("hf://")
    file = name if is_on_hub else str(folder / name)
    return (
        f"this is a checkpoint of {trainer}, whose transforms are not all in its files. "
        f"{f'Download its {name}, and load' if is_on_hub else 'Load'} the preset with its statistics: "
        f"`Recipe.load({preset!r}, statistics={file!r})`, or --recipe {preset} --statistics {shlex.quote(file)}{note}"
    )


def _foreign(folder: Location) -> tuple[str, str, str, str] | None:
    """The trainer, its preset, its file of statistics, and what else to say."""
    config, inner = _config(folder), folder.folders()
    assets = (folder / "assets").files(deep=True) if "assets" in inner else {}
    norm_stats = [f"assets/{name}" for name in assets if name.endswith("norm_stats.json")]
    if norm_stats or "params" in inner:
        others = ". For those models the presets are pi05 and pi0-fast."
        return "openpi", "pi0", next(iter(norm_stats), "assets/ASSET_ID/norm_stats.json"), others
    model = f"{config.get('model_type')} {config.get('architectures')}".lower()
    of_gr00t = [name for name in ("statistics.json", "experiment_cfg/metadata.json") if (folder / name).exists()]
    if "gr00t" in model or (of_gr00t and ("experiment_cfg" in inner or (folder / "embodiment_id.json").exists())):
        embodiment = ". `statistics_key=` names the embodiment, and for relative poses the preset is gr00t-eef."
        return "GR00T", "gr00t", next(iter(of_gr00t), "statistics.json"), embodiment
    is_tuned = (folder / "dataset_statistics.json").exists()
    if "openvla" in model or "norm_stats" in config or is_tuned:
        is_oft = any(name.startswith("action_head") for name in folder.files())
        file = "dataset_statistics.json" if is_tuned else CONFIG_FILE
        return "OpenVLA", "openvla-oft" if is_oft else "openvla", file, ". `statistics_key=` names the dataset."
    return None
