"""`refold.ColumnCodes`: the cells of a table as token ids, in NeMo's layout."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, Protocol, get_args

import numpy as np

from refold.data.values import Array
from refold.errors import DataError, MissingKeyError, UsageError, listing, located, suggest
from refold.storage import PathLike, as_location
from refold.tokens.cells import as_cells
from refold.tokens.coders import CODERS, Coder
from refold.tokens.columns import ColumnSpec, code_type_of
from refold.tokens.digits import Range
from refold.tokens.fitting import fit_coders
from refold.tokens.tabular import TabularTokenizer, checked_ids

Rounding = Literal["nearest", "floor"]

CODES_VERSION = 1
STEP_NAME = "column_codes"
# Cells at a time, so that the temporaries stay in a core's cache.
_RUN = 1 << 14


class _Saveable(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


class ColumnCodes:
    """Each cell becomes a fixed number of ids. Columns take consecutive blocks of ids from 0. Immutable.

    >>> columns = [{"name": "n", "code_type": "int", "args": {"code_len": 2, "base": 10}}]
    >>> codes = ColumnCodes.fit(columns, {"n": [5, 42]})
    >>> codes.encode("n", [17, None]).tolist()
    [[11, 2], [20, 9]]
    >>> codes.decode("n", [[11, 2]]).tolist()
    [17]
    """

    def __init__(self, coders: Sequence[Coder]) -> None:
        self._coders = {coder.spec.name: coder for coder in coders}
        starts = list(accumulate((coder.ranges[0][1] for coder in coders), initial=0))
        self._starts = dict(zip(self._coders, starts, strict=False))
        self._vocab_size = starts[-1]

    @classmethod
    def fit(
        cls, columns: Sequence[Mapping[str, Any]] | None, table: Mapping[str, Any], rounding: Rounding = "nearest"
    ) -> ColumnCodes:
        """`columns` is a list of `{name, code_type, args}`, or None to have one proposed from the data.

        `table` maps each name to its values. `rounding="floor"` gives NeMo's ids for floats.
        """
        if rounding not in get_args(Rounding):
            raise UsageError(f"no rounding {rounding!r}. Choose 'nearest' or 'floor'.")
        names = list(getattr(table, "column_names", table))
        specs = None if columns is None else parse_columns(columns)
        cells = {}
        for name in names if specs is None else (spec.name for spec in specs):
            if name not in names:
                raise MissingKeyError(f"the table has no column {name!r}. {suggest(name, map(str, names))}")
            with located(field=name):
                cells[str(name)] = as_cells(table[name])
        if not cells:
            raise UsageError("there are no columns to fit. Give at least one.")
        specs = specs or [ColumnSpec(name, code_type_of(values)) for name, values in cells.items()]
        return cls(fit_coders(specs, [cells], rounding))

    @classmethod
    def propose(cls, table: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Columns that hold this table, to edit and pass to `fit`."""
        return cls.fit(None, table).columns

    @property
    def vocab_size(self) -> int:
        """The number of ids that all columns take together."""
        return self._vocab_size

    @property
    def columns(self) -> list[dict[str, Any]]:
        """As `fit` takes them, with every argument spelt out."""
        return [coder.spec.to_dict() for coder in self._coders.values()]

    @property
    def sizes(self) -> dict[str, int]:
        """The number of ids in a cell of each column, in order."""
        return {name: len(coder.ranges) for name, coder in self._coders.items()}

    def encode(self, name: str, values: Iterable[Any]) -> Array:
        """N numbers, or their text, as int64 (N, code length). None, NaN, `nan` and an empty text are missing."""
        coder = self._coder(name)
        with located(field=name):
            cells = as_cells(values)
            ids = np.empty((len(cells), len(coder.ranges)), np.int64)
            for start in range(0, len(cells), _RUN):
                np.add(coder.encode(cells[start : start + _RUN]), self._starts[name], out=ids[start : start + _RUN])
        return ids

    def decode(self, name: str, ids: Any) -> Array:
        """(N, code length) ids as N values. A missing float is NaN; other missing cells are None, among objects."""
        with located(field=name):
            return np.concatenate([self._coder(name).decode(run) for run in self._runs(name, ids)])

    def decode_text(self, name: str, ids: Any) -> list[str | None]:
        """`decode` as text, with enough digits to tell a float's code from its neighbours."""
        with located(field=name):
            return [text for run in self._runs(name, ids) for text in self._coder(name).texts(run)]

    def ranges(self, name: str | None = None) -> list[Range]:
        """The half-open range of ids that is valid at each position of a cell, or with no name of a whole row.

        The key of a vector that the `column_codes` step coded stands for all its dimensions.
        """
        if name is None or name not in self._coders:
            names = [n for n in self._coders if name is None or re.fullmatch(rf"{re.escape(name)}(\.\d+)+", n)]
            if names:
                return [ids for each in names for ids in self.ranges(each)]
        coder = self._coder(str(name))
        return [(start + self._starts[str(name)], stop + self._starts[str(name)]) for start, stop in coder.ranges]

    def bound(self, name: str) -> float:
        """The most that a value within the fitted range changes on a round trip."""
        return self._coder(name).bound

    def snapped(self, name: str, values: Iterable[Any]) -> Array:
        """Which values have no code of their own for want of `fillall`, and get the nearest that there is."""
        with located(field=name):
            return self._coder(name).snapped(as_cells(values))

    def tokenizer(self, delimiter: str = ",", special_tokens: Sequence[str] = ()) -> TabularTokenizer:
        """Turns rows of text into one stream of ids, and back."""
        return TabularTokenizer(self, delimiter, special_tokens)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data that `from_dict` takes."""
        coders = self._coders.values()
        columns = [{**coder.spec.to_dict(), "fitted": copy.deepcopy(coder.state)} for coder in coders]
        return {"version": CODES_VERSION, "rounding": next(iter(coders)).rounding, "columns": columns}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> ColumnCodes:
        """The codes that `to_dict` described."""
        if isinstance(data, Mapping) and isinstance(data.get("version"), int) and data["version"] > CODES_VERSION:
            raise UsageError(f"the codes have version {data['version']}, which needs a newer refold. Upgrade it.")
        try:
            columns = copy.deepcopy(data["columns"])
            states = [column.pop("fitted") for column in columns]
            if (rounding := data["rounding"]) not in get_args(Rounding):
                raise KeyError(rounding)
            specs = zip(parse_columns(columns), states, strict=True)
            return cls([CODERS[spec.code_type](spec, state, rounding) for spec, state in specs])
        except (KeyError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
            raise UsageError(f"these are no saved column codes, or they are damaged ({error!r}). Fit again.") from None

    @classmethod
    def from_recipe(cls, recipe: _Saveable, source: str | None = None) -> ColumnCodes:
        """The codes of a fitted recipe's `column_codes` step. `source` chooses within a mixture."""
        fits = [fit for name, fit in recipe.to_dict().get("fitted", {}).items() if source in (None, name)]
        states = [entry["state"] for fit in fits for entry in fit["states"].values() if entry["name"] == STEP_NAME]
        if len(states) != 1:
            remedy = "Choose one with `source=`." if len(fits) > 1 else "It must have one such step, and be fitted."
            raise UsageError(f"the recipe holds {len(states)} sets of column codes. {remedy}")
        return cls.from_dict(states[0]["codes"])

    def save(self, path: PathLike) -> None:
        """Write the codes as JSON."""
        as_location(path).write_json(self.to_dict())

    @classmethod
    def load(cls, path: PathLike) -> ColumnCodes:
        """Read a file that `save` wrote."""
        if not as_location(path).exists():
            raise UsageError(f"there is nothing at {path}. Check the path.")
        with located(file=path):
            return cls.from_dict(as_location(path).read_json())

    def __repr__(self) -> str:
        return f"<ColumnCodes of {listing(self._coders)}: {self.vocab_size} ids>"

    def _coder(self, name: str) -> Coder:
        if name not in self._coders:
            raise MissingKeyError(f"no column {name!r}. {suggest(name, self._coders)}")
        return self._coders[name]

    def _runs(self, name: str, given: Any) -> Iterator[Array]:
        """The ids, checked and counted from the column's first. There is always one run at least."""
        ids, ranges = checked_ids(given), self.ranges(name)
        ids = ids.reshape(0, len(ranges)) if ids.shape == (0,) else ids
        if ids.ndim != 2 or ids.shape[1] != len(ranges):
            raise DataError(
                f"the ids have the shape {ids.shape}, but a cell has {len(ranges)}. Pass (cells, {len(ranges)})."
            )
        for first in range(0, max(1, len(ids)), _RUN):
            run = np.asfortranarray(ids[first : first + _RUN])
            for position, (start, stop) in enumerate(ranges):
                if (outside := (run[:, position] < start) | (run[:, position] >= stop)).any():
                    raise DataError(
                        f"the id {run[outside, position][0]} is outside {start} to {stop - 1}, the range of position "
                        f"{position}. Sample within `ranges`, and decode with the codes that encoded."
                    )
            yield run - self._starts[name]


def parse_columns(columns: Any) -> list[ColumnSpec]:
    if not isinstance(columns, Sequence) or isinstance(columns, str) or not columns:
        raise UsageError("`columns` must be a list of {name, code_type, args}, with at least one.")
    specs = [ColumnSpec.parse(column) for column in columns]
    if twice := [name for name, count in Counter(spec.name for spec in specs).items() if count > 1]:
        raise UsageError(f"the column {twice[0]!r} is listed twice. Remove one.")
    return specs
