"""Join a table of labels to the episodes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any, Literal

from pydantic import PrivateAttr, field_validator

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import EPISODE_PREFIX, Field
from refold.data.roles import INSTRUCTION_NAMES
from refold.data.schema import Schema
from refold.errors import (
    DataError,
    MetadataError,
    UsageError,
    listing,
    located,
    redirect_warnings,
    require,
    suggest,
    warn,
)
from refold.formats.recorded.files import FILE_KEY, GROUP_KEY
from refold.storage import as_location
from refold.transforms.base import Transform, transform
from refold.transforms.ops import Keep, Part
from refold.transforms.options import option
from refold.transforms.per_episode import instruction_in, set_per_episode, success_in
from refold.utils.fingerprint import fingerprint

Columns = Mapping[str, Sequence[Any]]

LABELS_VERSION = 1
_NAMES_A_FILE = r"episode_(name|file)|file(_?name|_?path)?|path|bag"
_NAMES_AN_EPISODE = r"episode(_(index|id|number))?|demo|name|index|id|number"
_INSTRUCTIONS = (*INSTRUCTION_NAMES, "prompt", "language", "task_description")
_SUCCESSES = ("success", "is_success", "successful", "succeeded", "outcome")
_VERDICTS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0", "success", "succeeded", "pass", "ok"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0", "failure", "failed", "fail"), False),
}


@transform("label")
class Label(Transform):
    """Give each episode the values in its row of a CSV file. It has no inverse. A saved recipe holds the table.

    A row names its episode by number, or by the name of its file or group. A column such as `task` or `instruction`
    becomes the instruction, `success` becomes `episode/success`, and any other NAME becomes `episode/NAME`. An empty
    cell leaves the episode's value as it is. Rows that match no episode are named in a warning.

    Example:
        label: {table: labels.csv}
    """

    table: str = option(about="A CSV or TSV file, with a row for each episode.")
    by: str | None = option(None, "The column that names the episode. By default one such as `episode` or `file`.")
    key: str | None = option(None, "An episode-level field for that column to match, in place of numbers and files.")
    instruction: str | None = option(None, "The column of instructions, if it has an unusual name.")
    success: str | None = option(None, "The column that says whether it succeeded, if it has an unusual name.")
    unlabelled: Literal["error", "drop", "keep"] = option("error", "What becomes of an episode that has no row.")
    read: Mapping[str, Any] = option({}, "Options of the CSV reader, such as `encoding`.")

    _columns: Columns | None = PrivateAttr(None)

    @field_validator("table", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        return os.fspath(given) if isinstance(given, os.PathLike) else given

    @property
    def columns(self) -> Columns:
        """Read on first need and then kept, so that what is saved is what ran."""
        if self._columns is None:
            self._columns = _read_table(self.table, self.read)
        return self._columns

    def identity(self) -> Any:
        # Its columns are looked up in order, which a fingerprint of a mapping would not cover.
        return {self.step_name: {**self.to_dict()[self.step_name], "table": fingerprint([*self.columns.items()])}}

    def assets(self) -> Mapping[str, Any]:
        return {self.table: {"version": LABELS_VERSION, "columns": [list(pair) for pair in self.columns.items()]}}

    def with_assets(self, assets: Mapping[str, Any]) -> Transform:
        if self.table not in assets:
            return self
        step = self.model_copy()
        try:
            if assets[self.table]["version"] > LABELS_VERSION:
                raise UsageError("the saved table of labels needs a newer refold. Upgrade it.")
            step._columns = dict(assets[self.table]["columns"])
        except (KeyError, TypeError):
            raise UsageError("the saved table of labels is damaged. Remove it from the section 'assets'.") from None
        return step

    def bind(self, schema: Schema) -> Iterable[Part]:
        with located(file=self.table):
            by = self._column(self.by, _NAMES_A_FILE) if FILE_KEY in schema else None
            by = by or self._column(self.by, f"{_NAMES_AN_EPISODE}|{_NAMES_A_FILE}", "by")
            rows = _Rows(self, by, self._column(None, "split"), schema)
            instruction = self._column(self.instruction, "|".join(_INSTRUCTIONS))
            success = self._column(self.success, "|".join(_SUCCESSES))
            yield Keep(rows.keeps, check_dataset=rows.check, cuts_frames=False)
            for name, cells in self.columns.items():
                if name in (rows.by, rows.split):
                    continue
                if name == instruction:
                    field, cells = instruction_in(schema), [None if cell is None else str(cell) for cell in cells]
                elif name == success:
                    field, cells = success_in(schema), [_verdict(cell, name) for cell in cells]
                else:
                    field = _field(EPISODE_PREFIX + name, cells)
                is_complete = self.unlabelled != "keep" and None not in cells
                yield from set_per_episode(schema, field, partial(rows.cell, cells), is_complete=is_complete)

    def _column(self, stated: str | None, pattern: str, required_as: str | None = None) -> str | None:
        plain = {re.sub(r"\W+", "_", name.lower()).strip("_"): name for name in self.columns}
        if stated is not None:
            if (found := stated if stated in self.columns else plain.get(stated.lower())) is None:
                raise UsageError(f"it has no column {stated!r}. {suggest(stated, self.columns)}")
            return found
        found = next((name for own, name in plain.items() if re.fullmatch(pattern, own)), None)
        if found is None and required_as:
            raise UsageError(
                f"none of {listing(self.columns)} is known to name episodes. Say which with `{required_as}`."
            )
        return found


def _read_table(path: str, options: Mapping[str, Any]) -> Columns:
    require("pyarrow", "tables")
    from refold.formats.table.delimited import DelimitedFile

    file = as_location(path)
    if not file.exists() or file.is_folder():
        raise UsageError(f"no table at {file}. A relative path starts from the current folder.")
    heard: list[Warning] = []
    try:
        with located(file=file), redirect_warnings(heard.append):
            table = DelimitedFile(file, options)
    except MetadataError as error:
        error.message = _as_option(error.message)
        raise
    for warning in (warning for warning in heard if "trim=" not in str(warning)):  # Labels are always trimmed.
        warn(_as_option(str(warning)))
    cells = {name: table.cells(name, 0, table.length).to_pylist() for name in table.schema.names}
    return {
        name: [(cell.strip() or None) if isinstance(cell, str) else cell for cell in own] for name, own in cells.items()
    }


def _as_option(message: str) -> str:
    return re.sub(r"--read (\w+)=([^`]+)", r"read: {\1: \2}", message)


def _verdict(cell: Any, column: str) -> bool | None:
    if cell is not None and str(cell).lower() not in _VERDICTS:
        raise UsageError(f"{cell!r} in the column {column!r} is neither yes nor no. Write true or false.")
    return None if cell is None else _VERDICTS[str(cell).lower()]


def _field(key: str, cells: Sequence[Any]) -> Field:
    dtype = {bool: "bool", int: "int64", float: "float64"}.get(type(next((c for c in cells if c is not None), "")))
    return Field(key, dtype=dtype) if dtype else Field(key, "text", "string")


def _spelling(name: Any) -> str:
    text = str(int(name) if isinstance(name, float) and name.is_integer() else name)
    text = text.replace("\\", "/").removeprefix("./").strip("/").casefold()
    return str(int(text)) if text.isdecimal() else text


class _Rows:
    """Finds each episode's row."""

    def __init__(self, step: Label, by: str | None, split: str | None, schema: Schema) -> None:
        self.by, self.split, self._step = by, split, step
        self._names = step.columns[by or ""]
        self._splits = step.columns[split] if split else [None] * len(self._names)
        is_of_files = not re.fullmatch(r"(episode.?)?(index|id|number)?", (by or "").lower())
        is_numbered = all(_spelling(name).isdecimal() for name in self._names if name is not None)
        self._keys = [schema[step.key].key] if step.key else [key for key in (FILE_KEY, GROUP_KEY) if key in schema]
        if step.key and not schema[step.key].per_episode:
            raise UsageError(f"`key` takes a field with one value for each episode, and {step.key!r} is none.")
        if is_numbered and not step.key and not (is_of_files and self._keys):
            self._keys = []
        elif not self._keys:
            raise UsageError(
                f"the column {by!r} holds names, and the dataset has no {FILE_KEY}. Number the episodes from 0, or "
                "name the field that holds such names with `key`."
            )

    @cached_property
    def _by_name(self) -> dict[tuple[str | None, str], int]:
        rows: dict[tuple[str | None, str], int] = {}
        for row, (split, name) in enumerate(zip(self._splits, self._names, strict=True)):
            if name is not None and rows.setdefault((split and _spelling(split), _spelling(name)), row) != row:
                raise UsageError(f"{name!r} has more than one row. Keep one.", file=self._step.table)
        return rows

    def _row(self, split: str, index: int, values: Sequence[Any]) -> int | None:
        names = (name for name in self._spellings(values)) if self._keys else [str(index)]
        found = (self._by_name.get((own, name)) for name in names for own in (_spelling(split), None))
        return next((row for row in found if row is not None), None)

    def _spellings(self, values: Sequence[Any]) -> Iterator[str]:
        """The most exact first."""
        file, *groups = map(_spelling, values)
        path = PurePosixPath(file or ".")
        files = [file, file.removesuffix(path.suffix), path.name, path.stem]
        if groups:
            ends = [groups[0], groups[0].rpartition("/")[2]]
            yield from (f"{own}/{group}" for own in files for group in ends)
            yield from ends
        yield from map(_spelling, files)

    def _of_episode(self, episode: Episode) -> int | None:
        return self._row(episode.place["split"], episode.place["episode"], [episode[key] for key in self._keys])

    def cell(self, cells: Sequence[Any], episode: Episode) -> Any:
        return None if (row := self._of_episode(episode)) is None else cells[row]

    def keeps(self, episode: Episode) -> bool:
        if self._step.unlabelled == "keep" or self._of_episode(episode) is not None:
            return True
        if self._step.unlabelled == "error":
            raise DataError(f"{self._step.table} has no row for it. Add one, or set `unlabelled` to drop or keep.")
        return False

    def check(self, dataset: Dataset) -> None:
        whole, table = Dataset(dataset.reader), self._step.table
        if not self._keys and self.split is None and len(whole.splits) > 1:
            raise UsageError(
                f"{table} numbers the episodes, and each of {listing(whole.splits)} counts from 0. "
                "Add a column `split`, or name the episodes' files."
            )
        if not dataset.schema.keys() >= set(self._keys):
            return  # A step makes those, so the episodes are matched as they come.
        if not self._keys and "index" not in (self.by or "").lower():
            self._refuse_numbers_of_files(whole)
        matched, missing = dict[int | None, set[Any]](), []
        for split, start, stop in whole.spans:
            chosen = [range(span.start, span.stop) for span in dataset.spans if span.split == split]
            for index in range(start, stop):
                values = dataset.reader.episode_values(split, index, self._keys) if self._keys else []
                matched.setdefault(row := self._row(split, index, values), set()).update(values[:1])
                if row is None and any(index in own for own in chosen):
                    missing.append(f"{split} {index}" + (f" ({'/'.join(map(str, values))})" if values else ""))
        strays = [
            name or f"row {row + 1}" if name != 0 else 0 for row, name in enumerate(self._names) if row not in matched
        ]
        unmatched = f"these rows of {table} match no episode: {listing(strays)}." if strays else ""
        if missing and self._step.unlabelled == "error":
            raise UsageError(
                f"{table} has no row for the episodes {listing(missing)}. Add them, or set `unlabelled` to drop or "
                f"keep.{f' And {unmatched}' if strays else ''}"
            )
        if missing:
            fate = "are dropped" if self._step.unlabelled == "drop" else "keep the values that they have"
            warn(f"label: {table} has no row for the episodes {listing(missing)}, which {fate}.")
        if strays:
            warn(f"label: {unmatched}")
        if shared := [self._names[row] for row, files in matched.items() if row is not None and len(files) > 1]:
            warn(f"label: {listing(shared)} in {table} names episodes of several files, which all get its values.")

    def _refuse_numbers_of_files(self, dataset: Dataset) -> None:
        """Once a take has been deleted, `episode_3.hdf5` is no longer the episode 3."""
        keys = [key for key in (GROUP_KEY, FILE_KEY) if key in dataset.schema][:1]
        places = (
            [(split, index) for split, start, stop in dataset.spans for index in range(start, stop)] if keys else []
        )
        names = [str(dataset.reader.episode_values(*place, keys)[0]) for place in places]
        numbers = [(re.findall(r"\d+", PurePosixPath(name).stem) or [""])[-1] for name in names]
        if {*map(_spelling, numbers)} <= {*map(_spelling, self._names)} and len(set(numbers)) == len(numbers):
            for (_, index), name, number in zip(places, names, numbers, strict=True):
                if int(number) != index:
                    raise UsageError(
                        f"the number {int(number)} in {self._step.table} may mean {name}, which is the episode "
                        f"{index}. Write the episodes' names, or call the column `episode_index` if it counts from 0."
                    )
