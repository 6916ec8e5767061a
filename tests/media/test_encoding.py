import os
from pathlib import Path

import av
import pytest

from refold.media.video.encoding import Settings, encode
from tests.numbered import SIZE, draw


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
@pytest.mark.parametrize("parallelism", [1, 2])
def test_av1_makes_no_thread_real_time(monkeypatch, parallelism):
    """SVT-AV1 tries that only for root. Older releases start threads at level 1 too, as newer ones do at level 2."""
    monkeypatch.setattr(Settings, "options", lambda self: {"svtav1-params": f"lp={parallelism}"})
    usual, seen = os.sched_getscheduler(0), []

    def frames():
        yield av.VideoFrame.from_ndarray(draw(0), "rgb24")
        seen.extend(os.sched_getscheduler(int(thread.name)) for thread in Path("/proc/self/task").iterdir())

    encode(frames(), Settings("av1", SIZE, 10, 30, 2, False))
    assert set(seen) == {usual} == {os.sched_getscheduler(0)}
