"""What is known of the files that common recorders write, beyond what those files say themselves."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import h5py

from refold.data.field import Role
from refold.data.parts import Form
from refold.formats.hdf5.tree import Tree

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """Keys are globs."""

    name: str = ""
    episodes: str = "/"
    roles: Mapping[Role, Sequence[str]] = field(default_factory=dict)
    rotations: Mapping[str, Form] = field(default_factory=dict)
    """Of a field that is a rotation, or that begins with a position and a rotation."""
    not_per_frame: Sequence[str] = ()
    by_scene: Sequence[str] = ()
    """Their width depends on the scene. Where scenes differ, each episode's is kept whole."""
    fps: float | None = None
    depth_unit: str | None = None
    swaps_jpegs: bool = False
    is_upside_down: bool = False
    instruction: Callable[[Json], Any] | None = None
    """Finds it among the episode's values, in which JSON is parsed."""
    sidecar: Callable[[str], str] | None = None
    """The name of the JSON file that goes with an HDF5 file."""
    described: Callable[[Any, str], Json] | None = None
    """What that file says of one group."""


def _within(data: Any, *path: str) -> Any:
    for name in path:
        data = data.get(name) if isinstance(data, Mapping) else None
    return data


def parsed(text: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(text)
    return text


def _rate(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 < value < 1e6 else None


def _of_trajectory(about: Any, group: str) -> Json:
    listed = (entry for entry in _within(about, "episodes") or () if f"traj_{_within(entry, 'episode_id')}" == group)
    shared = {name: value for name, value in about.items() if name != "episodes"} if isinstance(about, dict) else {}
    return {**shared, **next(listed, {})}


def _instructions_of(name: str) -> str:
    folder, file = posixpath.split(name)
    return posixpath.join(
        posixpath.dirname(folder) if folder else "..", "instructions", f"{file.rpartition('.')[0]}.json"
    )


_ALOHA = Layout(
    "ALOHA",
    roles={"action": ["action"], "state": ["observations/qpos"]},
    not_per_frame=["compress_len"],
    fps=50,
    swaps_jpegs=True,
)
_ROBOTWIN = Layout(
    "RoboTwin",
    roles={"state": ["joint_action/vector"], "action": []},
    depth_unit="mm",
    swaps_jpegs=True,
    instruction=lambda values: next(iter(values.get("seen") or values.get("instructions") or ()), None),
    sidecar=_instructions_of,
    described=lambda about, _: about if isinstance(about, dict) else {"instructions": about},
)
_MANISKILL = Layout(
    "ManiSkill",
    "traj_*",
    roles={"action": ["actions", "actions/*"], "state": ["obs", "obs/state", "obs/agent/qpos"]},
    rotations=dict.fromkeys(["obs/extra/*_pose", "env_states/actors/*", "env_states/articulations/*"], "quat_wxyz"),
    fps=20,
    depth_unit="mm",
    sidecar=lambda name: f"{name.rpartition('.')[0]}.json",
    described=_of_trajectory,
)
_ROBOMIMIC = Layout(
    "robomimic",
    "data/demo_*",
    roles={"action": ["actions"], "state": ["obs/*eef_pos", "obs/*eef_quat", "obs/*gripper_qpos"]},
    rotations={"obs/*_quat": "quat_xyzw", "next_obs/*_quat": "quat_xyzw"},
    not_per_frame=["src_demo_inds"],
    by_scene=["states", "*obs/object*"],
    instruction=lambda values: _within(values, "ep_meta", "lang"),
)
_LIBERO = replace(
    _ROBOMIMIC,
    name="LIBERO",
    roles={"action": ["actions"], "state": ["obs/ee_states", "obs/gripper_states"]},
    rotations={"obs/ee_ori": "rotvec", "obs/ee_states": "rotvec"},
    fps=20,
    instruction=lambda values: str(_within(values, "data/problem_info", "language_instruction") or "").strip('"'),
)
_ISAAC_LAB = Layout(
    "Isaac Lab",
    "data/demo_*",
    roles={"action": ["actions"], "state": ["obs/*joint_pos", "obs/*eef_pos", "obs/*eef_quat", "obs/gripper_pos"]},
    not_per_frame=["initial_state/*"],
)


def layout_of(tree: Tree, read_json: Callable[[str], Any], name: str) -> Layout | None:
    def has(*paths: str) -> bool:
        return all(tree.node(path) is not None for path in paths)

    if has("observations/qpos", "action"):
        return _ALOHA
    if has("joint_action/vector"):
        return _ROBOTWIN
    if any(re.fullmatch(r"traj_\d+", own) for own in tree.root):
        about = _within(read_json(f"{name.rpartition('.')[0]}.json"), "env_info", "env_kwargs")
        rates = (_within(about, config, "control_freq") for config in ("sim_config", "sim_cfg"))
        return replace(_MANISKILL, fps=next(filter(None, map(_rate, rates)), _MANISKILL.fps))
    data = tree.node("data")
    first = (
        next((own for own in data if re.fullmatch(r"demo_\d+", own)), None) if isinstance(data, h5py.Group) else None
    )
    return _of_demos(tree, data, tree.node(first, data)) if first else None


def _of_demos(tree: Tree, data: Any, demo: Any) -> Layout:
    arguments = parsed(data.attrs.get("env_args"))
    if "initial_state" in demo or _within(arguments, "sim_args"):
        form: Form = "quat_xyzw" if int(tree.root.attrs.get("format_version", 0)) >= 1 else "quat_wxyz"
        step, every = (_rate(_within(arguments, "sim_args", name)) for name in ("dt", "decimation"))
        rotations = dict.fromkeys(["*/root_pose", "obs/*eef_quat"], form)
        return replace(_ISAAC_LAB, rotations=rotations, fps=round(1 / (step * every), 4) if step and every else None)
    layout = _LIBERO if "problem_info" in data.attrs else _ROBOMIMIC
    if "ep_meta" in demo.attrs:
        layout = replace(layout, name="RoboCasa", fps=20)
    convention = data.attrs.get("macros_image_convention", "opengl" if layout is _LIBERO else "")
    rates = (
        _within(arguments, "env_kwargs", "control_freq"),
        _within(parsed(data.attrs.get("env_info")), "control_freq"),
    )
    fps = next(filter(None, map(_rate, rates)), layout.fps)
    return replace(layout, fps=fps, is_upside_down=convention in ("opengl", b"opengl"))


def likely_pattern(tree: Tree, path: str = "", depth: int = 0) -> str | None:
    """For a file of no known layout: a glob for its numbered groups, if they could be its episodes."""
    group = tree.node(path)
    names = [name for name in group if group.get(name, getclass=True, getlink=True) is not h5py.ExternalLink]
    inner = [name for name in names[:1000] if isinstance(tree.node(name, group), h5py.Group)]
    stems = [re.sub(r"\d+", "*", name) for name in inner if re.search(r"\d", name)]
    if stems and 2 * stems.count(stem := max(stems, key=stems.count)) > len(names[:1000]):
        return f"{path}/{stem}".lstrip("/")
    has_frames = any(getattr(tree.node(name, group), "shape", None) for name in names[:1000] if name not in inner)
    found = (likely_pattern(tree, f"{path}/{name}", depth + 1) for name in inner if len(inner) <= 2)
    return None if has_frames or depth >= 2 else next(filter(None, found), None)
