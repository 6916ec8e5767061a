"""The few operations that every transform is made of.

A transform's `bind` looks at a schema and yields these. Running one reads no data: it only rewires an
episode's columns, so work is done for exactly the keys and frames that someone later asks for.
"""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from refold.data.column import Column, Reading
from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX, Field, Shape, describe_shape, shape_fits
from refold.data.schema import Schema
from refold.data.values import Array, Frames, Lazy, box, dense, elements, is_boxed, lead_shape, repeated, resolve, unbox
from refold.errors import Cause, DataError, RefoldError, UsageError, describe_exception, located
from refold.media.warp import resolve_together

Scope = Literal["episode", "frame", "window", "batch"]
_GENERATORS_AT_ONCE = 64


class StepContext(NamedTuple):
    label: str
    """Such as `step 2 (resize)`."""
    random_name: str = ""
    """Seeds the step's random numbers. Adding a step of another name does not change it."""
    checks_output: bool = True
    position: int = 0
    """In its plan. It names the step in a stored trace."""


class Op(ABC):
    scope: Scope = "frame"
    """How much of the data it must see at once."""
    runs_on_robot: ClassVar[bool] = True
    """If not, what it would write is absent there, as a target is."""
    robot_provides: ClassVar[bool] = False
    """It does not run there, and what the robot gives under its keys stays."""

    @property
    def is_random(self) -> bool:
        return False

    @property
    def takes_rows(self) -> bool:
        """Whether it can run on a block of a table's rows as if on each."""
        return self.scope == "frame"

    @property
    def flows(self) -> Mapping[str, Sequence[str]]:
        """Each key that it writes, with the keys that it reads for it."""
        return {}

    def reshape(self, schema: Schema) -> Schema:
        return schema

    def check(self, dataset: Dataset) -> None:  # noqa: B027
        """Refuse a dataset that the options do not fit, for reasons that its schema does not show."""

    @abstractmethod
    def run(self, episode: Episode, context: StepContext) -> Episode | None:
        """None drops the episode. What an absent column would feed is absent too."""


@dataclass(frozen=True)
class Undo:
    """An operation of the inverse. A step's run in reverse order, and may read its `scratch` fields.

    `bound` is the most that a value in range changes on a round trip: 0 for an exact inverse, infinity where
    no number can be given, as for a resampled image. Without `after_storage`, a rewrite does not save the
    scratch fields that it reads, which may be as large as the data. With `one_frame`, they hold only for the frame
    that was traced, and not for the others that a later window puts beside it.
    """

    op: Op
    bound: float | Array = 0.0
    after_storage: bool = True
    one_frame: bool = False


@dataclass(frozen=True)
class Note:
    """A warning that a step yields from `bind`. The user gets it once, with the step's name, before any data is read.

    `about_storage` keeps it from `apply`, where nothing is stored. To warn of a value, call `refold.warn`.
    """

    text: str
    about_storage: bool = False
    cause: Cause | None = None


Part = Op | Undo | Note


def scratch(name: str, shape: Shape = (), dtype: str = "float64") -> Field:
    """A field that only its own step sees. Write it with `Compute`, and read it like any other.

    If an `Undo` of the step reads it, `apply` keeps its value in the trace, and a rewrite stores it.
    """
    return Field(SCRATCH_PREFIX + name, dtype=dtype, shape=shape)


@dataclass(frozen=True)
class Write(Op):
    field: Field
    reads: Sequence[Field]

    @abstractmethod
    def make_column(self, episode: Episode, context: StepContext) -> Column: ...

    @property
    def flows(self) -> Mapping[str, Sequence[str]]:
        return {self.field.key: [field.key for field in self.reads]}

    def reshape(self, schema: Schema) -> Schema:
        return schema if self.field.key.startswith(SCRATCH_PREFIX) else schema.with_fields([self.field])

    def run(self, episode: Episode, context: StepContext) -> Episode:
        columns = dict(episode.columns)
        if all(field.key in columns for field in self.reads):
            columns[self.field.key] = self.make_column(episode, context)
        else:
            columns.pop(self.field.key, None)
        return episode.with_columns(columns)


