"""480x640 to 224x224 with padding and antialiased bilinear filtering, array to array, on one thread."""

from pathlib import Path

import numpy as np
from PIL import Image

import refold
from benchmarks.harness import best_seconds, fresh, report
from benchmarks.workloads import workload
from scripts.environments import lerobot_python, run_offline


def main():
    image = refold.open(workload("jpeg_two_cameras"))[0].frame(0)["observation/image"]
    recipe = refold.Recipe.from_dict([{"resize": {"size": 224, "fit": "pad", "interpolation": "bilinear"}}])

    def ours():
        return recipe.apply({"image": image})[0]["image"]

    def pillow():
        canvas = Image.new("RGB", (224, 224))
        canvas.paste(Image.fromarray(image).resize((224, 168), Image.Resampling.BILINEAR), (0, 28))
        return np.asarray(canvas)

    assert np.abs(ours().astype(int) - pillow()).max() <= 2
    seconds, peer = best_seconds([ours, pillow], rounds=15, calls=50)
    detail = f"{seconds * 1e3:.2f} ms for a whole `apply`, against {peer * 1e3:.2f} ms"
    report("letterbox", peer / seconds, "times Pillow", detail, at_least=3)
    file = fresh("letterbox").with_suffix(".npy")
    np.save(file, image)
    script = Path(__file__).with_name("peers") / "torchvision_letterbox.py"
    peer = float(run_offline(lerobot_python("0.7.1")[0], script, file))
    report("letterbox", peer / seconds, "times torchvision v2", f"against {peer * 1e3:.2f} ms")
