"""Draw docs/images/cameras.png: `python -m scripts.draw_cameras`."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import refold
from refold.demo import demo_dataset

STEPS = {
    "source": [],
    "resize, fit: pad": [{"resize": {"size": 240, "fit": "pad"}}],
    "crop, flip": [{"crop": {"size": [200, 240]}}, "flip"],
    "rotate: 20": [{"rotate": {"degrees": 20}}],
}
GAP, CAPTION, ROW = 16, 30, 240


def scene():
    """A frame, with a box around the ball, and the 3D point that its centre pixel sees."""
    frame = demo_dataset(10, 0)[9].frame(2)
    sample = {name: frame[f"observation/{name}"] for name in ("image", "depth", "intrinsics")}
    rows, columns = np.nonzero((sample["image"] == (214, 69, 65)).all(axis=2))
    sample["boxes"] = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], np.float32)
    return sample, np.linalg.solve(sample["intrinsics"], [columns.mean(), rows.mean(), 1])


def annotated(pixels, sample, point):
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    draw.rectangle((sample["boxes"][0] + [-1, -1, 0, 0]).tolist(), outline=(0, 110, 255), width=2)
    x, y, _ = sample["intrinsics"] @ point
    draw.line([x - 6, y, x + 6, y], "white", 2)
    draw.line([x, y - 6, x, y + 6], "white", 2)
    return image


def main():
    source, point = scene()
    samples = {title: refold.Recipe.from_dict(steps).apply(source)[0] for title, steps in STEPS.items()}
    width = sum(sample["image"].shape[1] + GAP for sample in samples.values()) + GAP
    page, left = Image.new("RGB", (width, CAPTION + 2 * (ROW + GAP)), "white"), GAP
    for title, sample in samples.items():
        nearness = np.where(sample["depth"] > 0, (2600 - sample["depth"].astype(float)) / 1100, 0)
        for row, pixels in enumerate([sample["image"], (nearness * (70, 170, 160)).astype(np.uint8)]):
            page.paste(annotated(pixels, sample, point), (left, CAPTION + row * (ROW + GAP)))
        ImageDraw.Draw(page).text((left, 6), title, "black", ImageFont.load_default(16))
        left += sample["image"].shape[1] + GAP
    page.save(Path(__file__).parents[1] / "docs/images/cameras.png", optimize=True)


if __name__ == "__main__":
    main()
