"""Make docs/images/viewer.png from the demo data: scripts/offline python -m scripts.screenshot_viewer"""

import tempfile
from pathlib import Path

from refold.demo import write_demo
from refold.storage import as_location
from scripts.browser import new_page, viewing
from scripts.environments import ROOT

PICTURE = ROOT / "docs" / "images" / "viewer.png"
STEPS = ["-t", "resize: {size: [224, 224], fit: pad}"]


def main():
    with tempfile.TemporaryDirectory() as name, new_page(viewport={"width": 1280, "height": 720}) as page:
        folder = Path(name)
        write_demo(as_location(folder / "reach"), as_location(folder / "recipe.yaml"))
        with viewing("reach", "--port=0", "--fps=10", *STEPS, folder=folder) as viewer:
            for episode, frame, keys in ((3, 0, "fd"), (0, 0, "s"), (1, 0, "s"), (2, 15, "s]"), (2, 4, "")):
                page.goto(f"{viewer.address}#episode={episode}&frame={frame}")
                page.wait_for_timeout(1000)
                page.keyboard.type(keys)
            page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
