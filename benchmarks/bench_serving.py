"""One `apply` and `invert` of the pi0 preset with three 480x640 cameras, beside the same in Pillow and numpy.

PaliGemma's tokenizer is gated, so both sides use GPT-2's.
"""

import time

import numpy as np
import tokenizers
from PIL import Image

import refold
from benchmarks.harness import report
from refold import Field
from refold.testing import make_dataset

CAMERAS = [f"observation.images.{name}" for name in ("cam_high", "cam_left_wrist", "cam_right_wrist")]
TOKENIZER = "openai-community/gpt2"
WIDTH, CALLS = 14, 2000


def by_hand(statistics):
    """What a careful engineer would write: nothing is checked, and all that can be is worked out once."""
    tokenizer = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    newline = tokenizer.encode("\n").ids
    mean, spread = ({key: statistics[key][name].astype(np.float32) for key in statistics} for name in ("mean", "std"))
    spread = {key: std + np.float32(1e-6) for key, std in spread.items()}

    def serve(observation, predicted):
        inputs = {}
        for key in CAMERAS:
            image = Image.fromarray(observation[key])
            shrink = max(image.width / 224, image.height / 224)
            width, height = int(image.width / shrink), int(image.height / shrink)
            canvas = Image.new("RGB", (224, 224))
            canvas.paste(image.resize((width, height), Image.BILINEAR), ((224 - width) // 2, (224 - height) // 2))
            inputs[key] = np.multiply(np.asarray(canvas), np.float32(2 / 255), dtype=np.float32)
            inputs[key] -= 1
        state = observation["observation.state"]
        inputs["state"] = np.zeros(32, np.float32)
        inputs["state"][:WIDTH] = (state - mean["state"]) / spread["state"]
        ids = tokenizer.encode(observation["task"].strip().replace("_", " ").replace("\n", " ")).ids + newline
        inputs["task"] = np.array(ids[:48] + [0] * (48 - len(ids)))
        inputs["task_mask"] = np.arange(48) < len(ids)

        actions = predicted[:, :WIDTH] * spread["action"] + mean["action"]
        actions[:, :-1] += state[:-1]
        return inputs, actions

    return serve


def with_refold(recipe):
    def serve(observation, predicted):
        inputs, trace = recipe.apply(observation)
        return inputs, recipe.invert({"action": predicted}, trace)["action"]

    return serve


def prepare():
    """The two contenders, and the arguments of some calls."""
    fields = [Field(key, "image", "uint8", (480, 640, 3)) for key in CAMERAS]
    fields += [Field(key, shape=(WIDTH,)) for key in ("observation.state", "action")]
    dataset = make_dataset([*fields, Field("task", "text", "string")])
    recipe = refold.Recipe.load("pi0", tokenizer=TOKENIZER).fit(dataset)
    frames = [episode.frame(t) for episode in dataset for t in range(len(episode))]
    predicted = np.random.default_rng(0).normal(size=(50, 32)).astype(np.float32)
    calls = [({key: frame[key] for key in frame if key != "action"}, predicted) for frame in frames]
    return [with_refold(recipe), by_hand(recipe.statistics())], calls


def main():
    contenders, calls = prepare()
    for call in calls:
        (ours, our_actions), (theirs, their_actions) = (serve(*call) for serve in contenders)
        assert ours.keys() == theirs.keys()
        for key in ours:
            np.testing.assert_allclose(ours[key], theirs[key], atol=2.01 / 255 if key in CAMERAS else 1e-5)
        np.testing.assert_allclose(our_actions, their_actions, atol=1e-5)

    milliseconds = np.empty((len(contenders), CALLS))
    # In turns of 50 calls, so that both meet the same machine.
    for start in range(0, CALLS, 50):
        for own, serve in zip(milliseconds, contenders, strict=True):
            for number in range(start, start + 50):
                began = time.perf_counter()
                serve(*calls[number % len(calls)])
                own[number] = (time.perf_counter() - began) * 1000
    for name, percent, target in (("median", 50, 2.5), ("99th percentile", 99, None)):
        ours, theirs = np.percentile(milliseconds, percent, axis=1)
        detail = f"{ours:.2f} ms against {theirs:.2f} ms"
        report(f"pi0 apply and invert, {name}", theirs / ours, "times Pillow and numpy", detail, at_least=target)
