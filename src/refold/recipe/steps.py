"""A recipe's steps before they have met a schema, and their fitted state."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from refold.data.schema import Schema
from refold.errors import UsageError, listing, located, suggest
from refold.transforms.base import TRANSFORMS, FittedTransform, Transform
from refold.transforms.keys.declare import Declare, FieldSpec
from refold.transforms.options import parse_options
from refold.utils.fingerprint import fingerprint

RECIPE_VERSION = 1
DEFAULT_TARGETS = ("action", "action/*")
_SECTIONS = ("version", "fields", "targets", "prepare", "transforms", "fitted", "assets")

States = Mapping[str, Mapping[str, Any]]
"""By chain: a fitted step's `name` and its `state`."""


class Listed(NamedTuple):
    """A transform at its place in a recipe."""

    transform: Transform
    section: str
    """`fields`, `prepare` or `transforms`."""
    label: str
    chain: str
    """A fingerprint of this step and all before it. Fitted state is valid for one chain only."""

    def fitted(self, states: States) -> Listed:
        """With its state, if it is a step that learns."""
        transform = self.transform
        if not isinstance(transform, FittedTransform) or not transform.needs_data:
            return self
        if self.chain in states:
            return self._replace(transform=transform.with_state(states[self.chain]["state"]))
        keys = listing(map(repr, getattr(transform, "keys", None) or ()))
        cause = f"it is not fitted to {keys}" if keys else "it is not fitted"
        if any(state["name"] == transform.step_name for state in states.values()):
            cause = f"its state{f' for {keys}' if keys else ''} was fitted before it, or a step before it, was changed"
        raise UsageError(f"{cause}. Run `refold fit`, or `recipe.fit(dataset)`.", step=self.label)


class Fit(NamedTuple):
    """What a recipe learnt from one source."""

    schema: Schema
    """The input of `transforms`, which is what a robot must provide."""
    states: States
    episodes: int | None = None
    """How many episodes the last fitted step saw."""
    prepared: str | None = None
    """In a mixture: a fingerprint of the source's own steps."""
    stand_ins: Mapping[str, int] = {}
    """In a mixture: the value of each key that a robot of this source lacks, such as an absent camera."""
    basis: str | None = None
    """The chain of the last step of `fields` and `prepare`, which decided the schema."""
    missed: Sequence[str] = ()
    """Steps that the data had been through and the recipe lacks, so that a robot's observations do not get them."""

    def to_dict(self, *, usual_roles: bool = False) -> dict[str, Any]:
        optional = {
            "episodes": self.episodes,
            "prepared": self.prepared,
            "stand_ins": dict(self.stand_ins),
            "missed": list(self.missed),
        }
        return {
            **{name: value for name, value in optional.items() if value},
            **({} if self.basis is None else {"basis": self.basis}),
            "schema": self.schema.to_dict(usual_roles=usual_roles),
            "states": dict(self.states),
        }

    @classmethod
    def from_dict(cls, data: Any) -> Fit:
        try:
            states = {chain: {"name": s["name"], "state": s["state"]} for chain, s in data["states"].items()}
            return cls(
                Schema.from_dict(data["schema"]),
                states,
                data.get("episodes"),
                data.get("prepared"),
                dict(data.get("stand_ins", {})),
                data.get("basis"),
                list(data.get("missed", ())),
            )
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise UsageError(f"the section 'fitted' is damaged ({error!r}). Remove it and fit again.") from None


class Sections(NamedTuple):
    """The parts of a recipe, in the order that `Recipe` takes them."""

    fields: Mapping[str, FieldSpec]
    prepare: tuple[Transform, ...]
    transforms: tuple[Transform, ...]
    targets: tuple[str, ...]
    fits: Mapping[str, Fit]


def parse_recipe(data: Any) -> Sections:
    if isinstance(data, list | tuple):
        data = {"transforms": data}
    if not isinstance(data, Mapping):
        raise UsageError("a recipe is a mapping with the sections `fields`, `prepare` and `transforms`.")
    given = {name: value for name, value in data.items() if value is not None}
    if given.get("version", RECIPE_VERSION) != RECIPE_VERSION:
        raise UsageError(f"the recipe has version {given['version']!r}, which needs a newer refold. Upgrade it.")
    for name in data:
        if name not in _SECTIONS:
            hint = "Steps go in a list under `transforms:`." if name in TRANSFORMS else suggest(name, _SECTIONS)
            raise UsageError(f"a recipe has no section {name!r}. {hint}")
    targets = given.get("targets", DEFAULT_TARGETS)
    targets = [targets] if isinstance(targets, str) else targets
    if not isinstance(targets, list | tuple) or not all(isinstance(target, str) for target in targets):
        raise UsageError("'targets' must be a list of keys.")
    if not isinstance(given.get("fitted", {}), Mapping):
        raise UsageError("the section 'fitted' is damaged. Remove it and fit again.")
    assets = given.get("assets", {})
    if not isinstance(assets, Mapping):
        raise UsageError("the section 'assets' is damaged. Restore the file, or remove the section.")
    with located(step="fields"):
        fields = parse_options(Declare, {"fields": given["fields"]}).fields if "fields" in given else {}
    return Sections(
        fields,
        tuple(step.with_assets(assets) for step in parse_steps("prepare", given.get("prepare", ()))),
        tuple(step.with_assets(assets) for step in parse_steps("transforms", given.get("transforms", ()))),
        tuple(targets),
        {source: Fit.from_dict(copy.deepcopy(data)) for source, data in given.get("fitted", {}).items()},
    )


def basis_of(steps: Sequence[Listed]) -> str:
    return next((step.chain for step in reversed(steps) if step.section != "transforms"), "")


def _label(section: str, number: int, name: object = None) -> str:
    label = f"prepare step {number}" if section == "prepare" else f"step {number}"
    return f"{label} ({name})" if name else label


def parse_steps(section: str, given: Any) -> tuple[Transform, ...]:
    if not isinstance(given, list | tuple):
        raise UsageError(f"{section!r} must be a list of steps, each on a line that starts with '- '.")
    return tuple(_parse_step(section, number, step) for number, step in enumerate(given, 1))


def _parse_step(section: str, number: int, step: Any) -> Transform:
    if isinstance(step, Transform):
        return step
    with located(step=_label(section, number)):
        if isinstance(step, str) and ":" in step:
            raise UsageError(f"{step!r} lacks a space after its colon. Write it like `resize: {{size: [256, 256]}}`.")
        step = {step: None} if isinstance(step, str) else step
        if not isinstance(step, Mapping) or len(step) != 1:
            raise UsageError(
                "a step is one name with its options below or beside it, like `resize: {size: [256, 256]}`. "
                "Check the indentation."
            )
        ((name, options),) = step.items()
        cls = TRANSFORMS[str(name)]
    if isinstance(options, str | list | tuple) and "keys" in cls.model_fields:
        options = {"keys": options}
    with located(step=_label(section, number, name)):
        return parse_options(cls, {} if options is None else options)


def list_steps(
    fields: Mapping[str, FieldSpec], prepare: Sequence[Transform], transforms: Sequence[Transform]
) -> list[Listed]:
    listed = []
    chain = ""
    declared = [Declare(fields=dict(fields))] if fields else []
    for section, own in (("fields", declared), ("prepare", prepare), ("transforms", transforms)):
        for number, transform in enumerate(own, 1):
            label = "fields" if section == "fields" else _label(section, number, transform.step_name)
            with located(step=label):  # Its identity may be the content of a file, which can be missing.
                chain = fingerprint([chain, transform.identity()])
            listed.append(Listed(transform, section, label, chain))
    return listed
