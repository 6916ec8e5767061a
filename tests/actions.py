"""Made-up actions, for testing the steps on numbers."""

import numpy as np

from refold import Field
from refold.testing import make_dataset

CHUNK = {"window": {"keys": "action", "future": 3}}


def robot(actions, states=None, dtype="float32", names=None):
    """A dataset from a list of each episode's actions, or from such lists by split."""
    splits = actions if isinstance(actions, dict) else {"train": actions}
    shape = np.shape(next(iter(splits.values()))[0])[1:]
    fields = [Field("action", dtype=dtype, shape=shape, names=names)]
    episodes = {split: [{"action": each} for each in own] for split, own in splits.items()}
    if states is not None:
        fields.append(Field("observation/state", shape=np.shape(states[0])[1:]))
        for episode, state in zip(episodes["train"], states, strict=True):
            episode["observation/state"] = state
    return make_dataset(fields, episodes)


def there_and_back(fitted, actions):
    """What the policy reads for these frames, and what the robot gets if the policy repeats it."""
    batch, trace = fitted.apply_batch([{"action": action} for action in actions])
    return batch["action"], fitted.invert(batch, trace)["action"]
