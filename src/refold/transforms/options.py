"""Option types that transforms share, and validation errors put into plain words."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PositiveInt

from refold.errors import UsageError, suggest
from refold.utils import limits


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, defer_build=True, populate_by_name=True, use_attribute_docstrings=False
    )


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _square_if_one(value: Any) -> Any:
    if isinstance(value, bool) or (isinstance(value, list | tuple) and len(value) != 2):
        raise ValueError("expected [height, width]")
    return value if isinstance(value, list | tuple) else (value, value)


def _within_pixel_limit(size: tuple[int, int]) -> tuple[int, int]:
    if size[0] * size[1] > limits.IMAGE_PIXELS:
        raise ValueError(f"it is past the limit of {limits.IMAGE_PIXELS // 10**6} megapixels")
    return size


def _numeric_dtype(name: str) -> str:
    choices = ["bool", "float16", "float32", "float64"]
    choices += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    if name not in choices:
        raise ValueError(f"no such dtype. {suggest(name, choices)}")
    return name


NumericDtype = Annotated[str, AfterValidator(_numeric_dtype)]
AnyDtype = Annotated[str, AfterValidator(lambda name: name if name == "string" else _numeric_dtype(name))]
Keys = Annotated[tuple[str, ...], BeforeValidator(_one_or_many), pydantic.Field(min_length=1)]
ImageSize = Annotated[
    tuple[PositiveInt, PositiveInt], BeforeValidator(_square_if_one), AfterValidator(_within_pixel_limit)
]


def option(default: Any = ..., about: str = "", **constraints: Any) -> Any:
    """An option with the text that `refold transforms` and the manual show. With no default it is required."""
    return pydantic.Field(default, description=about, **constraints)


Model = TypeVar("Model", bound=BaseModel)


def parse_options(model: type[Model], given: Any) -> Model:
    try:
        return model.model_validate(given)
    except pydantic.ValidationError as error:
        problems = error.errors()
        # A misspelt option also makes the right one go missing. The misspelling is the cause.
        problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
        raise UsageError(_explain(model, problem)) from None


def _explain(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    names: list[str] = []
    for part in problem["loc"]:
        known = {info.alias or name: info for name, info in model.model_fields.items()}
        if part in known:
            names.append(part)
            model = _model_inside(known[part].annotation) or model
    option_name = ".".join(names)
    if problem["type"] == "extra_forbidden":
        unknown = str(problem["loc"][-1])
        choices = [info.alias or name for name, info in model.model_fields.items()]
        return f"no option {unknown!r}{f' in {option_name!r}' if names else ''}. {suggest(unknown, choices)}"
    if problem["type"] == "missing":
        return f"the option {option_name!r} is required."
    cause = str(problem["msg"]).removeprefix("Value error, ").rstrip(".")
    cause = cause.replace("Input should", "it should", 1)
    if problem["type"] == "model_type":
        cause = "expected a mapping of options, such as {name: value}"
    return f"the option {option_name!r} is {reprlib.repr(problem['input'])}: {cause}." if names else f"{cause}."


def _model_inside(annotation: Any) -> type[BaseModel] | None:
    if not get_args(annotation):
        return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
    return next(filter(None, map(_model_inside, get_args(annotation))), None)
