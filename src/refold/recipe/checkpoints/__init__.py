"""A lerobot checkpoint as a recipe. Only its JSON and its statistics are read, and nothing in it is imported."""

from __future__ import annotations

from refold.data.dataset import Dataset
from refold.errors import located
from refold.recipe.checkpoints.folders import find_checkpoint
from refold.recipe.checkpoints.processors import Checkpoint
from refold.recipe.checkpoints.training_data import CHECKPOINT, with_training_data
from refold.recipe.steps import Sections
from refold.storage import Location, PathLike

__all__ = ["CHECKPOINT", "checkpoint_recipe", "find_checkpoint"]


def checkpoint_recipe(
    folder: Location,
    trained_on: Dataset | PathLike | None,
    tokenizer: PathLike | None,
    statistics: PathLike | None,
    statistics_key: str | None,
) -> Sections:
    with located(file=folder):
        return with_training_data(Checkpoint(folder, tokenizer, statistics, statistics_key), trained_on)
