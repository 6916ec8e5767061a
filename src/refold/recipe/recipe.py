"""The recipe: an ordered list of transforms, with its fitted state."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

from refold.data.dataset import Dataset, Progress
from refold.data.schema import Schema
from refold.engines import open_engine
from refold.engines.base import Engine
from refold.errors import UsageError, listing, located, suggest
from refold.recipe.applied_prefix import warn_of_missed
from refold.recipe.apply import Server
from refold.recipe.checkpoints import checkpoint_recipe, find_checkpoint
from refold.recipe.dimension_order import check_fitted_names
from refold.recipe.files import read_file_or_preset
from refold.recipe.fit import statistics_in
from refold.recipe.imported_statistics import with_statistics
from refold.recipe.invert import invert_outputs
from refold.recipe.migration import migrated, pairs_by_name
from refold.recipe.mixture import Mixture
from refold.recipe.plan import Plan, make_plan
from refold.recipe.scanning import Scanner
from refold.recipe.sources import SourceSteps, sources_of
from refold.recipe.steps import DEFAULT_TARGETS, RECIPE_VERSION, Fit, Listed, Sections, list_steps, parse_recipe
from refold.recipe.stream import Stream
from refold.recipe.trace import Trace
from refold.storage import PathLike, as_location
from refold.transforms.base import FittedTransform, Transform
from refold.transforms.keys.declare import FieldSpec
from refold.transforms.vector.statistics_files import Entry, laid_out
from refold.utils.fingerprint import fingerprint


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """An ordered list of steps with their fitted state, for rewriting, training and the robot alike.

    Make one with `load` or `from_dict`. It is immutable, and safe to share between threads.

    >>> recipe = Recipe.from_dict({"transforms": [{"resize": {"size": [224, 224]}}]})
    >>> recipe
    <Recipe: resize>
    """

    fields: Mapping[str, FieldSpec] = dataclasses.field(default_factory=dict)
    """What the recipe says about the source's fields, by name or glob."""
    prepare: tuple[Transform, ...] = ()
    """The steps that repair one dataset. They do not run on the robot."""
    transforms: tuple[Transform, ...] = ()
    """The steps that run everywhere."""
    targets: tuple[str, ...] = DEFAULT_TARGETS
    """The keys that only training has, so that an observation may lack them."""
    fits: Mapping[str, Fit] = dataclasses.field(default_factory=dict)
    """What it has learnt, by source. A recipe that was fitted to one dataset has one."""

    def __post_init__(self) -> None:
        for name in ("fields", "fits"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        tokenizer: PathLike | None = None,
        action_tokenizer: PathLike | None = None,
        statistics: PathLike | None = None,
        statistics_key: str | None = None,
        trained_on: Dataset | PathLike | None = None,
    ) -> Recipe:
        """Read a YAML or JSON file, a preset by its name, or a lerobot checkpoint: a folder, or `hf://OWNER/NAME`.

        `trained_on` is the dataset or the link that the checkpoint was trained on. The steps that its data went
        through then come before the checkpoint's own.

        `tokenizer` takes the place of a preset's own, and `action_tokenizer` is the FAST folder for `pi0-fast`.
        `statistics` is a checkpoint's file of openpi, OpenVLA, GR00T or LeRobot, which `normalize` then uses in
        place of fitting. `statistics_key` names the dataset or the embodiment, where the file has several.
        """
        if (folder := find_checkpoint(path)) is not None:
            if action_tokenizer is not None:
                raise UsageError("a checkpoint's model decodes its own FAST tokens. Leave `action_tokenizer` out.")
            return cls(*checkpoint_recipe(folder, trained_on, tokenizer, statistics, statistics_key))
        if trained_on is not None:
            raise UsageError(f"`trained_on` goes with a checkpoint's folder, and {path} is none. Leave it out.")
        if statistics is None and statistics_key is not None:
            raise UsageError("a key of the statistics chooses within their file, so give that too.")
        data, origin = read_file_or_preset(path, tokenizer, action_tokenizer)
        with located(file=origin):
            if data is None:
                raise UsageError("the recipe is empty. Add steps under `transforms:`.")
            recipe = cls.from_dict(data)
        if statistics is None:
            return recipe
        if any(fit.states for fit in recipe.fits.values()):
            raise UsageError("it is fitted, so it has its statistics. Give the recipe as it was before.", file=origin)
        steps = with_statistics(recipe.transforms, statistics, statistics_key, is_preset=isinstance(origin, str))
        return dataclasses.replace(recipe, transforms=steps)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any] | Sequence[Any]) -> Recipe:
        """Take what a recipe file holds. A bare list is the steps of `transforms`."""
        recipe = parse_recipe(data)
        saved = data["fitted"].values() if recipe.fits and isinstance(data, Mapping) else ()
        has_roles = any("role" in field for fit in saved for field in fit["schema"]["fields"].values())
        return cls(*(recipe if has_roles else migrated(recipe)))

    def to_dict(self, *, as_record: bool = False) -> dict[str, Any]:
        """Plain JSON data that `from_dict` takes. With `as_record`, a step that cannot be saved is only named."""
        # Roles tell a fit from one of the first release, so they are saved wherever that would mean something else.
        roles = pairs_by_name(Sections(self.fields, self.prepare, self.transforms, self.targets, self.fits))
        sections = {
            "version": RECIPE_VERSION,
            "fields": {key: spec.model_dump(mode="json") for key, spec in self.fields.items()},
            "targets": None if self.targets == DEFAULT_TARGETS else list(self.targets),
            "prepare": [step.to_record() if as_record else step.to_dict() for step in self.prepare],
            "transforms": [step.to_record() if as_record else step.to_dict() for step in self.transforms],
            "fitted": {
                source: copy.deepcopy(fitted.to_dict(usual_roles=roles)) for source, fitted in self.fits.items()
            },
            "assets": {name: data for step in self.steps for name, data in step.transform.assets().items()},
        }
        return {name: value for name, value in sections.items() if value or (name == "targets" and value == [])}

    def save(self, path: PathLike) -> None:
        """Write the recipe and its fitted state as JSON."""
        as_location(path).write(json.dumps(self.to_dict(), indent=1).encode() + b"\n")

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (dict(self.fields), self.prepare, self.transforms, self.targets, dict(self.fits))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        names = listing(step.step_name for step in (*self.prepare, *self.transforms)) or "no steps"
        return f"<Recipe: {names}{', fitted' if self.fits else ''}>"

    @cached_property
    def fingerprint(self) -> str:
        """Equal for recipes that do the same, in any process."""
        states = {source: fitted.states for source, fitted in self.fits.items() if fitted.states}
        return fingerprint([[(step.section, step.chain) for step in self.steps], self.targets, states])

    @cached_property
    def steps(self) -> Sequence[Listed]:
        return list_steps(self.fields, self.prepare, self.transforms)

    @property
    def needs_fitting(self) -> bool:
        """Whether a step learns from data, and the recipe has not been fitted."""
        steps = (*self.prepare, *self.transforms)
        return not self.fits and any(isinstance(step, FittedTransform) and step.needs_data for step in steps)

    def plan(self, schema: Schema, source: str | None = None) -> Plan:
        """Check the recipe against a dataset's schema, and work out the output. No data is read."""
        has_roles = any(field.role for field in schema.values())  # One that a program spells out may have none.
        plan = self.plan_quietly(schema if has_roles else schema.with_guessed_roles(), source)
        plan.warn()
        return plan

    def plan_quietly(self, schema: Schema, source: str | None = None) -> Plan:
        fit = self._fit_for(source)
        plan = make_plan(self.steps, schema, fit.states if fit else {})
        if fit:
            check_fitted_names(plan, len(self.steps) - len(self.transforms), fit.schema)
        return plan

    def fit(
        self,
        dataset: Dataset | Mixture,
        *,
        workers: int | None = None,
        engine: str | Engine = "local",
        address: str | None = None,
        skip_bad: bool = False,
        progress: Progress | None = None,
    ) -> Recipe:
        """A copy that has learnt its state from `dataset`, using the `train` split where there is one.

        Each source of a mixture gets its own. Steps that a rewrite has already applied keep that one's state.
        With `engine="ray"` a cluster reads the data, as for `rewrite`, and the state is the same.
        """
        fits = {}
        with open_engine(engine, workers, address) as running:
            for name, source in sources_of(dataset).items():
                with located(source=name if isinstance(dataset, Mixture) else None):
                    scanner = Scanner(source.dataset, running, skip_bad, progress)
                    fits[name] = SourceSteps(source, self.steps).fit(scanner)
        return dataclasses.replace(self, fits=fits)

    def for_training(self, data: Dataset | Mixture) -> tuple[Recipe, dict[str, tuple[Dataset, Plan]]]:
        """The recipe with any state that the data remembers, and for each source the steps that are left to do."""
        is_mixture, has_state = isinstance(data, Mixture), any(fit.states for fit in self.fits.values())
        fits, plans = {}, {}
        for name, source in sources_of(data).items():
            with located(source=name if is_mixture else None):
                steps = SourceSteps(source, self.steps)
                fit = self._fit_for(name if is_mixture or len(self.fits) > 1 else None) if has_state else None
                fits[name] = fit or steps.fit(None)
                plans[name] = source.dataset, steps.plan(fits[name])
        return self if has_state else dataclasses.replace(self, fits=fits), plans

    def statistics(self, source: str | None = None) -> dict[str, Entry]:
        """What `normalize` uses, by key: `count`, and arrays such as `mean`, `std`, `q01` and `mask`."""
        return statistics_in(self.steps, self._fit_for(source))

    def export_statistics(self, path: PathLike, format: str, source: str | None = None) -> None:
        """Write the statistics as the file of `openvla`, `openpi` or `lerobot`."""
        entries, fit = self.statistics(source), self._fit_for(source)
        if not entries or fit is None:
            raise UsageError("the recipe has no statistics to export. Add a `normalize` step.")
        steps = [step for step in self.steps if step.section == "transforms"]
        schema = make_plan(steps, fit.schema, fit.states).schema
        as_location(path).write_json(laid_out(entries, schema, format, source or next(iter(self.fits)), fit.episodes))

    def apply(
        self,
        observation: Mapping[str, Any],
        training: bool = False,
        seed: int | None = None,
        source: str | None = None,
    ) -> tuple[dict[str, Any], Trace]:
        """Run `transforms` on one frame. Returns the model's inputs, and the trace that `invert` needs."""
        return self._server(source).apply([observation], training, seed, batched=False)

    def apply_batch(
        self,
        observations: Sequence[Mapping[str, Any]],
        training: bool = False,
        seed: int | None = None,
        source: str | None = None,
    ) -> tuple[dict[str, Any], Trace]:
        """`apply` on several frames, collated: arrays stack, varying lengths are padded, strings stay lists."""
        return self._server(source).apply(list(observations), training, seed, batched=True)

    def stream(self, source: str | None = None) -> Stream:
        """`apply` for one robot, with the history that windows need."""
        return Stream(self._server(source))

    def invert(
        self, outputs: Mapping[str, Any], trace: Trace | None = None, source: str | None = None
    ) -> dict[str, Any]:
        """Run backwards on any of the output keys, of any count or horizon.

        A fitted recipe needs no trace where no step remembers anything, as for a loader's normalised actions.
        """
        if not isinstance(source, str | None):
            raise UsageError("`source` is one name. Invert a mixed batch source by source.")
        if trace is None:
            plan = self._server(source).fitted_plan()
            return invert_outputs(plan, outputs, Trace(self.fingerprint, source, plan.input, {}, None))
        if not isinstance(trace, Trace):
            raise UsageError("`invert` takes the trace that `apply` returned beside the inputs.")
        if trace.fingerprint != self.fingerprint:
            raise UsageError("this trace comes from another recipe, or another fit. Use the recipe that made it.")
        if source not in (None, trace.source) and len(self.fits) > 1:
            raise UsageError(f"this trace is of the source {trace.source!r}, not {source!r}.")
        return invert_outputs(self._server(trace.source).plan(trace.schema), outputs, trace)

    def _fit_for(self, source: str | None) -> Fit | None:
        if source is None and len(self.fits) > 1:
            raise UsageError(f"the recipe has state for {listing(self.fits)}. Say which with `source=`.")
        if source is not None and self.fits and source not in self.fits:
            raise UsageError(f"the recipe has no state for the source {source!r}. {suggest(source, self.fits)}")
        return next(iter(self.fits.values()), None) if source is None else self.fits.get(source)

    @cached_property
    def _server(self) -> Callable[[str | None], Server]:
        @functools.cache
        def server(source: str | None) -> Server:
            fit = self._fit_for(source)
            warn_of_missed(fit.missed if fit else ())
            return Server(self.steps, self.fields, self.targets, fit, self.fingerprint, source)

        return server
