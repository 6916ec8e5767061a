"""Drive a simulated arm to goals that training never saw, from the checkpoint alone: drive.py CHECKPOINT_FOLDER"""

import sys
from pathlib import Path

import numpy as np
from policy import predict

import refold
from refold.demo import LINKS

TRIALS, STEPS, REACHED = 10, 40, 0.02


class Arm:
    """The demo's two joints. Each goes to the angle that it is sent, at a limited speed and with a little noise."""

    def __init__(self, rng):
        self.rng = rng
        self.joints, self.goal = rng.uniform((0.5, -1.2), (2.6, 1.2), (2, 2))

    def observe(self):
        return {"observation/state": self.joints, "observation/goal": self.goal}

    def send(self, angles):
        self.joints = self.joints + np.clip(angles - self.joints, -0.5, 0.5) + self.rng.normal(0, 0.002, 2)

    def metres_from_goal(self):
        hand, ball = (np.dot(LINKS, np.exp(1j * np.cumsum(angles))) for angles in (self.joints, self.goal))
        return abs(hand - ball)


def drive(checkpoint):
    recipe = refold.Recipe.load(checkpoint / "recipe.json")
    weights = np.load(checkpoint / "weights.npy")
    stream, rng, reached = recipe.stream(), np.random.default_rng(100), 0
    for trial in range(TRIALS):
        arm = Arm(rng)
        start = arm.metres_from_goal()
        stream.reset()
        for _ in range(STEPS):
            inputs, trace = stream.apply(arm.observe())
            commands = recipe.invert({"action": predict(weights, inputs)}, trace)
            arm.send(commands["action"][0])
        reached += arm.metres_from_goal() < REACHED
        print(f"trial {trial + 1}: from {start * 100:.1f} cm to {arm.metres_from_goal() * 100:.1f} cm")
    print(f"{reached} of {TRIALS} ended within {REACHED * 100:.0f} cm of the goal")
    return reached == TRIALS


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(0 if drive(Path(sys.argv[1])) else 1)
