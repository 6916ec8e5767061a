from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, Protocol, TypeVar

W = TypeVar("W", bound="Work")
T = TypeVar("T")
R = TypeVar("R")


class Work(Protocol):
    """What all tasks of one run share."""

    @property
    def is_remote(self) -> bool:
        """Whether they wait for a bucket."""


class Worker:
    """What a task may ask of whatever runs it. This base class works alone, and is never stopped."""

    episodes = 0

    def parallel_map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return [function(item) for item in items]

    def check(self) -> None:
        """Raises once the run is to stop, after another task's error or Ctrl-C."""

    def count_episodes(self, count: int) -> None:
        self.episodes += count


class Engine(ABC):
    is_distributed: ClassVar[bool] = False
    """Tasks run in other processes, so the work, each task and each result must pickle."""

    def __init__(self, workers: int | None) -> None:
        self.workers = workers
        """How many tasks may run at once, if the user has said."""

    def ship(self, work: Work) -> None:  # noqa: B027
        """Get ready for this work, and raise now if that cannot be done."""

    @abstractmethod
    def run(
        self,
        work: W,
        do: Callable[[W, T, Worker], R],
        tasks: Iterable[T],
        on_result: Callable[[T, R], None],
        on_episodes: Callable[[int], None] = lambda count: None,
    ) -> None:
        """Do every task at least once. `on_result` is called once for each, in any order and on any thread.

        After a task's error the others are stopped, and then it is raised.
        """

    def in_order(self, work: W, do: Callable[[W, T, Worker], R], tasks: Iterable[T]) -> Iterator[R]:
        """The result of each task. An engine may work ahead of the caller, but only so far."""
        return (do(work, task, Worker()) for task in tasks)
