"""The text of each row's task. Where the table of tasks does not settle it, the list of episodes may."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from refold.data.column import Column, Reading
from refold.data.values import Array, Frames, box
from refold.errors import DataError, listing
from refold.formats.lerobot.arrow import unescaped


class Tasks:
    def __init__(self, file: str, rows: Iterable[tuple[int, Any]]) -> None:
        self.file = file
        self._stated: dict[int, dict[str, None]] = {}
        for number, text in rows:
            stated = self._stated.setdefault(number, {})
            if text is not None and text == text:  # pandas leaves NaN.
                stated[unescaped(str(text))] = None
        self.texts = {number: next(iter(own), "") for number, own in sorted(self._stated.items())}
        """The first of each number."""

    def faults(self) -> Iterator[str]:
        for state, wrong in (
            ("no text", [number for number, own in self._stated.items() if not own]),
            ("several texts", [number for number, own in self._stated.items() if len(own) > 1]),
        ):
            if wrong:
                yield f"{self.file} gives {state} for task_index {listing(wrong, 3)}, so the list of episodes decides"

    def is_plain(self, number: int) -> bool:
        return len(self._stated.get(number, ())) == 1 and bool(self.texts[number].strip())

    def with_those_of(self, lines: Iterable[Any]) -> list[str]:
        """All texts that a row may have. `lines` are the episodes' `tasks`."""
        is_settled = self.texts and all(map(self.is_plain, self.texts))
        listed = () if is_settled else (text for line in lines for text in listed_texts(line))
        return list(dict.fromkeys([*self.texts.values(), *listed]))

    def of_episode(self, numbers: Collection[int], listed: Collection[str]) -> dict[int, str]:
        """The text of each number that an episode's rows have, as far as it can be known."""
        texts = {number: self.texts[number] for number in numbers if self.is_plain(number)}
        spare = set(listed) - set(texts.values())
        doubtful = [number for number in numbers if number not in texts]
        for number in doubtful:
            stated = self._stated.get(number, {}).keys()
            fitting = spare & stated if len(stated) > 1 else spare if len(doubtful) == 1 else set()
            if len(chosen := fitting if len(fitting) == 1 else stated) == 1:
                (texts[number],) = chosen
        return texts


def listed_texts(listed: Any) -> list[str]:
    """What a line of the list of episodes has under `tasks`."""
    texts = listed if isinstance(listed, list) else [listed]
    return [unescaped(text) for text in texts if isinstance(text, str) and text.strip()]


def _numbers(values: Array) -> Array:
    """A null is -1."""
    return values if values.dtype.kind in "iu" else np.nan_to_num(values.astype(float), nan=-1).astype(np.int64)


class TaskColumn(Column):
    def __init__(self, numbers: Column, length: int, tasks: Tasks, listed: Any) -> None:
        self._numbers, self._length, self._tasks, self._listed = numbers, length, tasks, listed

    def read(self, frames: Frames, reading: Reading) -> Array:
        values = _numbers(reading.get(self._numbers, frames))
        numbers, texts = sorted(set(values.tolist())), self._tasks.texts
        if not all(map(self._tasks.is_plain, numbers)):
            texts = self.texts()
            if unknown := [number for number in numbers if number not in texts]:
                raise DataError(
                    f"its task_index {unknown[0]} is not among the dataset's tasks, or has no one text there. "
                    f"Fix {self._tasks.file}, or give the task with `set_task`."
                )
        return box(texts[number] for number in numbers)[np.searchsorted(numbers, values)]

    def texts(self) -> dict[int, str]:
        """Of the whole episode's numbers."""
        numbers = sorted(set(_numbers(self._numbers.read(np.arange(self._length), Reading())).tolist()))
        return self._tasks.of_episode(numbers, listed_texts(self._listed))
