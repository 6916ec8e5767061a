"""Run every `bench_NAME.py`, or those named: `make bench ONLY=rlds`. Exits with 1 if a target is missed.

`loader` stands for every `loader_PART`, and so do `lerobot` and `rlds` for theirs.
"""

import importlib
import os
import platform
import shutil
import sys
from pathlib import Path

from benchmarks import harness

# The targets are stated for two cores.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
print(f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}")
every = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
chosen = []
for asked in sys.argv[1:]:
    if not (parts := [name for name in every if f"{name}_".startswith(f"{asked}_")]):
        sys.exit(f"No benchmark is called {asked}. Choose among {', '.join(every)}.")
    chosen += parts
try:
    for name in chosen or every:
        print(f"\n== {name}", flush=True)
        importlib.import_module(f"benchmarks.bench_{name}").main()
finally:
    shutil.rmtree(harness.SCRATCH, ignore_errors=True)
sys.exit(f"Missed: {'; '.join(harness.misses)}" if harness.misses else 0)
