"""The Ray engine. Each task is a Ray task of one CPU, which Ray runs again elsewhere if its node dies."""

from __future__ import annotations

import errno
import logging
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import islice
from typing import Any, ClassVar
from urllib.parse import urlsplit

import ray
from ray._private.services import canonicalize_bootstrap_address

from refold.engines.base import Engine, R, T, W, Work, Worker
from refold.engines.shipping import Reply, do_nothing, pack, serve
from refold.errors import UsageError, redirect_warnings, warn
from refold.utils.threads import ThreadPool, usable_cores

_CONNECT_SECONDS = 5
_HTTP2_SETTINGS = b"\x04"
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _HTTP2_SETTINGS + bytes(5)
_RETRIES = 5
_TASKS_A_CPU = 2  # One that runs and one that waits, which is also what makes an autoscaler add nodes.
_RECOUNT_SECONDS = 5
_STOP_SECONDS = 30
_RESULT_THREADS = 16


class Cluster(Engine):
    is_distributed: ClassVar[bool] = True

    def __init__(self, workers: int | None, address: str | None) -> None:
        super().__init__(workers)
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        self._is_ours = False
        self._serve = ray.remote(num_cpus=1, max_retries=_RETRIES)(serve)
        self._work: Any = None
        self._shipment: Any = None
        self._cpus, self._counted = 0, -float("inf")

    def close(self) -> None:
        if self._is_ours:
            ray.shutdown()

    def _connect(self) -> None:
        """A program that has connected to Ray itself keeps its connection."""
        if ray.is_initialized():
            return
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if self._address == "local":
            options |= {"num_cpus": self.workers or usable_cores(), "include_dashboard": False}
        try:
            if self._address != "local":
                _require_server(self._address)
            with redirect_warnings():  # The command would print Ray's plans for accelerators.
                ray.init(self._address, **options)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            if "Authentication" in type(error).__name__:  # Older releases of Ray lack the class.
                raise UsageError(
                    f"the Ray cluster {self._address!r} refuses the token. Set RAY_AUTH_TOKEN to the cluster's."
                ) from None
            cause = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
            raise UsageError(
                f"the Ray cluster {self._address!r} cannot be reached ({cause}). "
                "Check --address and RAY_ADDRESS: they take the HOST:PORT that `ray start --head` printed."
            ) from None
        self._is_ours = True

    def ship(self, work: Work) -> None:
        if work is not self._work:
            shipment = pack(work)
            self._connect()
            self._work, self._shipment = work, ray.put(shipment)
            list(self.in_order(work, do_nothing, [None]))  # What one worker cannot do, none is likely to.

    def _capacity(self) -> int:
        """How many tasks to have under way. It bounds what this process holds, however many there are."""
        if time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self._cpus, self._counted = int(ray.cluster_resources().get("CPU", 0)), time.monotonic()
            if not self._cpus:
                warn("the Ray cluster has no CPUs now. The work waits until a node with some joins.")
        limit = self.workers if self._address != "local" or not self._is_ours else None
        return limit or _TASKS_A_CPU * max(1, self._cpus)

    def run(
        self,
        work: W,
        do: Callable[[W, T, Worker], R],
        tasks: Iterable[T],
        on_result: Callable[[T, R], None],
        on_episodes: Callable[[int], None] = lambda count: None,
    ) -> None:
        with ThreadPool(_RESULT_THREADS) as pool, closing(self._replies(work, do, tasks, in_order=False)) as replies:
            handled: deque[Future[None]] = deque()  # On threads, since `on_result` may wait for a bucket.
            for task, reply in replies:
                handled.append(pool.submit(on_result, task, reply.result))
                on_episodes(reply.episodes)
                while handled and (handled[0].done() or len(handled) > _RESULT_THREADS):
                    handled.popleft().result()
            for future in handled:
                future.result()

    def in_order(self, work: W, do: Callable[[W, T, Worker], R], tasks: Iterable[T]) -> Iterator[R]:
        return (reply.result for _, reply in self._replies(work, do, tasks, in_order=True))

    def _replies(
        self, work: Work, do: Callable[..., Any], tasks: Iterable[T], in_order: bool
    ) -> Generator[tuple[T, Reply]]:
        """Keep the cluster busy. Results wait on the nodes that made them until they are asked for."""
        self.ship(work)
        waiting = iter(tasks)
        running: dict[Any, T] = {}
        try:
            while True:
                for task in islice(waiting, max(0, self._capacity() - len(running))):
                    # In a list, so that a worker fetches the shipment only if it has not read it yet.
                    running[self._serve.remote([self._shipment], do, task)] = task
                if not running:
                    return
                for ended in ray.wait(list(running)[: 1 if in_order else None], timeout=1)[0]:
                    task = running.pop(ended)
                    yield task, _receive(ended, task)
        finally:
            _stop(list(running))


def _require_server(address: str) -> None:
    """See that a gRPC server is there, since Ray itself would go on trying for many minutes."""
    if address.startswith("http"):
        raise ValueError("this is the address of a dashboard")
    if address == "auto":
        address = str(canonicalize_bootstrap_address(address))
    parts = urlsplit(address if "://" in address else f"ray://{address}")
    if parts.port is None:
        raise ValueError("it has no port")
    with socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS) as connection:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            connection.sendall(_HTTP2_GREETING)
            if connection.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                raise ValueError("something other than Ray answers there")


def _receive(reference: Any, task: object) -> Reply:
    try:
        reply: Reply = ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if "No module named 'refold" in str(error):
            raise UsageError("a node of the cluster lacks refold. Install the same version on every node.") from None
        raise
    except ray.exceptions.RayError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise OSError(
            errno.EIO,
            f"Ray could not finish {task or 'a task'} ({cause}). Run the same command again: finished work is kept. "
            "If the same task fails, it crashes its worker or needs more memory",
        ) from None
    for warning in reply.warnings:
        warn(warning)
    if reply.error:
        raise reply.error
    return reply


def _stop(running: list[Any]) -> None:
    """Wait too, so that nothing is written after the caller has tidied up."""
    if running and ray.is_initialized():
        with suppress(ray.exceptions.RayError):
            for reference in running:
                ray.cancel(reference, force=True)  # An interrupt would leave its upload running.
            ray.wait(running, num_returns=len(running), timeout=_STOP_SECONDS, fetch_local=False)
