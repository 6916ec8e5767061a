"""Write one workload with TFDS: build_workload.py NAME DATA_DIR.

The camera pans slowly over scikit-image's motorcycle photograph, with sensor-like noise. Forty distinct frames
are reused, to save time; nothing that is measured may profit from that.
"""

import io
import sys
from pathlib import Path

import numpy as np
import skimage.data
import tensorflow_datasets as tfds
from etils import epath
from PIL import Image

NAME, DATA_DIR = sys.argv[1:]
FORMAT, CAMERAS, EPISODES, STEPS = {
    "jpeg_two_cameras": ("jpeg", ["image", "wrist_image"], 100, 40),
    "png_with_depth": ("png", ["image"], 40, 30),
}[NAME]
HAS_DEPTH = "depth" in NAME
DISTINCT = 40

tfds.core.utils.gcs_utils._is_gcs_disabled = True
photograph, _, disparity = skimage.data.stereo_motorcycle()
distances = (100 / np.maximum(np.where(np.isnan(disparity), 0, disparity), 5)).astype(np.float32)


def view(scene, time):
    return scene[time % 20 :, 3 * time % 100 :][:480, :640]


def shoot(time, rng):
    file = io.BytesIO()
    pixels = np.clip(view(photograph, time) + rng.normal(0, 1, (480, 640, 3)), 0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file, FORMAT, quality=95)
    return file.getvalue()


def vector(width):
    return tfds.features.Tensor(shape=(width,), dtype=np.float32)


class Workload(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    name = NAME
    code_path = epath.Path(__file__)
    pkg_dir_path = epath.Path(Path(__file__).parent)

    def _info(self):
        seen = {camera: tfds.features.Image(shape=(480, 640, 3), encoding_format=FORMAT) for camera in CAMERAS}
        if HAS_DEPTH:
            seen["depth"] = tfds.features.Image(shape=(480, 640, 1), dtype=np.float32, encoding_format="png")
        step = {
            "observation": {**seen, "state": vector(7)},
            "action": vector(7),
            "language_instruction": tfds.features.Text(),
            "language_embedding": vector(512),
            "is_first": np.bool_,
            "is_last": np.bool_,
            "reward": np.float32,
        }
        features = tfds.features.FeaturesDict({"success": np.bool_, "steps": tfds.features.Dataset(step)})
        return self.dataset_info_from_configs(features=features)

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        noise, numbers = np.random.default_rng(0), np.random.default_rng(1)
        shots = [shoot(time, noise) for time in range(DISTINCT)]
        for episode in range(EPISODES):
            steps = []
            for t in range(STEPS):
                seen = {name: io.BytesIO(shots[(episode + t + 7 * n) % DISTINCT]) for n, name in enumerate(CAMERAS)}
                if HAS_DEPTH:
                    seen["depth"] = view(distances, episode + t)[..., None].copy()
                state, action, embedding = (numbers.normal(size=n).astype(np.float32) for n in (7, 7, 512))
                steps.append(
                    {
                        "observation": {**seen, "state": state},
                        "action": action,
                        "language_instruction": f"put object {episode % 9} in the sink",
                        "language_embedding": embedding,
                        "is_first": t == 0,
                        "is_last": t == STEPS - 1,
                        "reward": float(t == STEPS - 1),
                    }
                )
            yield episode, {"success": episode % 2 == 0, "steps": steps}


Workload(data_dir=DATA_DIR).download_and_prepare()
