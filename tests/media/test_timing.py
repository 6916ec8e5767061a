import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from refold.media.timing import NONE, hold, nearest

# Nanoseconds since 1970, which float64 could not tell apart.
TIMES = st.lists(st.integers(0, 60).map(lambda time: 1_700_000_000 * 10**9 + time), max_size=12)


@given(TIMES.map(lambda times: sorted(set(times))), TIMES, st.none() | st.integers(0, 8))
def test_both_agree_with_a_plain_search(times, wanted, tolerance):
    def best(distances):
        allowed = [(d, n) for n, d in enumerate(distances) if d >= 0 and (tolerance is None or d <= tolerance)]
        return min(allowed, default=(0, NONE))[1]

    arrays = np.array(times, np.int64), np.array(wanted, np.int64)
    assert nearest(*arrays, tolerance).tolist() == [best([abs(at - time) for time in times]) for at in wanted]
    assert hold(*arrays, tolerance).tolist() == [best([at - time for time in times]) for at in wanted]
