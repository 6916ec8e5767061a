"""The resize job as a tuned tf.data pipeline: tfdata_resize.py SOURCE DEST.

Every colour image becomes a 256x256 antialiased Lanczos3 JPEG of quality 95. All else is copied, depth included.
"""

import sys
from pathlib import Path

import tensorflow as tf

source, dest = map(Path, sys.argv[1:])
dest.mkdir(parents=True)


@tf.function(input_signature=[tf.TensorSpec((), tf.string)])
def reencode(stored):
    pixels = tf.io.decode_image(stored, channels=3, expand_animations=False)
    resized = tf.image.resize(pixels, [256, 256], tf.image.ResizeMethod.LANCZOS3, antialias=True)
    return tf.io.encode_jpeg(tf.saturate_cast(tf.round(resized), tf.uint8), quality=95)


def cameras(episode):
    return [feature.bytes_list for key, feature in episode.features.feature.items() if key.endswith("image")]


for shard in sorted(source.glob("*.tfrecord-*")):
    episodes = list(map(tf.train.Example.FromString, tf.data.TFRecordDataset(str(shard)).as_numpy_iterator()))
    lists = [camera for episode in episodes for camera in cameras(episode)]
    pipeline = tf.data.Dataset.from_tensor_slices([frame for camera in lists for frame in camera.value])
    results = pipeline.map(reencode, tf.data.AUTOTUNE).prefetch(64).as_numpy_iterator()
    for camera in lists:
        camera.value[:] = [next(results) for _ in range(len(camera.value))]
    with tf.io.TFRecordWriter(str(dest / shard.name)) as writer:
        for episode in episodes:
            writer.write(episode.SerializeToString())
