"""A small made-up dataset: a two-joint arm reaches for a ball, seen by a camera with depth."""

from __future__ import annotations

from typing import Any

import numpy as np

from refold.data.dataset import Dataset
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array
from refold.formats.memory import MemoryReader
from refold.rewriting.rewrite import rewrite
from refold.storage import Location

HEIGHT, WIDTH = 240, 320
LINKS = (0.5, 0.4)
"""Metres."""
RECIPE = """\
prepare:                 # repairs to this dataset, never run on the robot
  - filter: {where: episode/success}
transforms:              # run everywhere: rewrite, training, robot
  - resize: {keys: [observation/image], size: [128, 128], fit: pad}   # depth and intrinsics follow
"""

_FOCAL_LENGTH = 300.0
_WAITING_FRAMES = 12
_DISTANCE = 1.6
_BASE = np.array([0.0, 0.5])
_BALLS = {"red": (214, 69, 65), "green": (67, 160, 71), "blue": (47, 111, 222)}
_SCHEMA = Schema(
    [
        Field("observation/image", "image", "uint8", (HEIGHT, WIDTH, 3), "jpeg"),
        Field(
            "observation/depth",
            "depth",
            "uint16",
            (HEIGHT, WIDTH, 1),
            "png",
            camera="observation/image",
            unit="mm",
        ),
        Field("observation/intrinsics", "intrinsics", shape=(3, 3), camera="observation/image"),
        Field("observation/state", shape=(2,), names=("shoulder", "elbow")),
        Field("observation/goal", shape=(2,), names=("shoulder", "elbow")),
        Field("action", shape=(2,), names=("shoulder", "elbow")),
        Field("language_instruction", "text", "string"),
        Field("reward"),
        Field("is_terminal", dtype="bool"),
        Field("episode/success", dtype="bool"),
    ]
)


def write_demo(dest: Location, recipe_file: Location) -> None:
    """A recipe that is there already is the user's, and stays."""
    rewrite(demo_dataset(), str(dest), to="rlds", overwrite=True)
    if not recipe_file.exists():
        recipe_file.write(RECIPE.encode())


def demo_dataset(train: int = 10, val: int = 2) -> Dataset:
    episodes = [_episode(number) for number in range(train + val)]
    return Dataset(
        MemoryReader("reach", _SCHEMA.with_guessed_roles(), {"train": episodes[:train], "val": episodes[train:]})
    )


def flawed_dataset() -> Dataset:
    """For the tutorial: the arm waits before each take, and in one take the camera was covered."""
    keys = ("observation/image", "observation/state", "action")
    episodes = []
    for number in (number for number in range(10) if number % 4 != 3):
        take = _episode(number)
        own = {key: np.concatenate([[take[key][0]] * _WAITING_FRAMES, take[key]]) for key in keys}
        own["action"][:_WAITING_FRAMES] = own["observation/state"][0]
        episodes.append({**own, "language_instruction": take["language_instruction"]})
    episodes[5]["observation/image"][:] = 0
    schema = Schema((_SCHEMA[key] for key in episodes[0]), fps=10)
    return Dataset(MemoryReader("recording", schema.with_guessed_roles(), {"train": episodes}))


def _episode(number: int) -> dict[str, Any]:
    rng = np.random.default_rng(number)
    start, goal = rng.uniform((0.5, -1.2), (2.6, 1.2), (2, 2))
    colour = list(_BALLS)[number % len(_BALLS)]
    success = number % 4 != 3
    length = int(rng.integers(16, 24))
    # A failed episode stalls halfway. The action is the joint position to reach next.
    progress = (1 - 0.78 ** np.arange(length + 1)) * (1 if success else 0.5)
    joints = start + progress[:, None] * (goal - start) + rng.normal(0, 0.004, (length + 1, 2))
    images, depths = zip(*(render(state, goal, colour) for state in joints[:-1]), strict=True)
    last = np.arange(length) == length - 1
    intrinsics = [[_FOCAL_LENGTH, 0, (WIDTH - 1) / 2], [0, _FOCAL_LENGTH, (HEIGHT - 1) / 2], [0, 0, 1]]
    return {
        "observation/image": images,
        "observation/depth": depths,
        "observation/intrinsics": [intrinsics] * length,
        "observation/state": joints[:-1].astype(np.float32),
        "observation/goal": [goal.astype(np.float32)] * length,
        "action": joints[1:].astype(np.float32),
        "language_instruction": f"Touch the {colour} ball",
        "reward": last & success,
        "is_terminal": last,
        "episode/success": success,
    }


def _arm_pixels(joints: Array) -> list[tuple[float, float]]:
    """The base, the elbow and the hand, as the camera sees them."""
    angles = np.cumsum(joints)
    links = np.array(LINKS)[:, None] * np.stack([np.cos(angles), -np.sin(angles)], axis=1)
    points = _BASE + np.vstack([[0, 0], np.cumsum(links, axis=0)])
    return [(x, y) for x, y in (points * _FOCAL_LENGTH / _DISTANCE + (WIDTH / 2, HEIGHT / 2)).tolist()]


def render(joints: Array, goal: Array, colour: str) -> tuple[Array, Array]:
    """The colour image, and the depth in millimetres."""
    from PIL import Image, ImageDraw

    shade = np.linspace(0, 1, HEIGHT)[:, None, None] * np.ones((1, WIDTH, 1))
    image = Image.fromarray((np.array([232, 226, 214]) - shade * (40, 48, 60)).astype(np.uint8))
    depth = Image.fromarray((2400 - 500 * shade[..., 0]).astype(np.int32))
    arm, ball = _arm_pixels(joints), _arm_pixels(goal)[-1]
    near = round(_DISTANCE * 1000)
    for canvas, ball_ink, arm_ink, joint_ink in (
        (image, _BALLS[colour], (62, 68, 80), (245, 166, 35)),
        (depth, near, near, near - 30),
    ):
        draw = ImageDraw.Draw(canvas)
        draw.ellipse([ball[0] - 14, ball[1] - 14, ball[0] + 14, ball[1] + 14], ball_ink)
        draw.line(arm, arm_ink, width=11)
        for x, y in arm:
            draw.ellipse([x - 8, y - 8, x + 8, y + 8], joint_ink)
    return np.asarray(image), np.asarray(depth).astype(np.uint16)[..., None]
