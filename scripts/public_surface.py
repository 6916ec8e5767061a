"""What refold offers its users, as plain data, and what of an earlier record is no longer offered.

`python -m scripts.public_surface` prints the record. A release saves it as tests/frozen/public_surface.json.
"""

import inspect
import json
import re
import tempfile
from enum import EnumMeta
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin, get_type_hints

import pydantic
import typer

import refold
import refold.testing
from refold.check.findings import CODES
from refold.cli import app
from refold.formats.base import FORMATS
from refold.recipe import presets
from refold.rewriting.summary import Summary
from refold.transforms.base import TRANSFORMS

# These have no underscore because refold's packages share them. The manual does not offer them.
INTERNAL = {
    "Dataset": "__init__ attempt block blocks check_files fetch native reader selection sharded_spans spans",
    "Episode": "__init__ columns groups native read_once with_columns",
    "Field": "nominal_bytes",
    "Mixture": "sources",
    "Op": "check flows is_random make_column reshape run scope takes_rows",
    "Plan": "__init__ across_frames check extended lineage listed notes stepwise storable_prefix stored_trace_keys "
    "takes_rows warn",
    "Reader": "selection",
    "Recipe": "plan_quietly steps",
    "Samples": "__init__",
    "Stream": "__init__",
    "Summary": "__init__",
    "TabularTokenizer": "__init__",
    "Trace": "__init__",
}
PROTOCOLS = ("__init__", "__call__", "__len__", "__iter__", "__getitem__", "__contains__")


def exports():
    """The public functions and classes, by the names that users write."""
    return {f"{m.__name__}.{name}": getattr(m, name) for m in (refold, refold.testing) for name in m.__all__}


@cache
def instances():
    """One object of each class that sets attributes as it is made, or that users only ever get back."""
    dataset = refold.testing.make_dataset()
    recipe = refold.Recipe.from_dict([{"select": ["action", "observation/state"]}])
    loader = refold.Loader(dataset, recipe, batch_size=2)
    return [
        dataset,
        dataset.schema,
        loader,
        refold.Mixture({"only": (dataset, 1.0)}),
        refold.RefoldError("message"),
        refold.RefoldWarning("message"),
        recipe.plan(dataset.schema),
        recipe.apply(dataset[0].frame(0))[1],
        recipe.stream(),
        loader.samples(),
        refold.ColumnCodes.fit([{"name": "kind", "code_type": "category"}], {"kind": ["cat"]}).tokenizer(),
    ]


def returned_classes():
    """The classes that are not exported, but whose objects users get back."""
    return {cls.__name__: cls for cls in (*map(type, instances()), Summary) if cls not in exports().values()}


def members(cls):
    """The names of a class's public attributes and methods, in the order of their definition."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith(("refold.", "collections.abc"))]
    names = [name for base in ours for name in (*inspect.get_annotations(base), *vars(base))]
    names += [name for x in instances() if type(x) is cls for name in getattr(x, "__dict__", ())]
    hidden = [name for base in ours for name in INTERNAL.get(base.__name__, "").split()]
    if issubclass(cls, pydantic.BaseModel):
        hidden = [*hidden, *(name for name in names if name.startswith("model_"))]
    public = [name for name in names if name in PROTOCOLS or not name.startswith("_")]
    return [name for name in dict.fromkeys(public) if name not in hidden]


def _default(value):
    """A default that is not plain data, such as a dataclass's factory, has no value to compare."""
    try:
        return {"default": json.dumps(value)}
    except TypeError:
        return {}


def _parameters(name, function):
    """An entry for each parameter. One that only takes keywords has no position, so those may come in any order."""
    yield name, {"is": "callable"}
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(given):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name} > {'*' if p.kind is p.VAR_POSITIONAL else '**'}", {}
            continue
        entry = {} if p.kind is p.KEYWORD_ONLY else {"position": position}
        entry |= {} if p.kind is p.POSITIONAL_ONLY else {"keyword": True}
        entry |= {"required": True} if p.default is p.empty else _default(p.default)
        yield f"{name} > {p.name}", entry


def _python():
    for name, value in {**exports(), **returned_classes()}.items():
        if not inspect.isclass(value):
            yield from _parameters(name, value) if callable(value) else [(name, {})]
            continue
        known = [b for b in value.__mro__[1:-1] if b in exports().values() or b.__module__ == "builtins"]
        yield name, {"is": "class", "bases": [base.__name__ for base in known]}
        for member in members(value):
            found = getattr(value, member, None)
            if inspect.isfunction(found) or inspect.ismethod(found):
                yield from _parameters(f"{name}.{member}", found)
            else:
                yield f"{name}.{member}", {"is": "attribute"}
        for member in sorted(getattr(value, "__abstractmethods__", ())):
            yield f"{name} > override {member}", {"required": True}


