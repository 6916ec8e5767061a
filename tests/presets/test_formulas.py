"""Each policy's preset against its formulas.

PaliGemma's tokenizer is gated and OpenVLA's is Llama's, so on the samples GPT-2's stands in for both. Octo and
SmolVLA run there with their own. Without samples, all take a made-up one.
"""

import functools
import itertools
import json

import numpy as np
import pytest
from tokenizers import Tokenizer

import refold
from refold import Field
from refold.demo import demo_dataset
from refold.recipe.files import parse_yaml
from refold.testing import make_dataset
from refold.tokens.bpe import SYMBOLS
from refold.tokens.fast import FastDefinition
from tests.presets.plain import POLICIES, between, chunk
from tests.presets.stand_ins import NEED_POSES, from_library, load, recordings, uncommented

OPEN_TOKENIZERS = {
    "openvla": "openai-community/gpt2",
    "openvla-oft": "openai-community/gpt2",
    "pi0": "openai-community/gpt2",
    "pi05": "openai-community/gpt2",
    "octo": "google-t5/t5-base",
    "smolvla": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
}
# The most that a pixel may differ, out of 255: each resampling rounds on both sides.
LEVELS = {"smolvla": 1, "act": 0, "diffusion": 0}


@functools.cache
def plain_tokenizer(name_or_file):
    load_it = Tokenizer.from_pretrained if isinstance(name_or_file, str) else Tokenizer.from_file
    return from_library(load_it(str(name_or_file)))


@pytest.fixture(scope="module")
def demo():
    return demo_dataset(train=2, val=0)


def plain_episodes(name, dataset, primary, wrist=None):
    schema = dataset.schema
    cameras = {key: key for key, field in schema.items() if field.kind == "image"}
    cameras = {
        "openvla": {"image": primary},
        "openvla-oft": {"image": primary, "wrist_image": wrist},
        "octo": {"image_primary": primary, "image_wrist": wrist},
    }.get(name, cameras)
    state, task = ("observation.state", "task") if "task" in schema else ("observation/state", "language_instruction")
    return [
        {
            "images": {camera: _Frames(episode, key) for camera, key in cameras.items() if key},
            "state": episode[state],
            "action": episode["action"],
            "task": episode[task],
        }
        for episode in dataset
    ]


class _Frames:
    def __init__(self, episode, key):
        self.episode, self.key = episode, key

    def __getitem__(self, t):
        return self.episode.frame(int(t))[self.key]


def fast_tokenizer_of(recipe):
    """The merges that were fitted, in the library's own tokenizer, and the least coefficient."""
    states = [
        own["state"] for fit in recipe.fits.values() for own in fit.states.values() if own["name"] == "fast_tokens"
    ]
    for fast in map(FastDefinition.unpack, states):
        spec = json.loads(fast.bpe.text)
        # tokenizers 1.0 would take a raw control character in the vocabulary for its byte.
        vocabulary = {
            f"unused{id}" if set(token) - {*SYMBOLS.values()} else token: id
            for token, id in spec["model"]["vocab"].items()
        }
        spec["model"]["vocab"] = vocabulary
        return from_library(Tokenizer.from_str(json.dumps(spec))), fast.min_token
    return ()


