"""Two arms' poses: a batch beside SciPy's `Rotation` sample by sample, and what pose steps cost on the robot."""

import time
from functools import partial

import numpy as np
from scipy.spatial.transform import Rotation

import refold
from benchmarks.harness import interleaved, report_ratio

BATCH, STEPS, ROUNDS = 256, 50, 9
PARTS = {
    "left": {"span": [0, 7], "pose": "quat_xyzw"},
    "left_gripper": {"span": [7, 8]},
    "right": {"span": [8, 15], "pose": "quat_xyzw"},
    "right_gripper": {"span": [15, 16]},
}
FIELDS = {key: {"shape": [16], "parts": PARTS} for key in ("action", "state")}
DELTA = {"delta": {"keys": ["action"], "frame": "tool", "skip": ["left_gripper", "right_gripper"]}}
TO_6D = {"convert_rotation": {"keys": ["action"], "to": "rot6d_rows"}}


def random_poses(*shape):
    arms = np.random.default_rng(len(shape)).normal(size=(*shape, 2, 8))
    arms[..., 3:7] /= np.linalg.norm(arms[..., 3:7], axis=-1, keepdims=True)
    return arms.reshape(*shape, 16).astype(np.float32)


def with_scipy(chunks, states=None):
    """As a dataset's `__getitem__` would: one call for each arm's chunk."""
    samples = []
    for sample, chunk in enumerate(chunks):
        pieces = []
        for start in (0, 8):
            positions, rotations = chunk[:, start : start + 3], Rotation.from_quat(chunk[:, start + 3 : start + 7])
            if states is not None:
                back = Rotation.from_quat(states[sample, start + 3 : start + 7]).inv()
                positions, rotations = back.apply(positions - states[sample, start : start + 3]), back * rotations
            pieces += [positions, rotations.as_matrix()[:, :2].reshape(-1, 6), chunk[:, start + 7 : start + 8]]
        samples.append(np.concatenate(pieces, axis=1, dtype=np.float32))
    return np.stack(samples)


def milliseconds(function, calls):
    began = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - began) / calls * 1e3


def batch(what, steps, is_relative):
    chunks, states = random_poses(BATCH, STEPS), random_poses(BATCH)
    recipe = refold.Recipe.from_dict({"fields": FIELDS, "transforms": steps})
    samples = [{"action": chunk, "state": state} for chunk, state in zip(chunks, states, strict=True)]
    ours, theirs = partial(recipe.apply_batch, samples), partial(with_scipy, chunks, states if is_relative else None)
    np.testing.assert_allclose(ours()[0]["action"], theirs(), atol=1e-5)
    own, peer = interleaved([partial(milliseconds, ours, 10), partial(milliseconds, theirs, 2)], ROUNDS)
    detail = f"{np.median(own):.1f} ms and {np.median(peer):.1f} ms"
    report_ratio(f"{BATCH} chunks of {STEPS}, {what}", np.divide(peer, own), "times SciPy's speed", detail, at_least=3)


def robot_step(steps, width):
    """One `apply` to a state, and one `invert` of a chunk."""
    dataset = refold.from_episodes([{"action": random_poses(60), "state": random_poses(60)}], fields=FIELDS)
    window, normalize = {"window": {"keys": ["action"], "future": STEPS}}, {"normalize": ["action", "state"]}
    recipe = refold.Recipe.from_dict([window, *steps, normalize]).fit(dataset)
    state, predicted = random_poses(), np.random.default_rng(0).normal(size=(STEPS, width)).astype(np.float32)
    return lambda: recipe.invert({"action": predicted}, recipe.apply({"state": state})[1])


def main():
    batch("to 6D", [TO_6D], is_relative=False)
    batch("to the tool's frame and 6D", [DELTA, TO_6D], is_relative=True)
    state_to_6d = {"convert_rotation": {"keys": ["action", "state"], "to": "rot6d_rows"}}
    contenders = robot_step([], 16), robot_step([DELTA, TO_6D], 20), robot_step([DELTA, state_to_6d], 20)
    plain, *posed = interleaved([partial(milliseconds, step, 300) for step in contenders], ROUNDS)
    for what, own in zip(("tool-frame 6D actions add", "those and a 6D state add"), posed, strict=True):
        detail = f"{np.median(own):.2f} ms in all"
        report_ratio(f"On the robot, {what}", np.subtract(own, plain), "ms", detail, at_most=0.3)
