"""Each policy's formulas, written out with numpy, SciPy and Pillow alone.

An episode is a dict of `images` (by the model's name), `state`, `action` and `task`, frames first. A policy is
made from all the episodes, gives the `sample` of one frame, and turns an output back into `commands`.
"""

import re

import numpy as np
from PIL import Image
from scipy.fft import dct, idct
from scipy.spatial.transform import Rotation


def chunk(values, t, steps):
    wanted = np.arange(t, t + steps)
    return values[np.minimum(wanted, len(values) - 1)], wanted < len(values)


def widen(vectors, width):
    return np.concatenate([vectors, np.zeros((*vectors.shape[:-1], width - vectors.shape[-1]))], axis=-1)


def fill(ids, length):
    ids = ids[:length]
    return np.array(ids + [0] * (length - len(ids))), np.arange(length) < len(ids)


def pooled(episodes, key):
    return np.concatenate([episode[key] for episode in episodes]).astype(np.float64)


def lanczos(image, side):
    """In floats, and rounded once, as TensorFlow does it."""
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in image.transpose(2, 0, 1)]
    return np.rint(np.dstack([plane.resize((side, side), Image.LANCZOS) for plane in planes]).clip(0, 255))


def sampled(image, rows, columns):
    """Bilinear values at these positions, where the first pixel's centre is 0."""
    result = image.astype(np.float64)
    for positions in (rows, columns):
        positions = positions.clip(0, len(result) - 1)
        low = np.floor(positions).astype(int)
        share = (positions - low)[:, None, None]
        result = (result[low] * (1 - share) + result[np.minimum(low + 1, len(result) - 1)] * share).swapaxes(0, 1)
    return result


def centre(image, area):
    margin, last = (1 - area**0.5) / 2, len(image) - 1
    positions = np.linspace(margin * last, (1 - margin) * last, len(image))
    return sampled(image, positions, positions)


def scaled_to_fit(image, side):
    shrink = max(image.shape[0] / side, image.shape[1] / side)
    return int(image.shape[0] / shrink), int(image.shape[1] / shrink)


