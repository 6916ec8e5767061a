"""Write docs/api.md from the docstrings of the public names: `make docs`."""

import ast
import inspect
import math
import re
import textwrap
from collections.abc import Mapping
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

from scripts.public_surface import exports, members, returned_classes

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
INTRODUCTION = """# Python API

These are the names that `refold` and `refold.testing` export. A class without `refold.` before its name is one whose
objects you get back and never make yourself. The steps of a recipe are in [Transforms](transforms.md). This page is
made from the docstrings by `make docs`.
"""
# The order of the page. A name that is not listed joins the group that lists its package.
GROUPS = {
    "Datasets": ("open from_episodes Dataset Episode Schema Field", "data"),
    "Recipes": ("Recipe Plan Trace Stream", "recipe"),
    "Rewriting": ("rewrite Summary", "rewriting"),
    "Training": ("Loader Samples Mixture", "loader"),
    "Column codes": ("ColumnCodes TabularTokenizer", "tokens"),
    "Your own steps": ("register FieldTransform Transform FittedTransform Compute", "transforms media statistics"),
    "Your own formats": ("Format Reader Writer Column Shard Location", "formats storage engines"),
    "Testing": ("", "testing"),
    "Errors and warnings": ("RefoldError DataError UsageError RefoldWarning", "errors"),
}
SPECIAL_METHODS = {"__len__": "len({})", "__iter__": "iter({})", "__getitem__": "{}[...]", "__contains__": "... in {}"}
MADE_BY_CLASS_METHODS = ("refold.ColumnCodes", "refold.Recipe")
WIDTH = 110


@cache
def _definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


@cache
def _attributes(cls):
    """Name to annotation, default and docstring, as the class's body and its `__init__` write them."""
    body = _definition(cls).body
    body = [*body, *(line for node in body if getattr(node, "name", "") == "__init__" for line in node.body)]
    found = {}
    for node, after in pairwise([*body, None]):
        if isinstance(node, ast.AnnAssign | ast.Assign):
            is_docstring = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            annotation = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
            if (name := ast.unparse(target).removeprefix("self.")) not in found:
                found[name] = (
                    re.sub(r"^ClassVar\[(.*)\]$", r"\1", annotation),
                    after.value.value if is_docstring else "",
                )
    return found


def _markdown(docstring):
    """Examples become blocks of code, and a docstring's own indentation goes."""
    paragraphs = inspect.cleandoc(docstring or "").split("\n\n")
    return "\n\n".join(f"```pycon\n{text}\n```" if text.startswith(">>>") else text for text in paragraphs)


def _signature(name, function):
    """With the annotations as the source writes them, which is the same in every version of Python."""
    signature = inspect.signature(function)
    parts = []
    for p in signature.parameters.values():
        if p.name in ("self", "cls"):
            continue
        if p.kind is p.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        annotation = "" if p.annotation is p.empty else f": {p.annotation}"
        parts.append(f"{stars}{p.name}{annotation}{_default(p)}")
    is_silent = function.__name__ == "__init__" or signature.return_annotation is signature.empty
    returns = "" if is_silent else f" -> {signature.return_annotation}"
    line = f"{name}({', '.join(parts)}){returns}"
    if len(line) > WIDTH:
        line = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){returns}"
    return f"```py\n{line}\n```"


def _default(parameter):
    if parameter.default is parameter.empty:
        return ""
    text = repr(parameter.default)
    return f" = {'...' if len(text) > 30 or '<' in text else text}"


def _owner(cls, member):
    """The class whose source defines a member."""
    ours = (base for base in cls.__mro__ if base.__module__.startswith("refold."))
    return next((base for base in ours if member in vars(base) or member in _attributes(base)), cls)


