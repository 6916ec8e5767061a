"""Decode the first episodes of an RLDS dataset with TFDS, and pickle them to standard output: SOURCE COUNT.

TensorFlow and lerobot do not install side by side, so they meet through a pipe. It waits for a line before it
starts, so that its imports are not timed.
"""

import pickle
import sys

import tensorflow_datasets as tfds

out = sys.stdout.buffer
episodes = tfds.builder_from_directory(sys.argv[1]).as_dataset(split=f"train[:{sys.argv[2]}]")
pickle.dump("ready", out)
out.flush()
sys.stdin.readline()
for episode in episodes:
    for steps in episode["steps"].batch(10_000).as_numpy_iterator():
        pickle.dump(steps, out, protocol=5)
        out.flush()
