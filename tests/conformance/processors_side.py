"""Runs beside lerobot: processors_side.py FOLDER VECTORS. No refold.

FOLDER has a dataset and each policy's statistics. Each policy's saved processors go there, and `answers.pickle`.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs import FeatureType, NormalizationMode
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.modeling_act import ACTTemporalEnsembler
from lerobot.policies.factory import make_policy_config, make_pre_post_processors
from lerobot.policies.molmoact2.molmoact2_hf_model.action_tokenizer import UniversalActionProcessor
from lerobot.utils.constants import IMAGENET_STATS
from lerobot.utils.feature_utils import dataset_to_policy_features
from transformers import AutoProcessor, PretrainedConfig

FOLDER, VECTORS = map(Path, sys.argv[1:])
RELATIVE = {
    "use_relative_actions": True,
    "action_feature_names": [*"abcdef", "gripper"],
    "text_tokenizer_name": str(VECTORS / "text_tokenizer"),
}
QUANTILES = {"VISUAL": NormalizationMode.IDENTITY, **dict.fromkeys(["STATE", "ACTION"], NormalizationMode.QUANTILES)}
FAST = {"action_tokenizer_name": str(VECTORS / "fast_tokenizer"), "normalization_mapping": QUANTILES}
OPTIONS = {"act": {}, "diffusion": {}, "pi05": RELATIVE, "pi0-fast": RELATIVE | FAST}


class FastConfig(PretrainedConfig):
    """The published folder brings FAST's class along. Here it is lerobot's copy, which has to be registered."""


def answers(name):
    meta = LeRobotDataset("local/made_up", FOLDER / "dataset").meta
    features = dataset_to_policy_features(meta.features)
    outputs = {key: feature for key, feature in features.items() if feature.type is FeatureType.ACTION}
    inputs = {key: feature for key, feature in features.items() if key not in outputs}
    config = make_policy_config(
        name.replace("-", "_"), device="cpu", input_features=inputs, output_features=outputs, **OPTIONS[name]
    )
    given = json.loads((FOLDER / f"{name}.json").read_text()) | dict.fromkeys(meta.camera_keys, IMAGENET_STATS)
    stats = {key: {n: torch.tensor(v, dtype=torch.float32) for n, v in own.items()} for key, own in given.items()}
    before, after = make_pre_post_processors(config, dataset_stats=stats)
    before.save_pretrained(FOLDER / name)

    dataset = LeRobotDataset("local/made_up", meta.root, delta_timestamps=resolve_delta_timestamps(config, meta))
    ensembler, rng = ACTTemporalEnsembler(0.01, len(config.action_delta_indices)), np.random.default_rng(0)
    for item in torch.utils.data.DataLoader(dataset):
        batch = before(item)
        predicted = torch.tensor(rng.normal(size=batch["action"].shape), dtype=torch.float32)
        batch |= {"predicted": predicted, "commands": after(predicted)}
        if name == "act":
            batch["ensembled"] = after(ensembler.update(predicted))
        yield {key: values[0].numpy() for key, values in batch.items() if isinstance(values, torch.Tensor)}


AutoProcessor.register(FastConfig, UniversalActionProcessor)
(FOLDER / "answers.pickle").write_bytes(pickle.dumps({name: list(answers(name)) for name in OPTIONS}))
