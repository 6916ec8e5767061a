"""Each of lerobot's processors as refold's steps."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.field import describe_shape, mask_key
from refold.errors import DataError, UsageError, listing, located
from refold.recipe.checkpoints.config import Feature, Normalizer, Pipeline, Policy, Processor, checked, read_as
from refold.recipe.checkpoints.folders import CONFIG_FILE, POSTPROCESSOR_FILE, PREPROCESSOR_FILE
from refold.recipe.checkpoints.weights import WEIGHTS_FILE, statistics_among_weights
from refold.storage import Location, PathLike
from refold.transforms.vector.statistics_files import Entry, read_statistics

Steps = Iterator[dict[str, Any]]

ACTION, STATE = "action", "observation.state"
_TOKENS, _ATTENTION_MASK = "observation.language.tokens", "observation.language.attention_mask"
_MODES: Mapping[str, tuple[tuple[str, str], Mapping[str, Any]]] = {
    "MEAN_STD": (("mean", "std"), {"invert_epsilon": False}),
    "MIN_MAX": (("min", "max"), {"method": "min_max", "constant": "epsilon"}),
    "QUANTILES": (("q01", "q99"), {"method": "quantile", "constant": "epsilon"}),
    "QUANTILE10": (("q10", "q90"), {"method": "quantile", "quantiles": [0.1, 0.9], "constant": "epsilon"}),
}
"""The two statistics that each uses, and the options with which `normalize` does the same."""
_AFTER_THE_MODEL = ("unnormalizer_processor", "absolute_actions_processor", "device_processor")


class Checkpoint:
    """`steps` take the keys that the trainer's dataset had, and give what the model reads."""

    def __init__(
        self, folder: Location, tokenizer: PathLike | None, statistics: PathLike | None, statistics_key: str | None
    ) -> None:
        self.folder, self._tokenizer, self._statistics, self._robot = folder, tokenizer, statistics, statistics_key
        self.policy = read_as(Policy, folder / CONFIG_FILE)
        self._is_old = not any((folder / name).exists() for name in (PREPROCESSOR_FILE, POSTPROCESSOR_FILE))
        self._before, self._after = self._processors()
        self.features: dict[str, Feature] = self.policy.input_features | self.policy.output_features
        """What the model reads and predicts, under its own keys."""
        self.renamed: dict[str, str] = {}
        """The dataset's key for each that the model calls otherwise."""
        self.texts: set[str] = set()
        self.is_relative = False
        if ACTION not in self.policy.output_features:
            raise UsageError(f"its model predicts {listing(self.policy.output_features)}, and no action.")
        for key, feature in self.features.items():
            if feature.type == "VISUAL" and (len(feature.shape) != 3 or feature.shape[0] != 3):
                raise UsageError(
                    f"its camera {key!r} is {describe_shape(feature.shape)}, and refold prepares only RGB pictures "
                    "for a checkpoint. Write the recipe yourself, with `statistics=`."
                )
        self.steps = [step for processor in self._before for step in self._translate(processor)]
        self._check_the_way_back()

    def _processors(self) -> tuple[Sequence[Processor], Sequence[Processor]]:
        if not self._is_old:
            before, after = (read_as(Pipeline, self.folder / name) for name in (PREPROCESSOR_FILE, POSTPROCESSOR_FILE))
            return before.steps, after.steps
        if implied := self.policy.implied_processors():
            return implied
        raise UsageError(f"it has no {PREPROCESSOR_FILE}, which a {self.policy.type} policy needs. Restore the file.")

    def _translate(self, processor: Processor) -> Steps:
        with located(step=processor.name):
            if processor.registry_name not in _KNOWN:
                raise _unknown()
            translate, options = _KNOWN[processor.registry_name]
            if options is not None and (others := processor.config.keys() - set(options.split())):
                raise UsageError(f"refold does not know its option {listing(sorted(others))}. Upgrade refold.")
            try:
                yield from translate(self, processor) if translate else ()
            except (TypeError, AttributeError) as error:
                raise DataError(f"its options are not as lerobot writes them ({error}). Restore the file.") from None

    def _check_the_way_back(self) -> None:
        """`invert` undoes the steps before the model, so the checkpoint's own steps after it must do just that."""
        for processor in self._after:
            if processor.registry_name not in _AFTER_THE_MODEL:
                with located(step=processor.name):
                    raise _unknown()
        is_absolute = any(p.name == "absolute_actions_processor" and p.config.get("enabled") for p in self._after)
        scalings = [
            [self._scalings(p, [ACTION]) for p in processors if p.name.endswith("normalizer_processor")]
            for processors in (self._before, self._after)
        ]
        if is_absolute != self.is_relative or scalings[0] != scalings[1]:
            raise DataError(
                f"{POSTPROCESSOR_FILE} does not undo what {PREPROCESSOR_FILE} does to the action. "
                "Restore both, and their statistics, from one checkpoint."
            )

    def _rename(self, processor: Processor) -> Steps:
        names = {old: new for old, new in (processor.config.get("rename_map") or {}).items() if old != new}
        # The trainer passes over a key that its dataset lacks.
        names = {old: new for old, new in names.items() if new in self.features}
        self.renamed |= {new: old for old, new in names.items()}
        if names:
            yield {"rename": {"keys": names}}

    def _end_line(self, processor: Processor) -> Steps:
        self.texts.add("task")
        yield {"ensure_suffix": {"keys": ["task"], "suffix": "\n"}}

    def _write_prompt(self, processor: Processor) -> Steps:
        task = processor.config.get("task_key", "task")
        self.texts.add(task)
        ending = ";\n" if "fast" in processor.name else ";\nAction: "
        yield {"strip": {"keys": [task]}}
        yield {"replace": {"keys": [task], "pairs": {"_": " ", "\n": " "}}}
        if not processor.config.get("include_state_in_prompt", not self.policy.use_proprioceptive_memory):
            yield {"template": {"keys": [task], "text": "Task: {}" + ending}}
            return
        yield {"copy": {"keys": {STATE: "state_bins"}}}
        yield {"discretize": {"keys": ["state_bins"], "range": [-1, 1], "bins": 256, "below": "token"}}
        yield {"template": {"keys": [task], "text": "Task: {}, State: {state_bins}" + ending}}
        yield {"drop": {"keys": ["state_bins"]}}

    def _tokenize(self, processor: Processor) -> Steps:
        config = processor.config
        if not config.get("truncation", True):
            raise UsageError("it does not cut long texts, and `tokenize` always does. Write the recipe yourself.")
        self.texts.add(task := config.get("task_key", "task"))
        options = {
            "tokenizer": os.fspath(self._tokenizer or self._tokenizer_of(processor)),
            "max_length": config.get("max_length", 512),
            "padding": "max_length" if config.get("padding", "max_length") == "max_length" else "longest",
            "padding_side": config.get("padding_side", "right"),
        }
        yield {"copy": {"keys": {task: _TOKENS}}}
        yield {"tokenize": {"keys": [_TOKENS], **options}}
        yield {"rename": {"keys": {mask_key(_TOKENS): _ATTENTION_MASK}}}

    def _tokenizer_of(self, processor: Processor) -> str:
        bundled, name = processor.artifacts.get("tokenizer_name"), processor.config.get("tokenizer_name")
        if bundled and (self.folder / bundled / "tokenizer.json").exists():
            return str((self.folder / bundled).cached_copy().resolve())
        # A checkpoint may name a model on the Hub, but no other address to fetch from.
        if bundled or not name or "://" in name:
            raise DataError(
                f"its tokenizer, {f'{bundled}/tokenizer.json' if bundled else name}, is not in the checkpoint. "
                "Restore it, or name the model's own with `tokenizer=`."
            )
        return str(name)

    def _make_relative(self, processor: Processor) -> Steps:
        if not processor.config.get("enabled"):
            return
        self.is_relative = True
        excluded = [str(word).lower() for word in processor.config.get("exclude_joints") or () if word]
        names = [str(name).lower() for name in processor.config.get("action_names") or ()]
        absolute = {dim for dim, name in enumerate(names) if any(word in name for word in excluded)}
        dims = [dim for dim in range(self.features[ACTION].shape[-1]) if dim not in absolute]
        if dims:
            yield {"delta": {"keys": [ACTION], "state": STATE, "dims": dims, "state_dims": dims}}

    def _normalize(self, processor: Processor) -> Steps:
        scalings = self._scalings(processor)
        for key, (mode, epsilon, entry) in scalings.items():
            if self.features[key].type != "VISUAL":
                options = {**_MODES[mode][1], "epsilon": epsilon, "statistics": {key: entry}}
                yield {"normalize": {"keys": [key], **options}}
        # Cameras that are treated alike share a step.
        cameras: dict[tuple[tuple[float, ...], ...], list[str]] = {}
        for key in (key for key, feature in self.features.items() if feature.type == "VISUAL"):
            cameras.setdefault(_mean_and_deviation(*scalings[key]) if key in scalings else (), []).append(key)
        for numbers, keys in cameras.items():
            yield {
                "to_float": {"keys": keys, **dict(zip(("mean", "std"), numbers, strict=False)), "channels_first": True}
            }

    def _scalings(self, processor: Processor, keys: Sequence[str] = ()) -> dict[str, tuple[str, float, Entry]]:
        """The mode, the epsilon and the statistics of each feature that is scaled."""
        normalizer = checked(Normalizer, processor.config, self.folder / PREPROCESSOR_FILE)
        self.features |= normalizer.features
        chosen = normalizer.normalize_observation_keys
        modes = {
            key: mode
            for key, feature in normalizer.features.items()
            if (not keys or key in keys) and (chosen is None or key in chosen or feature.type == "ACTION")
            if (mode := normalizer.norm_map.get(feature.type, "IDENTITY")) != "IDENTITY"
        }
        found, file = self._entries(processor) if modes else ({}, None)
        scalings = {}
        for key, mode in modes.items():
            with located(file=file, field=key):
                scalings[key] = mode, normalizer.eps, self._entry(found, key, mode)
        return scalings

    def _entries(self, processor: Processor) -> tuple[Mapping[str, Entry], object]:
        if self._statistics is not None:
            return read_statistics(self._statistics, self._robot, "`statistics_key=NAME`"), self._statistics
        if self._is_old:
            file = self.folder / WEIGHTS_FILE
            found = statistics_among_weights(file, self.features)
        elif processor.state_file is None:
            return {}, self.folder
        elif (file := self.folder / processor.state_file).exists():
            found = read_statistics(file, None)
        else:
            raise DataError("the file of statistics is missing. Restore it.", file=file)
        own = {key.removeprefix(f"{self._robot}.buffer."): entry for key, entry in found.items()}
        if self._robot is not None and own.keys() == found.keys():
            raise UsageError(f"nothing is filed under {self._robot!r}. It has {listing(found, 40)}.", file=file)
        return own, file

    def _entry(self, found: Mapping[str, Entry], key: str, mode: str) -> Entry:
        if mode not in _MODES:
            raise UsageError(f"refold does not know the normalisation {mode}. Upgrade refold.")
        if key not in found:
            robots = dict.fromkeys(name.partition(".buffer.")[0] for name in found if ".buffer." in name)
            remedy = f"Choose one of {listing(robots)} with `statistics_key=`" if robots else "Restore them"
            raise DataError(
                f"it has no statistics, so lerobot would leave it unscaled. The keys found are: "
                f"{listing(found, 40) or 'none'}. {remedy}, or give the dataset's with `statistics=`."
            )
        entry = {name: values for name, values in found[key].items() if name != "count"}
        if missing := [name for name in _MODES[mode][0] if name not in entry]:
            raise DataError(f"its statistics have {listing(entry)}, but {mode} needs {listing(missing)}. Restore them.")
        feature = self.features[key]
        width = feature.shape[0 if feature.type == "VISUAL" else -1]
        for name in _MODES[mode][0]:
            shape = np.shape(entry[name]) or (1,)
            if shape[0 if feature.type == "VISUAL" else -1] != width:
                raise DataError(
                    f"its {name} has the shape {describe_shape(shape)}, but the model takes {width} numbers. "
                    "Restore the statistics that it was trained with."
                )
        return entry


