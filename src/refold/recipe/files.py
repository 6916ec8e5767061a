"""Recipe text to plain data, within the stated limits. Nothing in it is ever executed."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import yaml

from refold.errors import UsageError, located
from refold.recipe import presets
from refold.storage import FileInfo, Location, PathLike, as_location
from refold.utils import limits

_PRESET_NAME = re.compile(r"(oxe/)?[\w-]*(\.\d+)?")
_PLAIN_WORD = re.compile(r"[A-Za-z_][\w./]*|\d+\.\.\d+", re.ASCII)
_SPECIAL_WORDS = ("true", "false", "null", "yes", "no", "on", "off")
# YAML refuses these, or takes them for line breaks.
_NOT_IN_YAML = {
    code: f"\\u{code:04x}"
    for code in (*range(0x7F, 0xA0), 0x2028, 0x2029, *range(0xD800, 0xE000), 0xFEFF, 0xFFFE, 0xFFFF)
}
_TOO_LARGE = f"the recipe is past the limit of {limits.RECIPE_BYTES >> 20} MiB, counting expanded aliases."
_TOO_DEEP = f"the recipe is nested deeper than the limit of {limits.NESTING_DEPTH} levels."


def read_file_or_preset(
    path: PathLike, tokenizer: PathLike | None = None, action_tokenizer: PathLike | None = None
) -> tuple[Any, object]:
    """The data, and what to call its origin. A file comes before a preset of its name, but a folder does not."""
    file = as_location(path)
    info = file.info()
    if info is not None and not file.is_folder():
        if tokenizer is not None:
            raise UsageError("`tokenizer` is for presets. Change it in the file's `tokenize` step.", file=file)
        if action_tokenizer is not None:
            raise UsageError("`action_tokenizer` is for presets. Name it in the file's `fast_tokens` step.", file=file)
        return _read(file, info), file
    if not _PRESET_NAME.fullmatch(str(path)):
        stem = file.name.partition(".")[0]
        hint = f" For the preset, write only {stem!r}." if stem in presets.POLICIES else ""
        raise UsageError(f"no recipe file at {file}.{hint}")
    return parse_yaml(presets.text(str(path), tokenizer, action_tokenizer)), f"preset {path}"


def _read(file: Location, info: FileInfo) -> Any:
    with located(file=file):
        # Only JSON may be large, since that is how fitted state is saved.
        is_json = file.name.lower().endswith(".json") or (info.size > limits.RECIPE_BYTES and file.read(0, 1) == b"{")
        if info.size > (limits.METADATA_BYTES if is_json else limits.RECIPE_BYTES):
            raise UsageError(_TOO_LARGE)
        return _parse_json(file.read()) if is_json else parse_yaml(file.read())


def _parse_json(text: bytes) -> Any:
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
        written = {key: data[key] for key in data.keys() - {"fitted", "assets"}} if isinstance(data, dict) else data
        compact = json.dumps(written, separators=(",", ":"))
    except RecursionError:
        raise UsageError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise UsageError(f"this is not valid JSON: {error.msg}.", line=error.lineno) from None
    except UnicodeDecodeError as error:
        raise UsageError(f"this is not valid JSON: {error}. Save it as UTF-8.") from None
    if len(compact) > limits.RECIPE_BYTES:
        raise UsageError(_TOO_LARGE)
    return data


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise UsageError(f"{key!r} is given twice, and one of the two would be lost. Merge them.")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        with located(line=node.start_mark.line + 1):
            _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, where 1e-6 is text, 10:20 is the number 620, 010 is 8 and a date is an object.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("!decimal", re.compile(r"^[-+]?\d[\d_]*$"), list("-+0123456789"))
_Loader.add_constructor("!decimal", lambda _, node: int(node.value.replace("_", "")))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str | bytes) -> Any:
    try:
        _check_expansion(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        hint = ""
        if "alias" in f"{error.context} {error.problem}":
            hint = " A glob that starts with * needs quotes."
        elif "'\\t'" in str(error.problem):
            hint = " Indent with spaces, not tabs."
        raise UsageError(f"this is not valid YAML: {error.problem}.{hint}", line=line) from None
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"this is not valid YAML: {error.reason} at byte {error.position}. Save it as UTF-8."
        ) from None


def as_flow(value: Any) -> str:
    """YAML on one line. A text has quotes unless it is a plain word, so none is read back as anything else."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_flow(key)}: {as_flow(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_flow, value))}]"
    if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) and value.lower() not in _SPECIAL_WORDS:
        return value
    if isinstance(value, float) and not math.isfinite(value):
        return f"{'-' * (value < 0)}.{abs(value)}"
    return json.dumps(value, ensure_ascii=False).translate(_NOT_IN_YAML)


def as_line(step: Any) -> str:
    """One step, as a recipe file or `-t` takes it."""
    return as_flow(step).removeprefix("{").removesuffix("}")


def as_yaml(data: Mapping[str, Any]) -> str:
    """A recipe's data as a file to edit, with each step on a line. Copies of files are left out where those exist."""
    lines = []
    for name, section in data.items():
        if name == "assets":
            section = {file: copy for file, copy in section.items() if not as_location(file).exists()}
        if name in ("prepare", "transforms"):
            lines += [f"{name}:", *(f"  - {as_line(step)}" for step in section)]
        elif not isinstance(section, Mapping):
            lines.append(f"{name}: {as_flow(section)}")
        elif section:
            lines += [f"{name}:", *(f"  {as_flow(key)}: {as_flow(own)}" for key, own in section.items())]
    return "".join(f"{line}\n" for line in lines)


def _check_expansion(text: str | bytes) -> None:
    """Measure the document from its events, before any alias is followed."""
    total = 0
    anchored: dict[str | None, float] = {}
    opened: list[tuple[str | None, float]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) + 1
            total += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            total += int(anchored.get(event.anchor, 0))
        elif isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = limits.RECIPE_BYTES + 1  # An alias inside its own anchor never ends.
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = total - start
        if total > limits.RECIPE_BYTES:
            raise UsageError(_TOO_LARGE)
        if len(opened) > limits.NESTING_DEPTH:
            raise UsageError(_TOO_DEEP)
