"""The classes that transforms derive from, and their registry."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

from pydantic import PrivateAttr

from refold.data.dataset import Dataset
from refold.data.field import Field, Kind
from refold.data.schema import Schema
from refold.data.values import Array, Frames
from refold.errors import UsageError, listing
from refold.media.codecs import with_fitting_encoding
from refold.transforms.ops import Compute, Part, Undo
from refold.transforms.options import Keys, Options, option
from refold.utils.registry import Registry

LATER_STEPS = frozenset(
    [
        "absolute_gripper",
        "action_from_state",
        "answer_tokens",
        "clip",
        "convert_rotation",
        "edit_episodes",
        "ensure_suffix",
        "fast_tokens",
        "label",
        "resample",
        "rescale",
        "select_dims",
        "skip_pauses",
    ]
)
"""Those that came after the first release, when users may have had steps of their own by these names."""
TRANSFORMS: Registry[type[Transform]] = Registry(
    "transform",
    [
        *(f"refold.transforms.{family}" for family in ("keys", "image", "vector", "time", "text", "table", "dataset")),
        "refold.formats.steps",
    ],
    later_names=LATER_STEPS,
)


class Transform(Options):
    """A step of a recipe. Its attributes are its options, typed and checked by pydantic.

    `bind` is the whole of it: given the input schema, it checks what it needs and yields operations. For a
    step that treats each field on its own, `FieldTransform` is shorter.
    """

    step_name: ClassVar[str]
    changes_units: ClassVar[bool] = False
    """Its output looks as plausible as its input, so running it twice, or not undoing it, would go unnoticed."""

    @abstractmethod
    def bind(self, schema: Schema) -> Iterable[Part]:
        """Yield the step's operations for this input, with any `Undo` and `Note`. No data is read here.

        Raise `UsageError` for a schema that the step cannot take.
        """

    @property
    def is_repeatable(self) -> bool:
        """Its options and its code decide what it gives, so that a later run may use what this one made."""
        return True

    @property
    def is_idempotent(self) -> bool:
        """Running it on its own output changes nothing. Any other step is refused on data that has been through it."""
        return False

    def to_dict(self) -> dict[str, Any]:
        """This step as a recipe file holds it."""
        return {self.step_name: self.model_dump(mode="json", by_alias=True, exclude_defaults=True)}

    def to_record(self) -> dict[str, Any]:
        """This step as `refold.json` tells of it. Override it if `to_dict` may refuse."""
        return self.to_dict()

    def assets(self) -> Mapping[str, Any]:
        """JSON copies of the files that the options name, by name. A saved recipe carries them along."""
        return {}

    def with_assets(self, assets: Mapping[str, Any]) -> Transform:
        """This step, using a saved recipe's copies in place of the files."""
        return self

    def code(self) -> Sequence[Any]:
        """The classes and functions that it runs. A rewrite does not resume once their source has changed."""
        return [type(self)]

    def identity(self) -> Any:
        """JSON that is equal for steps that do the same. Override it if a step cannot always be saved."""
        return self.to_dict()


class DatasetStep(Transform):
    """A step that decides which split each episode belongs to. A rewrite does that before it fits or runs any other."""

    @abstractmethod
    def assign(self, dataset: Dataset) -> tuple[str, Mapping[str, Sequence[int]]]:
        """A split, and for each new split the positions of the episodes that move there from it."""

    def bind(self, schema: Schema) -> Iterable[Part]:
        return ()


Prepare = Callable[[Mapping[str, Array], Frames], Mapping[str, Array]]


class Scan(Protocol):
    """A step's real input, for fitting. Each call reads it anew, in the dataset's order."""

    def __call__(self, keys: Sequence[str], prepare: Prepare | None = None) -> Iterator[Mapping[str, Array]]:
        """Runs of frames, in the forms that `refold.data.values` describes. Other columns are not decoded.

        `prepare` checks or converts each run, given its frame numbers, perhaps on another thread. A `DataError`
        from it names the episode, and lets `--skip-bad` leave that episode out.
        """