def _unknown() -> UsageError:
    return UsageError(
        "refold does not know this step of lerobot, and does not leave it out. It reads checkpoints of ACT, Diffusion, "
        "VQ-BeT, SmolVLA, pi0, pi0.5 and pi0-FAST. For another, write the recipe yourself, with `statistics=`."
    )


def _mean_and_deviation(mode: str, epsilon: float, entry: Entry) -> tuple[tuple[float, ...], ...]:
    first, second = (np.ravel(entry[name]).astype(float) for name in _MODES[mode][0])
    if mode != "MEAN_STD":
        half = np.where(second == first, epsilon, second - first) / 2
        return tuple((first + half).tolist()), tuple(half.tolist())
    return tuple(first.tolist()), tuple((second + epsilon).tolist())


_PROMPT_OPTIONS = "task_key max_state_dim include_state_in_prompt"
_KNOWN: Mapping[str | None, tuple[Callable[[Checkpoint, Processor], Steps] | None, str | None]] = {
    "rename_observations_processor": (Checkpoint._rename, "rename_map"),
    "normalizer_processor": (Checkpoint._normalize, None),
    "relative_actions_processor": (Checkpoint._make_relative, "enabled exclude_joints action_names"),
    "smolvla_new_line_processor": (Checkpoint._end_line, ""),
    "pi0_new_line_processor": (Checkpoint._end_line, ""),
    "pi05_prepare_state_tokenizer_processor_step": (Checkpoint._write_prompt, _PROMPT_OPTIONS),
    "pi0_fast_prepare_state_tokenizer_processor_step": (Checkpoint._write_prompt, _PROMPT_OPTIONS),
    "tokenizer_processor": (Checkpoint._tokenize, "tokenizer_name max_length task_key padding padding_side truncation"),
    # These two make tensors for the model, which is the caller's part.
    "to_batch_processor": (None, ""),
    "device_processor": (None, "device float_dtype"),
    # It only makes the loss's targets. The model decodes its own tokens, and gives normalised actions.
    "action_tokenizer_processor": (None, None),
}
"""For each processor, what translates it and the options that it may have."""
