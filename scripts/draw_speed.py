"""Draw the README's chart from docs/benchmarks.md, so that each figure is written down once.

The figures are the first table under the heading "Headlines", whose columns are the work, the ratio and the peer.
A ratio's cell begins with its median, as in "31 (29 to 33)".
"""

import re
from html import escape

from scripts.environments import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"
CHART = ROOT / "docs" / "images" / "speed.svg"
WIDTH, ROW, LONGEST_BAR = 640, 44, 380
# A page's theme need not be the browser's, so these are legible on both white and near black.
TEXT, BAR = "#747d87", "#2f81f7"


def headlines(page):
    """The work, the ratio as it is written, and the peer of each row."""
    table = re.search(r"^#+ Headlines\n(?:[^|#\n].*\n|\n)*((?:\|.*\n)+)", page, re.MULTILINE)
    if not table:
        raise ValueError(f"{PAGE.name} has no table under the heading 'Headlines'.")
    rows = []
    for line in table[1].splitlines()[2:]:
        work, ratio, peer = (cell.strip().replace("`", "") for cell in line.strip("| ").split("|")[:3])
        if not (median := re.match(r"\**(\d[\d,.]*)", ratio)):
            raise ValueError(f"The ratio of {work!r} is {ratio!r}. Begin it with a number.")
        rows.append((work, median[1], peer))
    return rows


def chart(rows):
    ratios = [float(written.replace(",", "")) for _, written, _ in rows]
    height = ROW * len(rows) + 4
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="14" fill="{TEXT}">',
        "<title>How many times as fast refold is as its peers</title>",
    ]
    for number, ((work, written, peer), ratio) in enumerate(zip(rows, ratios, strict=True)):
        top, length = ROW * number, max(2, round(LONGEST_BAR * ratio / max(ratios)))
        parts += [
            f'<text x="0" y="{top + 16}">{escape(work)}</text>',
            f'<rect x="0" y="{top + 23}" width="{length}" height="14" rx="2" fill="{BAR}"/>',
            f'<text x="{length + 8}" y="{top + 35}"><tspan font-weight="700" fill="{BAR}">{written}×</tspan> '
            f"{escape(peer)}</text>",
        ]
    return "\n".join([*parts, "</svg>\n"])


def current_chart():
    return chart(headlines(PAGE.read_text(encoding="utf-8")))


if __name__ == "__main__":
    CHART.write_text(current_chart(), encoding="utf-8")
