"""Column codes beside scikit-learn's scalers called cell by cell, as NeMo does; and whole tables."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv
from sklearn.preprocessing import PowerTransformer, QuantileTransformer, RobustScaler

from benchmarks.harness import REFOLD, SCRATCH, best_seconds, fresh, report, run_process
from refold import ColumnCodes

CELLS = 1_000_000
PEER_CELLS = 500
SCALERS = {
    "quantile": lambda: QuantileTransformer(n_quantiles=100),
    "robust": RobustScaler,
    "yeo-johnson": PowerTransformer,
}


def floats(transform):
    """The peer only scales. Ours also checks the range, rounds, and splits into ids."""
    rng = np.random.default_rng(0)
    sample = rng.lognormal(2, 1, 10_000)
    values = rng.uniform(*np.quantile(sample, [0, 0.5]), CELLS) * rng.uniform(1, 8, CELLS)
    column = {"name": "x", "code_type": "float", "args": {"code_len": 4, "base": 32, "transform": transform}}
    codes, scaler = ColumnCodes.fit([column], {"x": sample}), SCALERS[transform]().fit(sample[:, None])
    ids = codes.encode("x", values)
    assert np.abs(codes.decode("x", ids) - values).max() <= codes.bound("x")
    cells = list(values[:PEER_CELLS, None, None])
    scaled = [scaler.transform(cell) for cell in cells]
    contests = {
        "encode": (lambda: codes.encode("x", values), lambda: [scaler.transform(cell) for cell in cells]),
        "decode": (lambda: codes.decode("x", ids), lambda: [scaler.inverse_transform(cell) for cell in scaled]),
    }
    for what, contenders in contests.items():
        ours, theirs = best_seconds(contenders)
        ours, theirs = ours / CELLS, theirs / PEER_CELLS
        detail = f"{ours * 1e9:.0f} ns a cell against {theirs * 1e6:.0f} us"
        report(f"{what} {transform} floats", theirs / ours, "times as fast", detail, at_least=1000)


def table(rows, suffix):
    rng = np.random.default_rng(0)
    gaps = rng.random(rows) < 0.01
    columns = {
        **{f"kind{n}": pa.array(rng.choice(["Adelie", "Chinstrap", "Gentoo"], rows), mask=gaps) for n in range(2)},
        **{f"size{n}": pa.array(rng.normal(40, 5, rows).round(2), mask=gaps) for n in range(3)},
        **{f"count{n}": pa.array(rng.integers(0, 6000, rows), mask=gaps if n else None) for n in range(3)},
    }
    coded, back, source = fresh("coded"), fresh("back"), SCRATCH / f"table.{suffix}"
    (csv.write_csv if suffix == "csv" else pq.write_table)(pa.table(columns), source)
    runs = {
        "run": run_process(REFOLD, "run", source, coded, "-t", "column_codes: {}"),
        "invert": run_process(REFOLD, "invert", coded, back),
    }
    for command, run in runs.items():
        report(f"{command} on {rows:,} rows of 8 columns, {suffix}", run.seconds, "s", f"{run.megabytes:.0f} MB")


def main():
    for transform in SCALERS:
        floats(transform)
    for suffix in ("csv", "parquet"):
        for rows in (100_000, 1_000_000):
            table(rows, suffix)
