"""A tuned tf.data input pipeline: tfdata_load.py SOURCE BATCH_SIZE plain|cached."""

import sys
from pathlib import Path

import tensorflow as tf
from turns import take_turns

source, batch_size, is_cached = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "cached"
CAMERAS = ["steps/observation/image", "steps/observation/wrist_image"]
VECTORS = ["steps/observation/state", "steps/action"]
SPEC = {
    **{key: tf.io.FixedLenSequenceFeature((), tf.string, allow_missing=True) for key in CAMERAS},
    **{key: tf.io.FixedLenSequenceFeature((7,), tf.float32, allow_missing=True) for key in VECTORS},
}


def resize(sample):
    for key in CAMERAS:
        pixels = tf.image.resize(tf.io.decode_jpeg(sample[key], channels=3), [224, 224], "bilinear", antialias=True)
        sample[key] = tf.saturate_cast(tf.round(pixels), tf.uint8)
    return sample


shards = tf.data.Dataset.from_tensor_slices(sorted(map(str, source.glob("*.tfrecord-*")))).shuffle(99)
episodes = shards.interleave(tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
frames = episodes.map(lambda record: tf.io.parse_single_example(record, SPEC), tf.data.AUTOTUNE).unbatch()
samples = frames.shuffle(200).map(resize, tf.data.AUTOTUNE, deterministic=False)
if is_cached:
    # The resized pictures are kept in memory, where a full shuffle costs nothing. Counting them fills the cache.
    samples = samples.cache()
    samples = samples.shuffle(sum(1 for _ in samples))
pipeline = samples.repeat().batch(batch_size).prefetch(tf.data.AUTOTUNE)
take_turns(len(batch[VECTORS[0]]) for batch in pipeline)
