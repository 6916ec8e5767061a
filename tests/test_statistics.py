import tracemalloc

import numpy as np
import pytest

from refold import statistics
from refold.statistics import Moments, Statistics

FRACTIONS = [0, 0.01, 0.25, 0.5, 0.99, 1]


@pytest.fixture(params=["in memory", "spilled", "selected in passes"])
def any_size(request, monkeypatch):
    if request.param != "in memory":
        monkeypatch.setattr(statistics, "_BLOCK_VALUES", 600)
    if request.param == "selected in passes":
        monkeypatch.setattr(statistics, "_SORTED_AT_ONCE", 0)


def awkward(dtype, frames=1003):
    rng = np.random.default_rng(0)
    columns = [
        rng.normal(size=frames) * 100,
        rng.integers(0, 2, frames),
        np.full(frames, 0.1),
        np.arange(frames) - 700,
        rng.standard_cauchy(frames),
        rng.choice([-0.0, 0.0, 1e-42, -3], frames),
    ]
    return np.stack(columns, axis=1).astype(dtype)


def gathered(values, cuts=()):
    pooled = Statistics(values.shape[1:], values.dtype)
    for part in np.split(values, cuts):
        pooled.add(part)
    return pooled


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "int64", "bool"])
def test_equal_to_numpy(any_size, dtype):
    values = awkward(dtype)
    pooled, exact = gathered(values), values.astype(np.float64)
    moments = pooled.moments()
    np.testing.assert_array_equal(pooled.quantiles(FRACTIONS), np.quantile(exact, FRACTIONS, axis=0))
    np.testing.assert_array_equal([moments.min, moments.max], [exact.min(0), exact.max(0)])
    np.testing.assert_allclose([moments.mean, moments.std], [exact.mean(0), exact.std(0)], rtol=1e-12, atol=1e-14)
    assert moments.n.tolist() == [1003] * 6
    assert (moments.mean[2], moments.std[2]) == (exact[0, 2], 0)


def test_many_quantiles(any_size):
    values, fractions = awkward("float64"), np.linspace(0, 1, 257)
    np.testing.assert_array_equal(gathered(values).quantiles(fractions), np.quantile(values, fractions, axis=0))


def test_cuts_change_no_bit(any_size):
    values = awkward("float64")
    whole, cut = gathered(values), gathered(values, [0, 1, 7, 7, 350, 1000])
    np.testing.assert_array_equal(cut.moments(), whole.moments())
    np.testing.assert_array_equal(cut.quantiles(FRACTIONS), whole.quantiles(FRACTIONS))


def test_nan_is_absent(any_size):
    values = awkward("float64")
    values[::3, 0] = values[:500, 3] = values[:, 5] = np.nan
    pooled = gathered(values)
    assert pooled.moments().n.tolist() == [668, 1003, 1003, 503, 1003, 0]
    np.testing.assert_allclose(pooled.moments().std[:5], np.nanstd(values[:, :5], axis=0), atol=1e-14)
    np.testing.assert_array_equal(pooled.quantiles([0.9])[0], [*np.nanquantile(values[:, :5], 0.9, axis=0), np.nan])


def test_leading_axes_are_pooled_and_scalars_work(any_size):
    values = np.random.default_rng(1).normal(size=(50, 4, 2, 3))
    matrices, scalars = Statistics((2, 3)), Statistics()
    matrices.add(values)
    scalars.add(values)
    np.testing.assert_array_equal(matrices.quantiles([0.3]), np.quantile(values, [0.3], axis=(0, 1)))
    assert scalars.quantiles([0.3]).tolist() == [np.quantile(values, 0.3)]
    assert scalars.moments().n == 1200


def test_a_large_offset_does_not_swallow_the_spread():
    noise = np.random.default_rng(2).normal(size=3000)
    merged = Moments.of(noise[:0])
    for part in np.split(noise + 1e9, 30):
        merged = merged.merge(Moments.of(part))
    assert merged.std == pytest.approx(noise.std(), rel=1e-6)


def test_memory_does_not_follow_the_frames(monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK_VALUES", 20_000)
    monkeypatch.setattr(statistics, "_SORTED_AT_ONCE", 20_000)
    values = np.random.default_rng(3).normal(size=(1_000_000, 2))
    tracemalloc.start()
    found = gathered(values).quantiles([0.99])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, np.quantile(values, [0.99], axis=0))
    assert peak < values.nbytes / 10
