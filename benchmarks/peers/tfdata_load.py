"""Samples per second of a tuned tf.data input pipeline: tfdata_load.py SOURCE METHOD BATCH_SIZE."""

import sys
import time
from pathlib import Path

import tensorflow as tf

source, method, batch_size = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
CAMERAS = ["steps/observation/image", "steps/observation/wrist_image"]
VECTORS = ["steps/observation/state", "steps/action"]
SPEC = {
    **{key: tf.io.FixedLenSequenceFeature((), tf.string, allow_missing=True) for key in CAMERAS},
    **{key: tf.io.FixedLenSequenceFeature((7,), tf.float32, allow_missing=True) for key in VECTORS},
}


def resize(sample):
    for key in CAMERAS:
        pixels = tf.image.resize(tf.io.decode_jpeg(sample[key], channels=3), [224, 224], method, antialias=True)
        sample[key] = tf.saturate_cast(tf.round(pixels), tf.uint8)
    return sample


shards = tf.data.Dataset.from_tensor_slices(sorted(map(str, source.glob("*.tfrecord-*")))).shuffle(99)
episodes = shards.interleave(tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
frames = episodes.map(lambda record: tf.io.parse_single_example(record, SPEC), tf.data.AUTOTUNE).unbatch()
samples = frames.shuffle(200).map(resize, tf.data.AUTOTUNE, deterministic=False)
pipeline = samples.batch(batch_size).prefetch(tf.data.AUTOTUNE)

rates = []
for _ in range(2):
    began = time.perf_counter()
    count = sum(len(batch[VECTORS[0]]) for batch in pipeline.as_numpy_iterator())
    rates.append(count / (time.perf_counter() - began))
print(max(rates))
