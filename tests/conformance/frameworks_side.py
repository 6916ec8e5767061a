"""Runs where PyTorch, JAX and lerobot are installed beside refold: frameworks_side.py CHECK ARGUMENT..."""

import sys
from pathlib import Path

import numpy as np

import refold

AUGMENTED = [
    {"select": ["observation*image*", "action"]},
    {"window": {"keys": "action", "future": 3}},
    {"random_resized_crop": {"size": 16}},
    {"normalize": "action"},
]


def make_loader(folder):
    dataset = refold.open(folder)
    return refold.Loader(dataset, refold.Recipe.from_dict(AUGMENTED).fit(dataset), 5, seed=1, workers=1)


def as_numpy(batches):
    return [{key: value.numpy() for key, value in batch.items()} for batch in batches]


def data_loader(folder, start_method):
    loader = make_loader(folder)
    expected = [list(loader), list(loader)]
    assert not {"torch", "jax"} & set(sys.modules)
    from torch.utils.data import DataLoader

    loader.set_epoch(0)
    batches = loader.torch_iterable()
    workers = {"num_workers": 2, "multiprocessing_context": start_method}
    iterable = DataLoader(batches, batch_size=None, persistent_workers=True, **workers)
    for epoch in (0, 1):
        batches.set_epoch(epoch)
        np.testing.assert_equal(as_numpy(iterable), expected[epoch])
    in_order = refold.Loader(refold.open(folder), loader.recipe, 5, seed=1, shuffle=False)
    np.testing.assert_equal(as_numpy(DataLoader(loader.samples(), batch_size=5, **workers)), list(in_order))


def files_in(folder):
    """A file that is written again is another inode, with another time."""
    stats = {path: path.stat() for path in Path(folder).rglob("*") if path.is_file()}
    return {path: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def shared_cache(folder, cache, start_method):
    from torch.utils.data import DataLoader

    dataset = refold.open(folder)
    recipe = refold.Recipe.from_dict([{"resize": {"size": 24}}, *AUGMENTED]).fit(dataset)
    expected = list(refold.Loader(dataset, recipe, 5, seed=1, workers=1))
    batches = refold.Loader(dataset, recipe, 5, seed=1, workers=1, cache=cache).torch_iterable()
    filled = files_in(cache)
    blocks = [path for path in filled if path.name.isdigit()]
    assert blocks
    workers = {"num_workers": 2, "multiprocessing_context": start_method, "persistent_workers": True}
    iterable = DataLoader(batches, batch_size=None, **workers)
    np.testing.assert_equal(as_numpy(iterable), expected)
    assert files_in(cache) == filled

    # Workers that decoded for themselves would pass so far. These show whatever the files hold.
    for block in blocks:
        block.write_bytes(b"\1" * block.stat().st_size)
    cameras = [key for key, field in dataset.schema.items() if field.kind == "image" and key in expected[0]]
    assert {value for batch in as_numpy(iterable) for key in cameras for value in np.unique(batch[key])} == {1}


def tensors(folder):
    import jax
    import torch

    loader = make_loader(folder)
    batch = next(iter(loader))
    np.testing.assert_equal(jax.device_get(jax.jit(lambda given: given)(batch)), batch)
    frame = {key: value for key, value in refold.open(folder)[0].frame(0).items() if "image" in key}
    inputs, trace = loader.recipe.apply(frame)
    commands = loader.recipe.invert({"action": np.ones((3, 7), np.float32)}, trace)
    for convert in (torch.as_tensor, jax.numpy.asarray):
        np.testing.assert_equal(loader.recipe.apply({key: convert(value) for key, value in frame.items()})[0], inputs)
    predictions = [
        torch.ones(3, 7, requires_grad=True),
        torch.ones(3, 7).bfloat16(),
        jax.numpy.ones((3, 7), "bfloat16"),
    ]
    for predicted in predictions:
        np.testing.assert_equal(loader.recipe.invert({"action": predicted}, trace), commands)


def windows(folder, camera):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = refold.open(folder)
    spans = {"action": (0, 50, 1), "observation.state": (2, 2, 3), camera: (1, 1, 1)}
    deltas = {
        key: [step * stride / dataset.schema.fps for step in range(-history, future)]
        for key, (history, future, stride) in spans.items()
    }
    theirs = LeRobotDataset("local/x", root=folder, delta_timestamps=deltas)
    steps = [
        {"window": dict(zip(("keys", "history", "future", "stride"), (k, *s), strict=True))} for k, s in spans.items()
    ]
    ours = refold.Loader(dataset, refold.Recipe.from_dict(steps)).samples()
    assert len(ours) == len(theirs)
    edges = np.cumsum([len(episode) for episode in dataset])
    for index in {*range(0, len(ours), 1 + len(ours) // 40), *edges[:-1].tolist(), *(edges - 1).tolist()}:
        mine, other = ours[index], theirs[index]
        for key in spans:
            np.testing.assert_array_equal(mine[f"{key}_mask"], ~other[f"{key}_is_pad"].numpy())
            expected = other[key].numpy()
            if key == camera:
                np.testing.assert_allclose(mine[key], expected.transpose(0, 2, 3, 1) * 255, atol=0.01)
            else:
                np.testing.assert_array_equal(mine[key], expected)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