@dataclass(frozen=True)
class Compute(Write):
    """Write `field` as `function(*reads)`, frame by frame. The function must not edit its arguments.

    It must give the same for the same arguments, since a result that cannot vary is worked out only once.

    `takes` says what the function is given:

    - `elements`: one element of each field at a time;
    - `lazy`: the same, but a picture may be a `Lazy`, whose shape is known without decoding it;
    - `arrays`: arrays with any leading axes, or none, that broadcast against each other;
    - `columns`: the values of all the frames that are being read, in whichever form they are.

    If `field` has fewer time axes than what it reads, the function gets whole windows: a (16, 7) chunk in place of
    one action. If it has more, as in the `Undo` of such a step, the function returns whole windows.

    `draws="NAME"` makes it random: a numpy generator comes first, or None in evaluation mode. Operations of one step
    that give the same NAME get the same random numbers for a sample.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    takes: Literal["elements", "lazy", "arrays", "columns"] = "elements"
    draws: str | None = None
    scope: Scope = "frame"

    @property
    def is_random(self) -> bool:
        return self.draws is not None

    @cached_property
    def added_axes(self) -> int:
        """How many more time axes it writes than it reads. It is negative where it takes whole windows."""
        read = [len(field.window) for field in self.reads if not field.key.startswith(SCRATCH_PREFIX)]
        return len(self.field.window) - max(read) if read and not self.field.key.startswith(SCRATCH_PREFIX) else 0

    def make_column(self, episode: Episode, context: StepContext) -> Column:
        inputs = [episode.columns[field.key] for field in self.reads]
        if not self.added_axes or self.takes == "columns" or (self.takes == "arrays" and self.added_axes < 0):
            return Computed(self, inputs, context)

        def regrouped(
            column: Column, old: Field, new: Field, function: Callable[[Field, Field, Array], Array]
        ) -> Column:
            return Computed(Compute(new, [old], partial(function, old, new), takes="columns"), [column], context)

        # The time axes that only one side has become axes of its elements.
        shared = len(self.field.window) - max(0, self.added_axes)
        field, *reads = (
            each.replace(kind="array", window=each.window[:shared], shape=each.window[shared:] + each.shape)
            if len(each.window) > shared
            else each
            for each in (self.field, *self.reads)
        )
        inputs = [regrouped(*each, _windows_as_elements) for each in zip(inputs, self.reads, reads, strict=True)]
        column = Computed(replace(self, field=field, reads=reads), inputs, context)
        return regrouped(column, field, self.field, _elements_as_windows) if self.added_axes > 0 else column


@dataclass(frozen=True, kw_only=True)
class Warping(Compute):
    """Sends the first field that it reads through the `Warp` that the second holds, or through its inverse."""

    is_inverse: bool = False


def computations(column: Column) -> Iterator[tuple[Compute, Sequence[Column]]]:
    """The operations that made a column out of their first input, the last first, each with all its inputs."""
    while column.inputs:
        if isinstance(column, Computed):
            yield column.op, column.inputs
        column = column.inputs[0]


def _windows_as_elements(field: Field, whole: Field, values: Array) -> Array:
    axes = len(field.window) - len(whole.window)
    if not axes or not is_boxed(values):
        return values
    windows = values.reshape(-1, *values.shape[-axes:])
    return box((unbox(window, field) for window in windows), values.shape[:-axes])


def _elements_as_windows(whole: Field, field: Field, values: Array) -> Array:
    stacked = dense(values, whole) if field.is_numeric else np.array(values.tolist(), object)
    if stacked is None:
        raise DataError("its windows differ in length, or one is absent. Pass them one at a time.")
    return stacked


@dataclass(frozen=True)
class Move(Op):
    """Rename, copy, describe or drop columns without reading them, so that a rewrite still copies their bytes.

    `moves` pairs the key that a column has with the field that it becomes. The old key stays, unless it is
    in `drop`. All the moves happen at once, so two columns can swap.
    """

    moves: Sequence[tuple[str, Field]] = ()
    drop: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not all(len(move) == 2 and isinstance(move[1], Field) for move in self.moves) or isinstance(self.drop, str):
            raise UsageError(
                "`Move` takes pairs of a key and a field, and a list of keys to drop. "
                "To rename: Move([('a', schema['a'].replace(key='b'))], drop=['a'])."
            )

    @property
    def flows(self) -> Mapping[str, Sequence[str]]:
        return {field.key: [key] for key, field in self.moves}

    def reshape(self, schema: Schema) -> Schema:
        moved = [field for _, field in self.moves]
        schema = schema.with_fields(moved).without(set(self.drop) - {field.key for field in moved})
        return schema.with_fields(_without_dangling_links(schema))

    def run(self, episode: Episode, context: StepContext) -> Episode:
        gone = {*self.drop, *(field.key for _, field in self.moves)}
        columns = {key: column for key, column in episode.columns.items() if key not in gone}
        columns.update((field.key, episode.columns[key]) for key, field in self.moves if key in episode.columns)
        return episode.with_columns(columns)


def _without_dangling_links(schema: Schema) -> Iterable[Field]:
    # When a camera is dropped, the first picture left on its grid takes over.
    heirs: dict[str | None, str] = {}
    for field in schema.values():
        if field.is_picture:
            heirs.setdefault(field.camera, field.key)
    for field in schema.values():
        if field.camera is not None and field.camera not in schema:
            heir = heirs.get(field.camera)
            field = field.replace(camera=None if heir == field.key else heir)
        yield field.replace(rows=None) if field.rows is not None and field.rows not in schema else field


@dataclass(frozen=True)
class Keep(Op):
    """Choose what stays of an episode. `function` returns True, False, or the numbers of the frames to keep.

    It runs on datasets only, never on the robot.
    """

    function: Callable[[Episode], bool | Frames]
    _: KW_ONLY
    check_dataset: Callable[[Dataset], None] | None = None
    rows: Callable[[Episode], Array] | None = None
    """A faster way to the same verdicts for a block of a table's rows: one bool for each."""
    cuts_frames: bool = True
    """False if it only ever keeps or drops a whole episode."""
    scope: Scope = "episode"
    runs_on_robot = False

    @property
    def takes_rows(self) -> bool:
        return self.rows is not None

    def check(self, dataset: Dataset) -> None:
        if self.check_dataset:
            self.check_dataset(dataset)

    def run(self, episode: Episode, context: StepContext) -> Episode | None:
        with blame(context.label):
            kept = self.rows(episode) if self.rows and episode.is_rows else self.function(episode)
        if np.ndim(kept) == 0:
            return episode if kept else None
        frames = np.arange(len(episode))[kept]
        return episode if np.array_equal(frames, np.arange(len(episode))) else episode.take(frames)


