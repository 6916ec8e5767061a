"""What the page shows of a dataset as a whole, once its check has run: frames, colours, numbers, texts and fields."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np

from refold.check.check import Check
from refold.check.findings import Fix
from refold.check.monitors import RangeMonitor, TextMonitor
from refold.errors import redirect_warnings
from refold.viewer import gallery
from refold.viewer.histograms import Histogram, histograms_of
from refold.viewer.plan_tables import field_rows, step_rows
from refold.viewer.preview import cameras_in
from refold.viewer.templates import render

_MOST_BYTES = 4_000_000
_MOST_HISTOGRAMS = 160
_MOST_WORD_LISTS = 12
_MOST_WORDS = 20
_MOST_TOKENS = 80


class Distribution(NamedTuple):
    key: str
    about: str
    histograms: list[Histogram]


class Token(NamedTuple):
    id: int
    text: str
    is_cut: bool


class Words(NamedTuple):
    key: str
    about: str
    different: int
    rows: list[tuple[str, int, list[Token]]]


def overview_html(check: Check) -> str:
    with redirect_warnings(), np.errstate(all="ignore"):  # The findings hold them.
        colour_orders = gallery.within_budget(gallery.colour_orders(check))
        frames, distributions = gallery.within_budget(gallery.before_and_after(check)), list(_distributions(check))
        words = list(_words(check))[:_MOST_WORD_LISTS]
    cameras = [field.key for field in cameras_in(check.plan.input)]
    pictured = {pair.key for pair in frames}
    plotted = {own.key for own in distributions} | {
        h.name for own in distributions if not own.key for h in own.histograms
    }
    numbers = [field for field in check.preparation.schema.values() if field.is_numeric and not field.is_picture]
    parts: dict[str, Any] = {
        "check": check,
        "frames": frames,
        "colour_orders": colour_orders,
        "flips": {pair.key: Fix.of({"flip_channels": {"keys": [pair.key]}}).line for pair in colour_orders},
        "distributions": distributions,
        "words": words,
        "fields": list(field_rows(check.plan)),
        "steps": list(step_rows(check.plan)),
        "without_frames": [key for key in cameras if key not in pictured],
        "without_histograms": [
            field.key for field in numbers if field.key not in plotted and field.key not in check.words
        ],
    }
    while True:
        parts["without_words"] = [key for key in check.words if key not in [own.key for own in words]]
        # The parts' own budgets keep it small enough, unless nearly all of its text has to be escaped.
        if len((html := render("overview.html", **parts)).encode()) <= _MOST_BYTES or not words:
            return html
        words.pop()


def _distributions(check: Check) -> Iterator[Distribution]:
    monitors = [monitor for monitor in check.monitors if isinstance(monitor, RangeMonitor)]
    monitored = {monitor.field.key for monitor in monitors}
    others = [(profile, None) for key, profile in check.profiles.items() if key not in monitored]
    listed = [*((m.profile, m) for m in monitors), *sorted(others, key=lambda pair: pair[0].field.role != "action")]
    room, singles = _MOST_HISTOGRAMS, []
    for profile, monitor in listed:
        if room > 0 and (histograms := list(histograms_of(profile, monitor))):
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
