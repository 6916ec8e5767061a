"""A plain window of future frames, for testing the steps that come after one."""

from functools import partial
from typing import ClassVar

import numpy as np

from refold.data.column import ArrayColumn
from refold.data.field import Field, mask_key
from refold.testing import make_dataset
from refold.transforms.base import Transform
from refold.transforms.ops import AcrossFrames


class Chunk(Transform):
    step_name: ClassVar[str] = "chunk"
    key: str = "action"
    offsets: tuple[int, ...] = (0, 1, 2)

    def bind(self, schema):
        field, window = schema[self.key], (len(self.offsets),)
        mask = Field(mask_key(self.key), dtype="bool", window=window)
        yield AcrossFrames(mask, [field], partial(self._column, is_mask=True), scope="window")
        yield AcrossFrames(field.replace(window=window), [field], self._column, scope="window")

    def _column(self, episode, is_mask=False):
        wanted = np.arange(len(episode))[:, None] + self.offsets
        frames = wanted.clip(0, len(episode) - 1)
        return ArrayColumn(frames == wanted if is_mask else episode[self.key][frames])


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
