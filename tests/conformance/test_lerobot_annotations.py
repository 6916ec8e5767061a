"""The real lerobot finds each frame's own subtask, score and boxes in an edited dataset."""

import json
from pathlib import Path

import pytest

import refold
from scripts.environments import lerobot_python, run_offline
from tests.annotated import LENGTHS, add_ranges, add_scores, stage_of, write_annotated
from tests.numbered import FRONT, draw
from tests.support import recipe

TOP = "observation.images.top"
FRAME_OF = [t for length in LENGTHS for t in range(length)]
STEPS = [
    {"trim": {"start": 4}},
    {"subsample": {"every": 2}},
    {"resize": {"size": [96, 96], "fit": "pad"}},
    {"flip": {"axis": "horizontal"}},
    {"rename": {FRONT: TOP}},
]


def test_lerobot_resolves_the_annotations_of_a_merged_and_edited_dataset(tmp_path):
    sources = [add_scores(add_ranges(write_annotated(tmp_path / str(first), first=first))) for first in (0, 100)]
    output = tmp_path / "out"
    refold.rewrite(sources, output, recipe(*STEPS))
    python, variables = lerobot_python("0.7.1")
    script = Path(__file__).with_name("lerobot_annotations_side.py")
    printed = run_offline(python, script, output, env={**variables, "HF_HOME": str(tmp_path / "home")})
    frames = json.loads(printed.splitlines()[-1])[str(output)]

    kept = [first + number for first in (0, 100) for number, t in enumerate(FRAME_OF) if t >= 4 and t % 2 == 0]
    assert [frame["number"] for frame in frames] == kept
    for frame in frames:
        number, was = frame["number"], FRAME_OF[frame["number"] % 100]
        assert (frame["subtask"], frame["stage"]) == (stage_of(was), stage_of(min(was, 8)))
        assert frame["score"] == (number if number % 5 else None)
        assert frame["speaks"] == (was == 6)  # It was said on frame 5, which is skipped.
        assert list(frame["boxes"]) == [TOP] * (was == 6)
        for box, brightness in frame["boxes"].values():
            assert box == pytest.approx([0.5, (32 + 16) / 96, 0.75, (48 + 16) / 96], abs=1e-5)
            assert brightness == pytest.approx(draw(number)[32:48, 24:48].mean() / 255, abs=0.05)
