"""The report as one HTML file, which loads nothing and runs no script but its own."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from refold._version import __version__
from refold.check.check import Check
from refold.check.findings import Finding, Fix, tally
from refold.check.monitors import RangeMonitor, TextMonitor
from refold.errors import redirect_warnings
from refold.storage import Location, PathLike, as_location
from refold.storage.access import plain_url
from refold.viewer import gallery, plots
from refold.viewer.plan_tables import field_rows, step_rows
from refold.viewer.templates import render

_MOST_BYTES = 9_500_000
_MOST_HISTOGRAMS = 160
_MOST_WORD_LISTS = 12
_MOST_WORDS = 20
_MOST_TOKENS = 80


class Distribution(NamedTuple):
    key: str
    about: str
    histograms: list[plots.Histogram]


class Token(NamedTuple):
    id: int
    text: str
    is_cut: bool


class Words(NamedTuple):
    key: str
    about: str
    different: int
    rows: list[tuple[str, int, list[Token]]]


def write_page(result: Check | Finding, source: str, file: PathLike | Location) -> None:
    """`result` is a check that has run, or the damage that kept the dataset from opening."""
    source = plain_url(source)  # The page gets passed around.
    assets = resources.files("refold.viewer") / "assets"
    style, script = ((assets / name).read_text("utf-8") for name in ("page.css", "page.js"))
    with redirect_warnings(), np.errstate(all="ignore"):  # The findings hold them.
        parts: dict[str, Any] = _parts(result) if isinstance(result, Check) else {"name": source, "findings": [result]}
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts.update(tally=tally(parts["findings"]), version=__version__)
    parts.update(style=style, script=script, script_hash=script_hash)
    # The parts' own budgets keep the page small enough, unless nearly all of its text has to be escaped.
    while len(page := render("page.html", **parts).encode()) > _MOST_BYTES and (parts["words"] or parts["players"]):
        (parts["words"] or parts["players"]).pop()
    as_location(file).write(page)


def _parts(check: Check) -> dict[str, Any]:
    colour_orders = gallery.within_budget(gallery.colour_orders(check))
    return {
        "check": check,
        "name": check.dataset.reader.name,
        "findings": check.findings,
        "players": list(gallery.players(check)),
        "frames": gallery.within_budget(gallery.before_and_after(check)),
        "colour_orders": colour_orders,
        "flip": colour_orders and Fix.of({"flip_channels": {"keys": [colour_orders[0].key]}}),
        "distributions": list(_distributions(check)),
        "words": list(_words(check))[:_MOST_WORD_LISTS],
        "fields": list(field_rows(check.plan)),
        "steps": list(step_rows(check.plan)),
    }


def _distributions(check: Check) -> Iterator[Distribution]:
    monitors = [monitor for monitor in check.monitors if isinstance(monitor, RangeMonitor)]
    monitored = {monitor.field.key for monitor in monitors}
    others = [(profile, None) for key, profile in check.profiles.items() if key not in monitored]
    listed = [*((m.profile, m) for m in monitors), *sorted(others, key=lambda pair: pair[0].field.role != "action")]
    room, singles = _MOST_HISTOGRAMS, []
    for profile, monitor in listed:
        if room > 0 and (histograms := list(plots.histograms(profile, monitor))):
            room -= len(histograms)
            if not profile.field.shape and (monitor is None or check.is_table):
                singles += histograms
                continue
            about = f"as {monitor.step.label} gets it" if monitor else ""
            yield Distribution(profile.field.key, about, histograms)
    if singles:
        yield Distribution("", "", singles)


def _words(check: Check) -> Iterator[Words]:
    monitors = [monitor for monitor in check.monitors if isinstance(monitor, TextMonitor)]
    for monitor in monitors:
        rows = []
        for text, count in Counter(monitor.examples).most_common(_MOST_WORDS):
            (kept,), (ids,) = monitor.limit.encode([text]), monitor.limit.encode_uncut([text])
            # A tokenizer may cut at either end, and keeps its markers.
            blocks = SequenceMatcher(None, ids[:1000], kept[:1000], autojunk=False).get_matching_blocks()
            stays = {start + n for start, _, size in blocks for n in range(size)}
            tokens = [Token(i, monitor.limit.spell(i)[:24], n not in stays) for n, i in enumerate(ids[:_MOST_TOKENS])]
            rows.append((text, count, tokens))
        yield Words(monitor.field.key, f"as {monitor.step.label} gets it", len(monitor.examples), rows)
    schema = check.preparation.schema
    for key in sorted(check.words, key=lambda key: schema[key].role != "instruction"):
        counts = check.words[key]
        # Values that hardly repeat, such as file names, say nothing in a list of the most common.
        is_a_name = schema[key].role != "instruction" and max(counts.values(), default=0) <= 2 < len(counts) / 4
        if counts and not is_a_name and key not in [monitor.field.key for monitor in monitors]:
            common = Counter(counts).most_common(_MOST_WORDS)
            yield Words(key, "", len(counts), [(text, count, []) for text, count in common])
