"""Write docs/transforms.md from the transforms themselves: `make docs`."""

from pathlib import Path

from refold.transforms.base import TRANSFORMS
from refold.transforms.reference import describe

PAGE = Path(__file__).resolve().parents[1] / "docs" / "transforms.md"
INTRODUCTION = """# Transforms

`refold transforms NAME` prints the same in a terminal. Sizes are `[height, width]`, or one number for a square.
`keys` takes names or globs, and one that matches nothing is an error. This page is made by `make docs`.
"""


def reference():
    ours = sorted(name for name in TRANSFORMS if TRANSFORMS[name].__module__.startswith("refold."))
    references = {name: describe(TRANSFORMS[name]) for name in ours}
    lines = [INTRODUCTION, "| step | what it does |", "|---|---|"]
    lines += [f"| [`{name}`](#{name}) | {entry.headline} |" for name, entry in references.items()]
    for name, entry in references.items():
        lines += ["", f"## {name}", "", entry.text, "", f"`{entry.example}`", ""]
        lines += ["| option | takes | | meaning |", "|---|---|---|---|"]
        lines += [f"| `{o.name}` | {o.values} | {o.default} | {o.about} |" for o in entry.options]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
