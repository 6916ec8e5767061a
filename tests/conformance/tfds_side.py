"""Runs in a TFDS environment: tfds_side.py REQUESTS.json ANSWERS.pickle. It knows nothing of refold."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True
IN_ORDER = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)


def flatten(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {path: leaf for name in tree for path, leaf in flatten(tree[name], f"{prefix}{name}/").items()}


def plain(value):
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    value = value.numpy() if isinstance(value, tf.Tensor) else value
    return np.asarray(value, object if isinstance(value, bytes) else None)


def episode_values(episode):
    """Under refold's keys, with a list of frames for each step field."""
    steps = [flatten(step) for step in episode.pop("steps")]
    values = {f"episode/{key}": plain(value) for key, value in flatten(episode).items()}
    return {**values, **{key: [plain(step[key]) for step in steps] for key in (steps[0] if steps else ())}}


def read(folder=None, name=None, data_dir=None):
    """Every split, decoded by TFDS and as stored byte strings."""
    builder = tfds.builder_from_directory(folder) if folder else tfds.builder(name, data_dir=data_dir)
    answer = {"features": repr(builder.info.features), "splits": {}, "bytes": {}}
    for split, info in builder.info.splits.items():
        if builder.info.file_format.value == "array_record":
            source = builder.as_data_source(split)
            records = [source.data_source[i] for i in range(len(source))]
            # The data source itself would decode JPEG with Pillow, whose pixels are not TensorFlow's.
            episodes = map(builder.info.features.deserialize_example, records)
        else:
            episodes = builder.as_dataset(split, read_config=IN_ORDER)
            records = tf.data.TFRecordDataset(list(map(str, info.filepaths))).as_numpy_iterator()
        answer["splits"][split] = [episode_values(episode) for episode in episodes]
        examples = [tf.train.Example.FromString(record).features.feature for record in records]
        answer["bytes"][split] = [{k: list(f.bytes_list.value) for k, f in e.items()} for e in examples]
    return answer


def positions(folder, expression):
    """The shard and offset of each episode that a split expression picks."""
    instructions = tfds.builder_from_directory(folder).info.splits[expression].file_instructions
    return [
        (Path(i.filename).name, i.skip + n)
        for i in instructions
        for n in range(i.examples_in_shard - i.skip if i.take == -1 else i.take)
    ]


def resize(file, size):
    """The stored result of rlds_dataset_mod's way, and the unrounded resize."""
    image = tf.io.decode_image(Path(file).read_bytes(), channels=3)
    exact = tf.image.resize(image, size, "lanczos3", antialias=True)
    stored = tf.io.encode_jpeg(tf.saturate_cast(tf.round(exact), tf.uint8), quality=95)
    return {"source": image.numpy(), "stored": stored.numpy(), "exact": exact.numpy()}


def blend_depth(values, dtype, size):
    blended = tf.image.resize(np.array(values, dtype), size, "bilinear", antialias=True)
    return tf.cast(blended, dtype).numpy()


if __name__ == "__main__":
    answers = []
    for request in json.loads(Path(sys.argv[1]).read_text()):
        try:
            answers.append(globals()[request.pop("call")](**request))
        except Exception as error:
            answers.append({"error": f"{type(error).__name__}: {str(error)[-600:]}"})
    Path(sys.argv[2]).write_bytes(pickle.dumps(answers))