def assert_follows_formulas(name, recipe, dataset, tokenizer, *cameras, checked=3):
    episodes = plain_episodes(name, dataset, *cameras)
    numbers = [n for n, episode in enumerate(episodes) if any(episode["task"]) or not name.startswith("openvla")]
    recipe = recipe.fit(dataset)
    policy = POLICIES[name](episodes, tokenizer, *fast_tokenizer_of(recipe))
    plan, rng = recipe.plan(dataset.schema), np.random.default_rng(0)
    for number in numbers[:checked]:
        source = dataset[number]
        output, last = plan.run(source), len(source) - 1
        for t in sorted({0, max(0, last - 1), last}):
            found, expected = output.frame(t), policy.sample(episodes[number], t)
            assert found.keys() == expected.keys()
            for key, field in plan.schema.items():
                assert np.shape(found[key]) == np.shape(expected[key]), key
                if field.kind == "image":
                    level = 1 if field.dtype == "uint8" else (1 if name == "umi" else 2) / 255
                    assert (
                        np.abs(found[key] - expected[key].astype(float)).max() <= LEVELS.get(name, 2) * level + 1e-6
                    ), key
                elif "float" in field.dtype:
                    np.testing.assert_allclose(found[key], expected[key], rtol=1e-5, atol=1e-5, err_msg=key)
                else:
                    np.testing.assert_array_equal(found[key], expected[key], err_msg=key)

        observation = {key: value for key, value in source.frame(last).items() if key != "action"}
        _, trace = recipe.stream().apply(observation)
        shape = np.shape(found["action"])
        emitted = rng.integers(31744, 32000, shape) if name == "openvla" else rng.normal(size=shape)
        emitted = found["sequence"] if name == "pi0-fast" else emitted
        commands = recipe.invert({"action": emitted}, trace)["action"]
        expected = policy.commands(emitted, episodes[number]["state"][last])
        np.testing.assert_allclose(commands, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", POLICIES)
def test_on_two_cameras(name, tokenizer):
    cameras = ("observation/image", "observation/wrist_image")
    dataset = recordings([(60, 80), (45, 35)], lengths=(20, 18, 1)) if name in NEED_POSES else recordings()
    assert_follows_formulas(name, load(name, tokenizer), dataset, plain_tokenizer(tokenizer), *cameras)


@pytest.mark.parametrize("name", [name for name in POLICIES if name not in NEED_POSES])
def test_on_the_demo_data(name, tokenizer, demo):
    plain = plain_tokenizer(tokenizer)
    assert_follows_formulas(name, load(name, tokenizer), demo, plain, "observation/image", checked=1)


BRIDGE, LIBERO, HUMANOID = "rlds/bridge_dataset", "rlds-schemas/libero_10_no_noops", "lerobot/g1_av1_v30"
CAMERAS = {
    BRIDGE: ["observation/image_0"],
    LIBERO: ["observation/image", "observation/wrist_image"],
    HUMANOID: ["observation.images.cam_high"],
}


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        *itertools.product(["gr00t", "octo", "openvla", "pi0", "smolvla"], CAMERAS),
        *itertools.product(["act", "diffusion", "openvla-oft", "pi05"], [LIBERO]),
    ],
)
@pytest.mark.slow
def test_on_the_usual_datasets(name, folder, samples):
    dataset = refold.open(samples / "data" / folder, split="train")
    model = OPEN_TOKENIZERS.get(name)
    recipe = refold.Recipe.load(name, tokenizer=model if name.startswith(("openvla", "pi0")) else None)
    plain = model and plain_tokenizer(model)
    assert_follows_formulas(name, recipe, dataset, plain, *CAMERAS[folder], checked=1)


def edited(text, tokenizer):
    return refold.Recipe.from_dict(parse_yaml(text.replace("google-t5/t5-base", str(tokenizer))))


@pytest.mark.parametrize(
    ("line", "recorded", "expected"),
    [("Bridge", [0.99, 0.7, 0.3, 0.01, 0.5, 1], [1, 0, 0, 0, 1, 1]), ("LIBERO", [-1, -1, 1, -1], [1, 1, 0, 1])],
)
def test_the_optional_lines_give_a_gripper_of_1_for_open(line, recorded, expected, tokenizer):
    fields = [Field("rgb", "image", "uint8", (8, 8, 3)), Field("action", shape=(2,)), Field("task", "text", "string")]
    count = len(recorded)
    action = np.stack([np.arange(count), recorded], axis=1)
    dataset = make_dataset(fields, [{"rgb": np.zeros((count, 8, 8, 3)), "action": action, "task": ["go"] * count}])
    plan = edited(uncommented("octo", f"# {line}"), tokenizer).fit(dataset).plan(dataset.schema)
    assert plan.run(dataset[0])["action"][:, 1, 0, -1].tolist() == expected
    assert (
        parse_yaml(uncommented("openvla", f"# {line}"))["prepare"]
        == parse_yaml(uncommented("octo", f"# {line}"))["prepare"]
    )


def test_gr00t_with_a_relative_arm(tokenizer):
    text = uncommented("gr00t", "delta|per_step").replace("keys: [action]\n", "keys: [action]\n      dims: [-1]\n")
    dataset = demo_dataset(train=3, val=0)
    recipe = edited(text, tokenizer).fit(dataset)
    chunks = [(chunk(e["action"], t, 16), e["observation/state"][t]) for e in dataset for t in range(len(e))]
    arms = np.array([np.where(real, actions[:, 0] - state[0], np.nan) for (actions, real), state in chunks])
    (actions, _), _ = chunks[0]
    grippers = np.quantile(np.concatenate([episode["action"][:, 1] for episode in dataset]), [0.01, 0.99])
    expected = [between(arms[0], np.nanmin(arms, axis=0), np.nanmax(arms, axis=0)), between(actions[:, 1], *grippers)]
    found = recipe.plan(dataset.schema).run(dataset[0]).frame(0)["action"]
    np.testing.assert_allclose(found[:, :2].T, expected, atol=1e-5)
    _, trace = recipe.apply({key: value for key, value in dataset[0].frame(0).items() if key != "action"})
    np.testing.assert_allclose(recipe.invert({"action": found}, trace)["action"][:, 0], actions[:, 0], atol=1e-5)