def black_bars(image, side=224):
    height, width = scaled_to_fit(image, side)
    canvas = Image.new("RGB", (side, side))
    resized = Image.fromarray(image).resize((width, height), Image.BILINEAR)
    canvas.paste(resized, ((side - width) // 2, (side - height) // 2))
    return np.asarray(canvas)


def short_side(image, side=256):
    """Each new pixel is the mean over its footprint, taken from a running sum."""
    scale, result = side / min(image.shape[:2]), image.astype(np.float64)
    for old in image.shape[:2]:
        edges = np.linspace(0, old, round(old * scale) + 1)
        whole = np.minimum(edges.astype(int), old - 1)
        below = (np.cumsum(result, axis=0) - result)[whole] + result[whole] * (edges - whole)[:, None, None]
        result = (np.diff(below, axis=0) / edges[1]).swapaxes(0, 1)
    return np.rint(result)


class OpenVLA:
    edges = np.linspace(-1, 1, 256)

    def __init__(self, episodes, tokenizer):
        actions, self.tokenizer = pooled(episodes, "action"), tokenizer
        self.low, self.high = np.quantile(actions, [0.01, 0.99], axis=0)
        self.unused = actions.min(axis=0) == actions.max(axis=0)
        self.arm = np.arange(actions.shape[1]) < actions.shape[1] - 1

    def sample(self, episode, t):
        action = episode["action"][t]
        scaled = np.clip(2 * (action - self.low) / (self.high - self.low + 1e-8) - 1, -1, 1)
        scaled = np.where(self.unused, 0, np.where(self.arm, scaled, action))
        prompt = f"In: What action should the robot take to {episode['task'][t].lower()}?\nOut:"
        ids = [*self.tokenizer.encode(prompt).ids, 29871]
        return {
            "image": centre(lanczos(episode["images"]["image"][t], 224), 0.9),
            "action": 32000 - np.digitize(scaled.astype(np.float32).clip(-1, 1), self.edges),
            "task": np.array(ids),
            "task_mask": np.ones(len(ids), bool),
        }

    def commands(self, ids, state):
        scaled = ((self.edges[:-1] + self.edges[1:]) / 2)[np.clip(32000 - ids - 1, 0, 254)]
        return np.where(self.arm, (scaled + 1) * (self.high - self.low) / 2 + self.low, scaled)


class Pi0:
    def __init__(self, episodes, tokenizer):
        chunks = np.concatenate([self.relative(e, t)[0] for e in episodes for t in range(len(e["action"]))])
        states, self.tokenizer = pooled(episodes, "state"), tokenizer
        self.mean, self.spread = chunks.mean(axis=0), chunks.std(axis=0) + 1e-6
        self.state_mean, self.state_spread = states.mean(axis=0), states.std(axis=0) + 1e-6

    def relative(self, episode, t):
        actions, real = chunk(episode["action"].astype(np.float64), t, 50)
        actions[:, :-1] -= episode["state"][t, : actions.shape[1] - 1]
        return actions, real

    def sample(self, episode, t):
        actions, real = self.relative(episode, t)
        prompt = episode["task"][t].strip().replace("_", " ").replace("\n", " ")
        newline = self.tokenizer.encode("\n", add_special_tokens=False).ids
        ids, is_text = fill(self.tokenizer.encode(prompt).ids + newline, 48)
        return {
            **{name: black_bars(frames[t]) / 255 * 2 - 1 for name, frames in episode["images"].items()},
            "state": widen((episode["state"][t] - self.state_mean) / self.state_spread, 32),
            "action": widen((actions - self.mean) / self.spread, 32),
            "action_mask": real,
            "task": ids,
            "task_mask": is_text,
        }

    def commands(self, output, state):
        actions = output[..., : len(self.mean)] * self.spread + self.mean
        actions[..., :-1] += state[: len(self.mean) - 1]
        return actions


class Octo:
    def __init__(self, episodes, tokenizer):
        actions, self.tokenizer = pooled(episodes, "action"), tokenizer
        self.mean, self.std = actions.mean(axis=0), actions.std(axis=0)
        self.arm = np.arange(actions.shape[1]) < actions.shape[1] - 1

    def sample(self, episode, t):
        last = len(episode["action"]) - 1
        steps, ahead = np.array([t - 1, t]), np.arange(4)
        seen = np.maximum(steps, 0)
        actions = episode["action"][np.minimum(seen[:, None] + ahead, last)]
        wrist = episode["images"].get("image_wrist")
        ids = self.tokenizer.encode(episode["task"][t]).ids
        # T5's end marker outlasts a cut.
        ends = int(ids[-1] == self.tokenizer.token_to_id("</s>"))
        ids, is_text = fill(ids if len(ids) <= 16 else ids[: 16 - ends] + ids[len(ids) - ends :], 16)
        return {
            "image_primary": np.stack([centre(lanczos(episode["images"]["image_primary"][s], 256), 0.9) for s in seen]),
            "image_primary_mask": steps >= 0,
            "image_wrist": np.stack(
                [np.zeros((128, 128, 3)) if wrist is None else lanczos(wrist[s], 128) for s in seen]
            ),
            "image_wrist_mask": (steps >= 0) & (wrist is not None),
            "action": np.where(self.arm, (actions - self.mean) / (self.std + 1e-8), actions),
            "action_mask": (steps >= 0)[:, None] & (steps[:, None] + ahead <= last + 1),
            "task": ids,
            "task_mask": is_text,
        }

    def commands(self, output, state):
        return np.where(self.arm, output * self.std + self.mean, output)


def between(values, low, high):
    still = np.abs(high - low) <= 1e-8 + 1e-5 * np.abs(low)
    return np.where(still, 0, 2 * (values - low) / np.where(still, 1, high - low) - 1).clip(-1, 1)


class Gr00t:
    def __init__(self, episodes, tokenizer):
        self.bounds = {key: np.quantile(pooled(episodes, key), [0.01, 0.99], axis=0) for key in ("state", "action")}

    def image(self, image):
        image = short_side(image)
        height, width = (int(side * 0.95) for side in image.shape[:2])
        top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
        return short_side(image[top : top + height, left : left + width])

    def sample(self, episode, t):
        (actions, real), state = chunk(episode["action"], t, 16), episode["state"][t]
        return {
            **{name: self.image(frames[t]) for name, frames in episode["images"].items()},
            "state": widen(between(state, *self.bounds["state"]), 132),
            "state_dim_mask": np.arange(132) < len(state),
            "action": widen(between(actions, *self.bounds["action"]), 132),
            "action_mask": real,
            "action_dim_mask": np.tile(np.arange(132) < actions.shape[1], (16, 1)),
            "task": re.sub(r"[^\w\s]", "", episode["task"][t].lower()),
        }

    def commands(self, output, state):
        low, high = self.bounds["action"]
        return (output[..., : len(low)].clip(-1, 1) + 1) / 2 * (high - low) + low


class SmolVLA:
    def __init__(self, episodes, tokenizer):
        self.tokenizer = tokenizer
        self.mean = {key: pooled(episodes, key).mean(axis=0) for key in ("state", "action")}
        self.std = {key: pooled(episodes, key).std(axis=0) for key in ("state", "action")}

    def image(self, image):
        size = scaled_to_fit(image, 512)
        rows, columns = ((np.arange(new) + 0.5) * old / new - 0.5 for old, new in zip(image.shape, size, strict=False))
        padded = np.pad(sampled(image, rows, columns) / 255, [(512 - size[0], 0), (512 - size[1], 0), (0, 0)])
        return padded.transpose(2, 0, 1) * 2 - 1

    def sample(self, episode, t):
        actions, real = chunk(episode["action"], t, 50)
        task = episode["task"][t]
        ids = self.tokenizer.encode(task if task.endswith("\n") else task + "\n").ids
        return {
            **{name: self.image(frames[t]) for name, frames in episode["images"].items()},
            "observation.state": widen((episode["state"][t] - self.mean["state"]) / (self.std["state"] + 1e-8), 32),
            "action": widen((actions - self.mean["action"]) / (self.std["action"] + 1e-8), 32),
            "action_mask": real,
            "task": np.array(ids + [self.tokenizer.token_to_id("<|im_end|>")] * (48 - len(ids))),
            "task_mask": np.arange(48) < len(ids),
        }

    def commands(self, output, state):
        return output[..., : len(self.mean["action"])] * self.std["action"] + self.mean["action"]


class Pi05(Pi0):
    def __init__(self, episodes, tokenizer):
        chunks = np.concatenate([self.relative(e, t)[0] for e in episodes for t in range(len(e["action"]))])
        self.tokenizer = tokenizer
        self.bounds = {
            "action": np.quantile(chunks, [0.01, 0.99], axis=0),
            "state": np.quantile(pooled(episodes, "state"), [0.01, 0.99], axis=0),
        }
        low, high = self.bounds["action"]
        self.spread = (high - low + 1e-6) / 2
        self.mean = low + self.spread

    def relative(self, episode, t):
        """The difference is float32, as the recording is. That shows where a joint hardly moves."""
        actions, real = super().relative(episode, t)
        return actions.astype(episode["action"].dtype).astype(np.float64), real

    def scaled(self, key, values):
        low, high = self.bounds[key]
        return (values - low) / (high - low + 1e-6) * 2 - 1

    def bins(self, state):
        return " ".join(map(str, np.digitize(state, np.linspace(-1, 1, 257)[:-1]) - 1))

    def sample(self, episode, t):
        (actions, real), state = self.relative(episode, t), self.scaled("state", episode["state"][t])
        task = episode["task"][t].strip().replace("_", " ").replace("\n", " ")
        ids, is_text = fill(self.tokenizer.encode(f"Task: {task}, State: {self.bins(state)};\nAction: ").ids, 200)
        return {
            **{name: black_bars(frames[t]) / 255 * 2 - 1 for name, frames in episode["images"].items()},
            "state": widen(state, 32),
            "action": widen(self.scaled("action", actions), 32),
            "action_mask": real,
            "task": ids,
            "task_mask": is_text,
        }


class OpenVLAOFT:
    def __init__(self, episodes, tokenizer):
        self.tokenizer, self.seen = tokenizer, {key: pooled(episodes, key) for key in ("state", "action")}
        self.bounds = {key: np.quantile(values, [0.01, 0.99], axis=0) for key, values in self.seen.items()}
        self.arm = np.arange(self.seen["action"].shape[1]) < self.seen["action"].shape[1] - 1

    def scaled(self, key, values, mask):
        low, high = self.bounds[key]
        scaled = np.where(mask, np.clip(2 * (values - low) / (high - low + 1e-8) - 1, -1, 1), values)
        return np.where(np.ptp(self.seen[key], axis=0) == 0, 0, scaled)

    def sample(self, episode, t):
        actions, real = chunk(episode["action"], t, 8)
        prompt = f"In: What action should the robot take to {episode['task'][t].lower()}?\nOut:"
        ids, wrist = [*self.tokenizer.encode(prompt).ids, 29871], episode["images"].get("wrist_image")
        return {
            "wrist_image": np.zeros((224, 224, 3)),
            **{name: centre(lanczos(frames[t], 224), 0.9) for name, frames in episode["images"].items()},
            "wrist_image_mask": np.array(wrist is not None),
            "state": self.scaled("state", episode["state"][t], True),
            "action": self.scaled("action", actions, self.arm),
            "action_mask": real,
            "task": np.array(ids),
            "task_mask": np.ones(len(ids), bool),
        }

    def commands(self, output, state):
        low, high = self.bounds["action"]
        return np.where(self.arm, (output + 1) / 2 * (high - low + 1e-8) + low, output)


def standardised(image):
    return ((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)


class ACT(SmolVLA):
    def sample(self, episode, t):
        actions, real = chunk(episode["action"], t, 100)
        return {
            **{name: standardised(frames[t]) for name, frames in episode["images"].items()},
            "observation.state": (episode["state"][t] - self.mean["state"]) / (self.std["state"] + 1e-8),
            "action": (actions - self.mean["action"]) / (self.std["action"] + 1e-8),
            "action_mask": real,
        }


class Diffusion:
    def __init__(self, episodes, tokenizer):
        self.low = {key: pooled(episodes, key).min(axis=0) for key in ("state", "action")}
        ranges = {key: np.ptp(pooled(episodes, key), axis=0) for key in self.low}
        self.range = {key: np.where(values == 0, 1e-8, values) for key, values in ranges.items()}

    def sample(self, episode, t):
        length, seen, wanted = len(episode["action"]), [max(t - 1, 0), t], np.arange(t - 1, t + 63)
        actions = episode["action"][wanted.clip(0, length - 1)]
        observed = {
            name: np.stack([standardised(frames[s]) for s in seen]) for name, frames in episode["images"].items()
        }
        observed["observation.state"] = 2 * (episode["state"][seen] - self.low["state"]) / self.range["state"] - 1
        return {
            **observed,
            **{f"{key}_mask": np.array([t > 0, True]) for key in observed},
            "action": 2 * (actions - self.low["action"]) / self.range["action"] - 1,
            "action_mask": (wanted >= 0) & (wanted < length),
        }

    def commands(self, output, state):
        return (output + 1) / 2 * self.range["action"] + self.low["action"]


class Pi0Fast(Pi05):
    """`bpe` and `least` are those of the FAST tokenizer."""

    def __init__(self, episodes, tokenizer, bpe, least):
        super().__init__(episodes, tokenizer)
        self.bpe, self.least = bpe, least
        self.first = tokenizer.get_vocab_size() - 129
        self.opening, self.closing = (
            tokenizer.encode(text, add_special_tokens=False).ids for text in ("Action: ", "|")
        )

    def sample(self, episode, t):
        (actions, real), state = self.relative(episode, t), self.scaled("state", episode["state"][t])
        task = episode["task"][t].lower().strip().replace("_", " ")
        prompt = self.tokenizer.encode(f"Task: {task}, State: {self.bins(state)};\n").ids
        self.rounded = np.around(dct(self.scaled("action", actions), axis=0, norm="ortho") * 10)
        codes = self.bpe.encode("".join(chr(int(value) - self.least) for value in self.rounded.flat)).ids
        answer = [
            *self.opening,
            *(self.first - code for code in codes),
            *self.closing,
            self.tokenizer.token_to_id("<eos>"),
        ]
        (ids, is_text), (sequence, is_real) = fill(prompt, 250), fill(prompt + answer, 250)
        return {
            **{name: black_bars(frames[t]) / 255 * 2 - 1 for name, frames in episode["images"].items()},
            "state": widen(state, 32),
            "action": np.array(answer),
            "action_window_mask": real,
            "task": ids,
            "task_mask": is_text,
            "sequence": sequence,
            "sequence_mask": is_real,
            "sequence_loss_mask": is_real & ~is_text,
        }

    def commands(self, ids, state):
        """For the answer of the last sample."""
        return super().commands(idct(self.rounded / 10, axis=0, norm="ortho"), state)


def as_matrices(vectors):
    """Of a position and a rotation vector."""
    matrices = np.tile(np.eye(4), (len(vectors), 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = Rotation.from_rotvec(vectors[:, 3:6]).as_matrix(), vectors[:, :3]
    return matrices


def in_6d(vectors, origin=None):
    """Position, two rows and the rest, as seen from the tool at `origin`."""
    matrices = as_matrices(vectors.astype(np.float64))
    if origin is not None:
        matrices = np.linalg.inv(as_matrices(origin[None].astype(np.float64))) @ matrices
    return np.concatenate([matrices[:, :3, 3], matrices[:, 0, :3], matrices[:, 1, :3], vectors[:, 6:]], axis=1)


def from_6d(vectors, origin):
    first = vectors[:, 3:6] / np.linalg.norm(vectors[:, 3:6], axis=1, keepdims=True)
    second = vectors[:, 6:9] - np.sum(first * vectors[:, 6:9], axis=1, keepdims=True) * first
    second /= np.linalg.norm(second, axis=1, keepdims=True)
    matrices = np.tile(np.eye(4), (len(vectors), 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = np.stack([first, second, np.cross(first, second)], 1), vectors[:, :3]
    matrices = as_matrices(origin[None].astype(np.float64)) @ matrices
    turns = Rotation.from_matrix(matrices[:, :3, :3]).as_rotvec()
    return np.concatenate([matrices[:, :3, 3], turns, vectors[:, 9:]], axis=1)


def in_tool_frame(episode, t):
    actions, real = chunk(episode["action"], t, 16)
    return in_6d(actions, episode["state"][t]), real


class UMI:
    def __init__(self, episodes, tokenizer):
        frames = [self.relative(episode, t) for episode in episodes for t in range(len(episode["action"]))]
        seen = {key: np.concatenate([f[key][f[f"{key}_mask"]] for f in frames]) for key in ("state", "action")}
        self.bounds = {key: (values.min(axis=0), values.max(axis=0)) for key, values in seen.items()}

    def relative(self, episode, t):
        actions, real = in_tool_frame(episode, t)
        history = in_6d(episode["state"][[max(t - 1, 0), t]], episode["state"][t])
        return {"action": actions, "action_mask": real, "state": history, "state_mask": np.array([t > 0, True])}

    def image(self, image):
        image = short_side(image, 224)
        top, left = ((side - 224) // 2 for side in image.shape[:2])
        return image[top : top + 224, left : left + 224].transpose(2, 0, 1) / 255

    def sample(self, episode, t):
        sample = self.relative(episode, t)
        for key, (low, high) in self.bounds.items():
            for dims in (slice(0, 3), slice(9, None)):
                sample[key][:, dims] = 2 * (sample[key][:, dims] - low[dims]) / (high - low)[dims] - 1
        for name, frames in episode["images"].items():
            sample[name] = np.stack([self.image(frames[s]) for s in (max(t - 1, 0), t)])
            sample[f"{name}_mask"] = sample["state_mask"]
        return sample

    def commands(self, output, state):
        low, high = self.bounds["action"]
        actions = (output + 1) / 2 * (high - low) + low
        actions[:, 3:9] = output[:, 3:9]
        return from_6d(actions, state)


class Gr00tEEF(Gr00t):
    def __init__(self, episodes, tokenizer):
        super().__init__([self.converted(episode) for episode in episodes], tokenizer)
        chunks = [in_tool_frame(episode, t) for episode in episodes for t in range(len(episode["action"]))]
        poses = np.ma.array([c[:, :9] for c, _ in chunks], mask=[np.tile(~real[:, None], 9) for _, real in chunks])
        rest = [np.tile(bound[9:], (16, 1)) for bound in self.bounds["action"]]
        ends = poses.min(axis=0).filled(0), poses.max(axis=0).filled(0)
        self.bounds["action"] = [np.concatenate(pair, axis=1) for pair in zip(ends, rest, strict=True)]

    def converted(self, episode):
        return {**episode, "state": in_6d(episode["state"]), "action": in_6d(episode["action"])}

    def sample(self, episode, t):
        actions = between(in_tool_frame(episode, t)[0], *self.bounds["action"])
        return {**super().sample(self.converted(episode), t), "action": widen(actions, 132)}

    def commands(self, output, state):
        low, high = self.bounds["action"]
        return from_6d((output[:, : low.shape[1]].clip(-1, 1) + 1) / 2 * (high - low) + low, state)


POLICIES = {
    "act": ACT,
    "diffusion": Diffusion,
    "gr00t": Gr00t,
    "gr00t-eef": Gr00tEEF,
    "octo": Octo,
    "openvla": OpenVLA,
    "openvla-oft": OpenVLAOFT,
    "pi0": Pi0,
    "pi0-fast": Pi0Fast,
    "pi05": Pi05,
    "smolvla": SmolVLA,
    "umi": UMI,
}