def _row(*cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def _own_members(cls):
    """Name, owner and value of each member that the page does not show under a base class already."""
    shown_elsewhere = [base for base in cls.__mro__[1:] if base in exports().values() or base is Mapping]
    for member in members(cls):
        owner = _owner(cls, member)
        value = vars(owner).get(member)
        is_inherited = any(hasattr(base, member) or base is owner for base in shown_elsewhere)
        if not is_inherited or (owner is cls and value and (member == "__init__" or _is_documented(value))):
            yield member, owner, value


def _function_of(value):
    """The function behind a method, a class method or a property. None for a plain attribute."""
    found = getattr(value, "fget", None) or getattr(value, "func", None) or getattr(value, "__func__", value)
    return found if inspect.isfunction(found) else None


def _is_documented(value):
    return _function_of(value) and _function_of(value).__doc__


def _class(name, cls):
    short = name.rpartition(".")[2]
    attributes, methods = [], []
    for member, owner, value in _own_members(cls):
        function = _function_of(value)
        if member == "__init__":
            if function and not inspect.isabstract(cls) and name not in MADE_BY_CLASS_METHODS:
                yield from (_signature(name, function), _markdown(function.__doc__))
        elif member in SPECIAL_METHODS:
            if _is_documented(value):
                attributes.append((SPECIAL_METHODS[member].format(short.lower()), "", function.__doc__))
        elif function is None:
            attributes.append((member, *_attributes(owner).get(member, ("", ""))))
        elif isinstance(value, property | cached_property):
            attributes.append((member, function.__annotations__.get("return", ""), function.__doc__))
        elif function.__name__ == member:  # Not a second name for another method.
            call = f"{short}.{member}" if isinstance(value, classmethod | staticmethod) else member
            methods += [f"#### `{short}.{member}`", _signature(call, function), _markdown(function.__doc__)]
    yield _markdown(_docstring(cls))
    if base := next((base.__name__ for base in cls.__mro__[1:] if base in exports().values()), None):
        yield f"It is a [`refold.{base}`](#refold{base.lower()})."
    rows = [_row(f"`{member}`", kind and f"`{kind}`", about) for member, kind, about in attributes if about]
    if rows:
        yield "\n".join(["| attribute | type | meaning |", "|---|---|---|", *rows])
    if plain := [f"`{member}: {kind}`" if kind else f"`{member}`" for member, kind, about in attributes if not about]:
        yield f"{'Further attributes' if rows else 'Attributes'}: {', '.join(plain)}."
    yield from methods


def _docstring(value):
    """Its own: neither an inherited one, nor the one that `dataclass` makes up."""
    return ast.get_docstring(_definition(inspect.unwrap(value)))


def documented():
    return {**exports(), **returned_classes()}


def without_docstring():
    return [name for name, value in documented().items() if not _docstring(value)]


def _place(name, value):
    short, package = name.rpartition(".")[2], value.__module__.split(".")[1]
    for title, (names, _) in GROUPS.items():
        if short in names.split():
            return title, names.split().index(short)
    return next((title for title, (_, packages) in GROUPS.items() if package in packages.split()), "Other"), math.inf


def api():
    groups = {title: [] for title in (*GROUPS, "Other")}
    for name, value in sorted(documented().items(), key=lambda item: (_place(*item)[1], item[0])):
        groups[_place(name, value)[0]].append((name, value))
    contents, blocks = ["| for | names |", "|---|---|"], []
    for title, entries in groups.items():
        if entries:
            links = (f"[`{name.removeprefix('refold.')}`](#{name.replace('.', '').lower()})" for name, _ in entries)
            contents.append(_row(title, ", ".join(links)))
            blocks.append(f"## {title}")
        for name, value in entries:
            blocks.append(f"### `{name}`")
            blocks += (
                _class(name, value) if inspect.isclass(value) else [_signature(name, value), _markdown(value.__doc__)]
            )
    return "\n\n".join(filter(None, [INTRODUCTION.strip(), "\n".join(contents), *blocks])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(api(), encoding="utf-8")
