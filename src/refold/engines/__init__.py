"""What runs tasks: threads here, or the processes of a Ray cluster. Engines only schedule."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from refold.engines.base import Engine
from refold.engines.threads import Threads
from refold.errors import UsageError, require, suggest


@contextmanager
def open_engine(engine: str | Engine, workers: int | None = None, address: str | None = None) -> Iterator[Engine]:
    """One that is open already is passed through, and stays open."""
    if workers is not None and workers < 1:
        raise UsageError(f"the number of workers is {workers}. Choose 1 or more.")
    if isinstance(engine, Engine):
        yield engine
    elif engine == "ray":
        require("ray", "ray")
        from refold.engines.cluster import Cluster

        with closing(Cluster(workers, address)) as cluster:
            yield cluster
    elif engine != "local":
        raise UsageError(f"no engine {engine!r}. {suggest(engine, ['local', 'ray'])}")
    elif address is not None:
        raise UsageError("--address names a Ray cluster. Add --engine ray, or leave it out.")
    else:
        yield Threads(workers)
