"""Fit the recipe to the demo data, train a policy, and save both: train.py DATASET CHECKPOINT_FOLDER"""

import sys
from pathlib import Path

import numpy as np
from policy import features, predict

import refold

PASSES, RATE, MOMENTUM = 60, 0.1, 0.9


def train(source, checkpoint):
    dataset = refold.open(source, split="train")
    recipe = refold.Recipe.load(Path(__file__).with_name("recipe.yaml")).fit(dataset)
    loader = refold.Loader(dataset, recipe, batch_size=64, seed=0)

    first = next(iter(loader))
    weights = np.zeros((features(first).shape[-1], *first["action"].shape[1:]))
    velocity = np.zeros_like(weights)
    for number in range(PASSES):
        losses = []
        for batch in loader:
            # Steps of a chunk that lie past the end of its episode teach nothing.
            error = (predict(weights, batch) - batch["action"]) * batch["action_mask"][..., None]
            velocity = MOMENTUM * velocity + np.tensordot(features(batch).T, error, axes=1) / len(error)
            weights -= RATE * (1 - number / PASSES) * velocity
            losses.append(np.mean(error**2))
        if number % 20 == 0 or number == PASSES - 1:
            print(f"pass {number + 1}: loss {np.mean(losses):.4f}")

    checkpoint.mkdir(parents=True, exist_ok=True)
    np.save(checkpoint / "weights.npy", weights)
    recipe.save(checkpoint / "recipe.json")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    train(sys.argv[1], Path(sys.argv[2]))