class blame(located):
    """Name the step in any error. One that is not refold's own also says which line raised it."""

    def __init__(self, step: str, **place: Any) -> None:
        super().__init__(step=step, **place)

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        if error is None:
            return
        if isinstance(error, Exception) and not isinstance(error, RefoldError | OSError | MemoryError | Warning):
            raise UsageError(describe_exception(error), **self.place) from error
        super().__exit__(kind, error, trace)


class Computed(Column):
    """The column of a `Compute`."""

    def __init__(self, op: Compute, inputs: Sequence[Column], context: StepContext) -> None:
        self.op = op
        self.inputs = inputs
        self.context = context
        self.is_random = op.is_random
        # A map that is still pending must not join one that comes after a random step only when that does nothing.
        self.takes_lazy = op.takes == "lazy" and not any(column.is_random for column in (self, *inputs))
        self._reads_constants = all(column.is_constant for column in inputs)
        self.is_constant = self._reads_constants and not op.is_random
        self.frame_bytes = max([op.field.nominal_bytes, *(column.frame_bytes for column in inputs)])
        self._is_scratch = op.field.key.startswith(SCRATCH_PREFIX)
        self._is_converted = not self._is_scratch and op.field.is_numeric
        self._is_checked = context.checks_output and self._is_converted
        named = (op.reads[0] if self._is_scratch and op.reads else op.field).key
        self._blame = blame(context.label, field=None if named.startswith(SCRATCH_PREFIX) else named)
        self._constant: Array | None = None

    def read(self, frames: Frames, reading: Reading) -> Array:
        is_fixed = self.is_constant or (self._reads_constants and reading.sample_seed is None)
        if not is_fixed or not len(frames):
            return self._compute(frames, reading)
        if self._constant is None:
            self._constant = self._compute(frames[:1], reading)
        return repeated(self._constant, len(frames))

    def _compute(self, frames: Frames, reading: Reading) -> Array:
        op = self.op
        inputs = [reading.get(column, frames) for column in self.inputs]
        with self._blame:
            if op.takes == "columns":
                return np.asarray(op.function(*inputs))
            if op.takes == "arrays" and not self.is_random:
                arrays = [array for array in map(dense, inputs, op.reads) if array is not None]
                if len(arrays) == len(inputs):
                    return self._whole(arrays)
            return self._one_by_one(inputs, frames, reading)

    def _whole(self, arrays: Sequence[Array]) -> Array:
        op = self.op
        leads = [array.ndim - len(field.shape) for array, field in zip(arrays, op.reads, strict=True)]
        rank = max(leads)
        if min(leads) < rank:  # Frames come first, so a value without time axes gets them after its frames.
            arrays = [
                array.reshape(array.shape[:lead] + (1,) * (rank - lead) + array.shape[lead:])
                for array, lead in zip(arrays, leads, strict=True)
            ]
        result = np.asarray(op.function(*map(_read_only, arrays)))
        if self._is_checked:
            if result.ndim != rank + len(op.field.shape):  # It may have taken whole windows.
                rank += op.added_axes
            require_planned(op.field, result.shape[rank:], result.dtype)
        return result

    def _one_by_one(self, inputs: Sequence[Array], frames: Frames, reading: Reading) -> Array:
        """All bookkeeping comes first: a picture empties the cache, after which Python is several times slower."""
        op = self.op
        lead = max(map(lead_shape, inputs, op.reads), key=len, default=(len(frames),))
        flat = inputs if len(lead) == 1 else list(map(elements, inputs, op.reads))
        count = math.prod(lead)
        for values, field in zip(flat, op.reads, strict=True) if not self.takes_lazy and count > 1 else ():
            if field.is_picture and is_boxed(values):
                resolve_together(values)
        numbers = _spread(frames.tolist(), count)
        spread = [_spread(values if self.takes_lazy else _read_only(values), count) for values in flat]
        generators = self._generators(numbers, reading) if self.is_random else iter(())
        results: list[Any] = []
        try:
            for frame, *arguments in zip(numbers, *spread, strict=True):
                generator = [next(generators)] if self.is_random else []
                if type(None) in map(type, arguments):
                    self._refuse_to_lose(arguments, frame)
                    results.append(None)
                    continue
                given = arguments if self.takes_lazy else map(_read_only, map(resolve, arguments))
                result = op.function(*generator, *given)
                results.append(self._element(result) if self._is_converted else result)
        except RefoldError:
            with located(frame=numbers[len(results)] if self.context.checks_output else None):
                raise
        return box(results, lead)

    def _refuse_to_lose(self, arguments: Sequence[Any], frame: int) -> None:
        """What a missing value would feed is missing too, but that must not wipe out a value that is there."""
        given = {field.key: argument is not None for field, argument in zip(self.op.reads, arguments, strict=True)}
        if given.get(self.op.field.key):
            missing = next(key for key in given if not given[key]).removeprefix(SCRATCH_PREFIX)
            raise DataError(
                f"it has a value, but {missing!r}, which is needed to work out the new one, has none. "
                "Leave out such frames, or the field.",
                frame=frame,
            )

    def _generators(self, frames: Sequence[int], reading: Reading) -> Iterator[np.random.Generator | None]:
        name = zlib.crc32(f"{self.context.random_name}/{self.op.draws}".encode(errors="surrogateescape"))
        seed = reading.sample_seed
        for start in range(0, len(frames), _GENERATORS_AT_ONCE):
            some = frames[start : start + _GENERATORS_AT_ONCE]
            yield from [None if seed is None else _seeded([name, *seed(frame)]) for frame in some]

    def _element(self, result: Any) -> Any:
        if result is None or isinstance(result, Lazy):
            return result
        # Python's numbers and lists have no dtype of their own to contradict the field's.
        has_dtype = isinstance(result, (np.ndarray, np.generic))
        array = np.asarray(result, None if has_dtype else self.op.field.dtype)
        if self._is_checked:
            require_planned(self.op.field, array.shape, array.dtype)
        return array


def _spread(values: Any, count: int) -> Any:
    """A value without time axes serves each step of its frame's window."""
    return values if len(values) == count else [values[position * len(values) // count] for position in range(count)]


def _seeded(numbers: list[int]) -> np.random.Generator:
    """`default_rng(numbers)`, which spends a third of its time on turning a list into 32-bit words."""
    are_words = min(numbers) >= 0 and max(numbers) < 1 << 32
    return np.random.default_rng(np.array(numbers, np.uint32) if are_words else numbers)


def require_planned(field: Field, shape: Shape, dtype: np.dtype[Any]) -> None:
    if dtype != field.dtype or (shape != field.shape and not shape_fits(shape, field.shape)):
        raise UsageError(
            f"the step returned {dtype} {describe_shape(shape)}, but planned {field.dtype} "
            f"{describe_shape(field.shape)}. Convert the result, or declare the field as it is."
        )


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.flags.writeable and not is_boxed(value):
        value = value.view()
        value.setflags(write=False)
    return value
