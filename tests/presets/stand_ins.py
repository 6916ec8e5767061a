"""What stands in for a policy's tokenizer and its data where a test may download nothing."""

import itertools
import json
import re

import numpy as np
from PIL import Image

import refold
from refold import Field
from refold.recipe import presets
from refold.testing import make_dataset

TASKS = ("  Put the RED_cup\ndown, please! ", "öffne die Tür\n", "Stop.")
NEED_POSES = ("gr00t-eef", "umi")


def write_tokenizer(folder):
    """One token for each character after a begin marker, in a vocabulary as large as Llama's.

    Only OpenVLA and FAST use the high ids. The folder `short` has a copy without them, which is much quicker to load.
    """
    (folder / "short").mkdir()
    _write_tokenizer(folder / "short", 0)
    return _write_tokenizer(folder, 32000)


def _write_tokenizer(folder, size):
    pieces = ["<|im_end|>", "<s>", *map(chr, range(256))]
    pieces += ["<eos>"] if size else []
    pieces += [f"<unused{number}>" for number in range(len(pieces), size)]
    begin, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": {piece: number for number, piece in enumerate(pieces)}, "merges": []},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [begin, text],
            "pair": [begin, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<|im_end|>"}))
    return folder / "tokenizer.json"


def from_library(tokenizer):
    """The library's own object, in its releases before and after 1.0."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def tokenizer_for(name, tokenizer):
    if "- tokenize:" not in presets.text(name):
        return None
    return tokenizer if name.startswith(("openvla", "pi0-fast")) else tokenizer.parent / "short"


def load(name, tokenizer, vectors=("action", "*state"), **options):
    """Where the preset needs poses, the first six dimensions of `vectors` are declared as one."""
    recipe = refold.Recipe.load(name, tokenizer=tokenizer_for(name, tokenizer), **options)
    if name not in NEED_POSES:
        return recipe
    parts = {"parts": {"tool": {"span": [0, 6], "pose": "rotvec"}}}
    return refold.Recipe.from_dict({**recipe.to_dict(), "fields": dict.fromkeys(vectors, parts)})


def uncommented(name, word):
    """A preset's text with the optional steps that hold `word` taken."""
    text, count = re.subn(rf"(?m)^  # (- .*(?:{word}).*)$", r"  \1", presets.text(name))
    assert count
    return text


def picture(rng, height, width):
    coarse = rng.integers(40, 216, (height // 6, width // 6, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))


def recordings(sizes=((270, 360), (90, 70)), encoding="png", lengths=(5, 3, 1)):
    """Two cameras, and an action with a joint that never moves."""
    rng = np.random.default_rng(0)
    cameras = dict(zip(("observation/image", "observation/wrist_image"), sizes, strict=False))
    fields = [Field(key, "image", "uint8", (*size, 3), encoding) for key, size in cameras.items()]
    fields += [Field("observation/state", shape=(8,)), Field("action", shape=(7,)), Field("reward")]
    episodes = []
    for task, length in zip(itertools.cycle(TASKS), lengths):
        action = rng.normal(0.3, 0.5, (length, 7))
        action[:, 2], action[:, -1] = 0.25, rng.random(length)
        episodes.append(
            {
                **{key: [picture(rng, *size) for _ in range(length)] for key, size in cameras.items()},
                "observation/state": rng.normal(size=(length, 8)),
                "action": action,
                "reward": np.zeros(length),
                "language_instruction": [task] * length,
            }
        )
    return make_dataset([*fields, Field("language_instruction", "text", "string")], episodes)
