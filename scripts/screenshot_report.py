"""Make docs/images/report.png from the demo data: scripts/offline python -m scripts.screenshot_report"""

import io
import tempfile
from pathlib import Path

from PIL import Image

import refold
from refold.check.check import Check
from refold.demo import write_demo
from refold.storage import as_location
from refold.viewer.report import write_page
from scripts.browser import new_page
from scripts.environments import ROOT

PICTURE = ROOT / "docs" / "images" / "report.png"
# Two easy mistakes: a size above the camera's, and bins for a range that the actions do not have.
STEPS = [{"resize": {"size": [384, 384]}}, {"discretize": {"keys": ["action"], "range": [-1, 1]}}]


def main():
    with tempfile.TemporaryDirectory() as name, new_page(viewport={"width": 1000, "height": 800}) as page:
        folder = Path(name)
        write_demo(as_location(folder / "reach"), as_location(folder / "recipe.yaml"))
        check = Check(refold.open(folder / "reach"), refold.Recipe.from_dict(STEPS)).run()
        write_page(check, "reach", folder / "report.html")
        page.goto((folder / "report.html").as_uri())
        page.locator(".player input").first.evaluate("s => { s.value = 5; s.dispatchEvent(new Event('input')) }")
        box = page.locator("#episodes").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1000, "height": box["y"] + box["height"] + 24}
        shot = Image.open(io.BytesIO(page.screenshot(full_page=True, clip=clip)))
    PICTURE.parent.mkdir(exist_ok=True)
    shot.convert("RGB").save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
