"""A linear policy. It sees only what the recipe gives it, and knows nothing of units or of the arm."""

import numpy as np


def features(inputs):
    """Of one frame or of a batch."""
    state, goal = inputs["observation/state"], inputs["observation/goal"]
    return np.concatenate([state.reshape(*goal.shape[:-1], -1), goal, np.ones_like(goal[..., :1])], axis=-1)


def predict(weights, inputs):
    """A chunk of actions, normalised and relative."""
    return np.tensordot(features(inputs), weights, axes=1)