def _commands():
    root = typer.main.get_command(app)
    for name, command in {"refold": root, **{f"refold {n}": c for n, c in root.commands.items()}}.items():
        yield name, {}
        hints = get_type_hints(inspect.unwrap(command.callback))
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for p in command.params:
            entry = {"required": True} if p.required else _default(p.default)
            if p.multiple or p.nargs == -1:
                entry["repeats"] = True
            if choices := [leaf for leaf in _leaves(hints[p.name]) if isinstance(leaf, EnumMeta)]:
                entry["takes"] = sorted(choice.value for choice in choices[0])
            if p in arguments:
                yield f"{name} > argument {arguments.index(p) + 1}", entry
            else:
                for flag in (*p.opts, *p.secondary_opts):
                    yield f"{name} > {flag}", {**entry, "is": "switch" if p.is_flag else "option"}


def _leaves(annotation):
    """The literal values and the plain types that an annotation is made of."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return list(arguments)
    if origin is Annotated:
        return _leaves(arguments[0])
    return [leaf for argument in arguments for leaf in _leaves(argument)] if arguments else [annotation]


def _options(name, model):
    yield name, {}
    for attribute, info in model.model_fields.items():
        leaves = _leaves(info.annotation)
        takes = {json.dumps(leaf) for leaf in leaves if isinstance(leaf, str | int)}
        takes |= {leaf.__name__ for leaf in leaves if leaf in (bool, int, float, str)}
        default = info.get_default(call_default_factory=True)
        entry = {"required": True} if info.is_required() else _default(default)
        aliases = getattr(info.validation_alias, "choices", [info.validation_alias or attribute])
        for alias in dict.fromkeys([*aliases, attribute]):
            yield f"{name} > {alias}", {**entry, "takes": sorted(takes)}
            for leaf in leaves:
                if hasattr(leaf, "model_fields"):
                    yield from list(_options(f"{name} > {alias}", leaf))[1:]


def _steps():
    """`fields:` takes the same entries as `declare > fields`."""
    for name in sorted(TRANSFORMS):
        if TRANSFORMS[name].__module__.startswith("refold."):
            yield from _options(name, TRANSFORMS[name])


def _presets():
    """A fingerprint covers the tokenizer's content, so a tiny one stands in for those that would be downloaded."""
    with tempfile.TemporaryDirectory() as folder:
        tiny = Path(folder) / "tokenizer.json"
        tiny.write_text('{"version": "1.0", "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}}')
        for name in presets.names():
            own = re.findall(r"(?m)^ +tokenizer: (\S+)", presets.text(name))
            recipe = refold.Recipe.load(name, tokenizer=tiny if own else None)
            yield name, {"fingerprint": recipe.fingerprint, "tokenizers": own}


def _extras():
    project = (Path(refold.__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
    return re.findall(r"(?m)^([\w-]+) =", project.partition("[project.optional-dependencies]")[2].partition("\n\n")[0])


def surface():
    """Sections of entries. ` > ` in an entry's name leads from a function, command or step to what it takes."""
    return {
        "python": dict(_python()),
        "commands": dict(_commands()),
        "steps": dict(_steps()),
        "presets": dict(_presets()),
        "formats": {name: {} for name in sorted(FORMATS)},
        "findings": {name: {"severity": code.severity} for name, code in CODES.items()},
        "extras": {name: {} for name in _extras()},
    }


def breaks(released, today):
    """A sentence for each change that could stop a program which was written against `released`."""
    for section, entries in released.items():
        for name, entry in entries.items():
            if name not in today[section]:
                if " > override " not in name:
                    yield f"{section}: {name} is gone"
                continue
            for fact, value in entry.items():
                now = today[section][name].get(fact)
                kept = set(value) <= set(now or ()) if isinstance(value, list) else value == now
                if not kept and fact != "required":
                    yield f"{section}: {name} had {fact} {value}, and now has {now}"
        for name, entry in today[section].items():
            is_new_demand = entry.get("required") and not entries.get(name, {}).get("required")
            if is_new_demand and name.rpartition(" > ")[0] in entries:
                yield f"{section}: {name} is now required"


def as_text(record):
    """JSON with one entry on each line, so that a change to it is easy to review."""
    sections = (
        f' "{section}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n }"
        for section, entries in record.items()
    )
    return "{\n" + ",\n".join(sections) + "\n}"


if __name__ == "__main__":
    print(as_text(surface()))