Fitted = TypeVar("Fitted", bound="FittedTransform")


class FittedTransform(Transform):
    """A step that learns from the data. `bind` finds what `fit` returned in `self.state`."""

    changes_units: ClassVar[bool] = True
    _state: Any = PrivateAttr(None)

    @abstractmethod
    def fit(self, schema: Schema, scan: Scan) -> Any:
        """Plain JSON data."""

    @property
    def needs_data(self) -> bool:
        """False if the options already say all that `fit` would find."""
        return True

    @property
    def state(self) -> Any:
        return self._state

    def with_state(self: Fitted, state: Any) -> Fitted:
        """A copy of this step whose `state` is what `fit` returned."""
        fitted = self.model_copy()
        fitted._state = state
        return fitted


class FieldTransform(Transform):
    """A step that changes each chosen field on its own: write `forward`, and the rest as needed."""

    keys: Keys | None = option(None, "Names or globs. By default, every field of a kind that the step takes.")

    kinds: ClassVar[tuple[Kind, ...]] = ()
    """The kinds that it takes. With none it takes any, and `keys` is required."""
    vectorized: ClassVar[bool] = False
    """Whether `forward` and `backward` also take many elements at once, along leading axes."""

    def output(self, field: Field) -> Field:
        """What `field` becomes. Raise `UsageError` for one that the step cannot take."""
        return field

    @abstractmethod
    def forward(self, value: Any, field: Field) -> Any:
        """One element of the input `field`, changed. It is read-only: return a new one."""

    def backward(self, value: Any, field: Field) -> Any:
        """Undo `forward`. Leave it out if the step has no inverse."""
        raise NotImplementedError

    def bound(self, field: Field) -> float | Array:
        """The most that `backward(forward(value))` may differ from `value`."""
        return 0.0

    def bind(self, schema: Schema) -> Iterable[Part]:
        takes: Any = "arrays" if self.vectorized else "elements"
        for field in pick(schema, self.keys, self.kinds):
            changed = with_fitting_encoding(self.output(field))
            yield Compute(changed, [field], partial(self.forward, field=field), takes=takes)
            if type(self).backward is not FieldTransform.backward:
                backward = Compute(field, [changed], partial(self.backward, field=field), takes=takes)
                yield Undo(backward, self.bound(field))


T = TypeVar("T", bound=type[Transform])


def transform(name: str) -> Callable[[T], T]:
    """Register a transform under the name that recipes call it by."""

    def register(cls: T) -> T:
        cls.step_name = name
        TRANSFORMS.add(name, cls)
        return cls

    return register


def pick(schema: Schema, keys: Sequence[str] | None, kinds: Sequence[Kind] = ()) -> list[Field]:
    """The fields that a `keys` option means. A glob passes over other kinds; a name of another is an error."""
    wanted = " or ".join(kinds)
    if keys is None:
        if not kinds:
            raise UsageError("the option 'keys' is required.")
        fields = [field for field in schema.values() if field.kind in kinds]
        if not fields:
            raise UsageError(
                f"there is no field of kind {wanted} among {listing(schema)}. "
                f"Remove the step, or mark one with `fields: {{KEY: {{kind: {kinds[0]}}}}}`."
            )
        return fields
    picked: dict[str, Field] = {}
    for pattern in keys:
        matches = schema.match([pattern])
        fitting = [field for field in matches if not kinds or field.kind in kinds]
        if not fitting:
            found = matches[0]
            raise UsageError(
                f"{found.key!r} is {found.describe()}, and the step takes kind {wanted}. "
                f"If that is what it is, add `fields: {{{found.key}: {{kind: {kinds[0]}}}}}`."
            )
        picked.update((field.key, field) for field in fitting)
    return list(picked.values())


def require_numbers(field: Field) -> None:
    if not field.is_numeric:
        raise UsageError(f"{field.key!r} is {field.describe()}, and the step takes numbers. Leave it out of `keys`.")


def require_unused(schema: Schema, key: str) -> None:
    if key in schema:
        raise UsageError(f"the field {key!r} exists already. Drop or rename it first.")
