"""Each preset's `apply` and `invert` for one 480x640 camera, as an engineer would write them for speed.

Nothing is checked, and all that can be is worked out once. The picture goes through the fastest library that gives
the preset's values: OpenCV where it has the filter, cykooz.resizer for antialiased bilinear, and BLAS for Lanczos3
in floats, which neither does as fast. Each function takes the fitted statistics and a tokenizer, and gives
`serve(picture, state, task, predicted)`, which returns the model's inputs and the robot's commands.
"""

import re

import cv2
import cykooz_resizer as cykooz
import numpy as np

HEIGHT, WIDTH = 480, 640
cv2.setNumThreads(1)


def lanczos_blocks(old, new, channels):
    """The antialiased filter's matrix, as (new values, old values, weights) for eight new pixels at a time."""
    distances = (np.arange(old) + 0.5) * new / old - (np.arange(new)[:, None] + 0.5)
    matrix = np.where(np.abs(distances) < 3, np.sinc(distances) * np.sinc(distances / 3), 0)
    matrix = np.kron(matrix / matrix.sum(axis=1, keepdims=True), np.eye(channels)).astype(np.float32)
    for start in range(0, len(matrix), 8 * channels):
        rows = slice(start, start + 8 * channels)
        used = np.flatnonzero(matrix[rows].any(axis=0))
        columns = slice(used[0], used[-1] + 1)
        yield rows, columns, matrix[rows, columns].copy()


def lanczos_then_centre(side):
    """Lanczos3, rounded once, and then the centre 0.9 of the area at the same size."""
    shapes = ((HEIGHT, WIDTH * 3), (side, WIDTH * 3), (side, side * 3))
    floats, halfway, blended = (np.empty(shape, np.float32) for shape in shapes)
    products = [(weights, floats[old], halfway[new]) for new, old, weights in lanczos_blocks(HEIGHT, side, 1)]
    products += [(halfway[:, old], w.T.copy(), blended[:, new]) for new, old, w in lanczos_blocks(WIDTH, side, 3)]
    margin = (1 - 0.9**0.5) / 2 * side
    centre = bilinear((side, side), (side, side), cykooz.CropBox(margin, margin, *[side - 2 * margin] * 2))

    def resize(picture):
        floats[:] = picture.reshape(HEIGHT, -1)
        for left, right, out in products:
            np.matmul(left, right, out=out)
        return centre(cv2.add(blended, 0, dtype=cv2.CV_8U))

    return resize


def bilinear(before, after, box=None):
    resizer, target = cykooz.Resizer(), cykooz.ImageData(*after[::-1], cykooz.PixelType.U8x3)
    options = cykooz.ResizeOptions(cykooz.ResizeAlg.convolution(cykooz.FilterType.bilinear), crop_box=box)

    def resize(picture):
        resizer.resize(cykooz.ImageData(*before[::-1], cykooz.PixelType.U8x3, picture.tobytes()), target, options)
        return np.frombuffer(target.get_buffer(), np.uint8).reshape(*after, 3)

    return resize


def signed(pixels, out):
    """From -1 to 1, in one pass."""
    cv2.addWeighted(pixels, 2 / 255, pixels, 0, -1, out, cv2.CV_32F)


def widened(vector, width):
    wide = np.zeros(width, np.float32)
    wide[: len(vector)] = vector
    return wide


def padded(ids, length, pad=0):
    return {"task": np.array(ids[:length] + [pad] * (length - len(ids))), "task_mask": np.arange(length) < len(ids)}


def floats_of(statistics, *names):
    return [statistics[name].astype(np.float32) for name in names]


def gr00t(statistics, _):
    (state_low, state_high), (low, high) = (floats_of(statistics[key], "q01", "q99") for key in ("state", "action"))
    state_scale, half = 2 / (state_high - state_low), (high - low) / 2
    real, punctuation = np.arange(132) < len(state_low), re.compile(r"[^\w\s]")

    def serve(picture, state, task, predicted):
        small = cv2.resize(picture, (341, 256), interpolation=cv2.INTER_AREA)
        inputs = {
            "camera": cv2.resize(small[6:249, 9:332], (340, 256), interpolation=cv2.INTER_AREA),
            "state": widened(((state - state_low) * state_scale - 1).clip(-1, 1), 132),
            "state_dim_mask": real,
            "task": punctuation.sub("", task.lower()),
        }
        return inputs, (predicted[:, : len(low)].clip(-1, 1) + 1) * half + low

    return serve


def openvla(statistics, tokenizer):
    resize, (low, high) = lanczos_then_centre(224), floats_of(statistics["action"], "q01", "q99")
    low[-1], high[-1] = -1, 1
    edges, half = np.linspace(-1, 1, 256, dtype=np.float32), (high - low) / 2
    centres = (edges[:-1] + edges[1:]) / 2

    def serve(picture, state, task, predicted):
        ids = [*tokenizer.encode(f"In: What action should the robot take to {task.lower()}?\nOut:").ids, 29871]
        inputs = {"image": resize(picture), **padded(ids, len(ids))}
        return inputs, (centres.take(31999 - predicted, mode="clip") + 1) * half + low

    return serve


def octo(statistics, tokenizer):
    resize, (mean, std) = lanczos_then_centre(256), floats_of(statistics["action"], "mean", "std")
    mean[-1], std[-1] = 0, 1
    no_wrist = {"image_wrist": np.zeros((2, 128, 128, 3), np.uint8), "image_wrist_mask": np.zeros(2, bool)}
    last = None

    def serve(picture, state, task, predicted):
        nonlocal last
        earlier, last = last, resize(picture)
        inputs = {
            "image_primary": np.stack([last if earlier is None else earlier, last]),
            "image_primary_mask": np.array([earlier is not None, True]),
            **no_wrist,
            **padded(tokenizer.encode(task).ids, 16),
        }
        return inputs, predicted * std + mean

    return serve


def pi0(statistics, tokenizer):
    resize, newline = bilinear((HEIGHT, WIDTH), (168, 224)), tokenizer.encode("\n").ids
    (state_mean, state_std), (mean, std) = (floats_of(statistics[key], "mean", "std") for key in ("state", "action"))
    state_std, std = state_std + np.float32(1e-6), std + np.float32(1e-6)

    def serve(picture, state, task, predicted):
        canvas = np.empty((224, 224, 3), np.float32)
        canvas[:28] = canvas[196:] = -1
        signed(resize(picture), canvas[28:196])
        ids = tokenizer.encode(task.strip().replace("_", " ").replace("\n", " ")).ids + newline
        inputs = {"camera": canvas, "state": widened((state - state_mean) / state_std, 32), **padded(ids, 48)}
        commands = predicted[:, : len(mean)] * std + mean
        commands[:, :-1] += state[:-1]
        return inputs, commands

    return serve


def smolvla(statistics, tokenizer):
    state_mean, state_std = floats_of(statistics["observation.state"], "mean", "std")
    (mean, std), pad = floats_of(statistics["action"], "mean", "std"), tokenizer.token_to_id("<|im_end|>")

    def serve(picture, state, task, predicted):
        canvas = np.empty((3, 512, 512), np.float32)
        canvas[:, :128] = -1
        for plane, out in zip(cv2.split(cv2.resize(picture, (512, 384))), canvas[:, 128:], strict=True):
            signed(plane, out)
        inputs = {
            "camera": canvas,
            "observation.state": widened((state - state_mean) / state_std, 32),
            **padded(tokenizer.encode(task.strip("\n") + "\n").ids, 48, pad),
        }
        return inputs, predicted[:, : len(mean)] * std + mean

    return serve
