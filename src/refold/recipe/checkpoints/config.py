"""What a checkpoint's JSON files say, checked, and brought up to date where an older lerobot wrote them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, model_validator

from refold.errors import MetadataError
from refold.recipe.checkpoints.folders import read_object
from refold.storage import Location

_PALIGEMMA = "google/paligemma-3b-pt-224"
_SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Feature(_Model):
    type: str
    shape: tuple[PositiveInt, ...]


class Processor(_Model):
    registry_name: str | None = None
    config: dict[str, Any] = {}
    state_file: str | None = None
    artifacts: dict[str, str] = {}
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        return {**given, "name": given.get("registry_name") or given.get("class")} if isinstance(given, dict) else given


class Pipeline(_Model):
    steps: list[Processor]


class Normalizer(_Model):
    model_config = ConfigDict(extra="forbid")

    features: dict[str, Feature]
    norm_map: dict[str, str]
    eps: float = 1e-8
    normalize_observation_keys: list[str] | None = None


class Policy(_Model):
    type: str = ""
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    normalization_mapping: dict[str, str] = {}
    action_feature_names: list[str] | None = None
    chunk_size: int | None = None
    horizon: int | None = None
    action_chunk_size: int | None = None
    use_proprioceptive_memory: bool = False
    tokenizer_max_length: int = 48
    pad_language_to: str = "max_length"
    vlm_model_name: str = _SMOLVLM

    @model_validator(mode="before")
    @classmethod
    def _from_shapes(cls, given: Any) -> Any:
        """Before 2025, each key had a shape and a mode, and no type."""
        if "input_shapes" not in given or "input_features" in given:
            return given
        features = {
            f"{side}_features": {
                key: {"type": "VISUAL" if "image" in key else "ACTION" if side == "output" else key, "shape": shape}
                for key, shape in dict(given.get(f"{side}_shapes") or {}).items()
            }
            for side in ("input", "output")
        }
        modes = {**(given.get("input_normalization_modes") or {}), **(given.get("output_normalization_modes") or {})}
        types = {key: feature["type"] for own in features.values() for key, feature in own.items()}
        return {**given, **features, "normalization_mapping": {types.get(k): str(m).upper() for k, m in modes.items()}}

    @property
    def chunk(self) -> int:
        """How many actions it predicts at once."""
        return self.chunk_size or self.horizon or self.action_chunk_size or 1

    def implied_processors(self) -> tuple[list[Processor], list[Processor]] | None:
        """What the model itself did before lerobot had processors. None where that is not known."""
        features = {key: vars(own) for key, own in (self.input_features | self.output_features).items()}
        scaling = {"features": features, "norm_map": self.normalization_mapping}
        steps: Mapping[str, Any] = {"normalizer_processor": scaling}
        if self.type in ("smolvla", "pi0"):
            name = self.vlm_model_name if self.type == "smolvla" else _PALIGEMMA
            text = {"tokenizer_name": name, "max_length": self.tokenizer_max_length, "padding": self.pad_language_to}
            steps = {f"{self.type}_new_line_processor": {}, "tokenizer_processor": text, **steps}
        elif self.type not in ("", "act", "diffusion", "vqbet", "tdmpc", "pi0fast"):
            return None
        before = [Processor(registry_name=name, config=config) for name, config in steps.items()]
        return before, [Processor(registry_name="unnormalizer_processor", config=scaling)]


M = TypeVar("M", bound=BaseModel)


def checked(model: type[M], data: Any, file: Location) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "it"
        raise MetadataError(
            f"{where} is not as lerobot writes it: {problem['msg']}. Restore the file.", file=file
        ) from None


def read_as(model: type[M], file: Location) -> M:
    return checked(model, read_object(file), file)
