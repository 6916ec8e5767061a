"""Helpers that tests share."""

import os
from pathlib import Path

import numpy as np

import refold
from refold.testing import make_dataset


def sample_folders(marker, *groups):
    """For `parametrize`: the sample datasets below `data/GROUP` that hold `marker`, relative to `data/`."""
    if not os.environ.get("REFOLD_SAMPLES"):
        return ["no samples"]
    data = Path(os.environ["REFOLD_SAMPLES"]) / "data"
    found = (file for group in groups for file in (data / group).rglob(marker))
    return sorted(str(file.parents[marker.count("/")].relative_to(data)) for file in found)


def recipe(*steps, **sections):
    return refold.Recipe.from_dict({"transforms": list(steps), **sections})


def write_rlds(folder, fields=None, episodes=None):
    """Made-up episodes as an RLDS dataset on disk."""
    dataset = make_dataset() if fields is None else make_dataset(fields, episodes)
    refold.rewrite(dataset, folder, to="rlds")
    return folder


def run_steps(dataset, *steps, **sections):
    """The episodes that these steps make of a dataset, without storing them."""
    plan = recipe(*steps, **sections).fit(dataset).plan(dataset.schema)
    return [output for episode in dataset if (output := plan.run(episode)) is not None]


def contents(folder):
    """Every file below a folder, with its bytes."""
    return {str(p.relative_to(folder)): p.read_bytes() for p in sorted(Path(folder).rglob("*")) if p.is_file()}


def assert_same_episodes(found, expected, keys=None):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert len(ours) == len(theirs)
        assert keys or set(ours) == set(theirs)
        for key in keys or theirs:
            np.testing.assert_equal(ours[key], theirs[key], err_msg=key)


def psnr(image, reference):
    error = np.mean((np.asarray(image, float) - reference) ** 2)
    return 10 * np.log10(255**2 / error) if error else np.inf
