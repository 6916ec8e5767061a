"""The recipes that come with refold, as the text that a user would write."""

from __future__ import annotations

import difflib
import json
import os
import re
from importlib import resources
from string import Template

from refold.errors import UsageError, listing
from refold.recipe.presets.open_x import DATASETS, SHORT_NAMES
from refold.storage import PathLike

POLICIES = (
    "act",
    "diffusion",
    "gr00t",
    "gr00t-eef",
    "octo",
    "openvla",
    "openvla-oft",
    "pi0",
    "pi0-fast",
    "pi05",
    "smolvla",
    "umi",
)
OPEN_X = "oxe/"


def names() -> list[str]:
    return [*POLICIES, *(OPEN_X + dataset for dataset in sorted(DATASETS))]


def text(name: str, tokenizer: PathLike | None = None, action_tokenizer: PathLike | None = None) -> str:
    """A preset as YAML with its comments, perhaps with other tokenizers."""
    written = _read(f"{name}.yaml") if name in POLICIES else _open_x(name)
    for what, given, line, before in (
        ("tokenizer", tokenizer, r"(?m)^( +tokenizer: ).*$", ""),
        ("action tokenizer", action_tokenizer, r"(?m)(- fast_tokens: .*)(?=}$)", ", tokenizer: "),
    ):
        if given is not None:
            quoted = json.dumps(os.fspath(given), ensure_ascii=False).replace("\\", "\\\\")
            written, count = re.subn(line, rf"\g<1>{before}{quoted}", written)
            if not count:
                raise UsageError(f"the preset {name!r} has no {what} to replace. Leave it out.")
    return written


def summary(name: str) -> str:
    return text(name).partition("\n")[0].removeprefix("# ")


def _read(file: str) -> str:
    return resources.files(__name__).joinpath(file).read_text("utf-8")


def _open_x(name: str) -> str:
    dataset = name.removeprefix(OPEN_X)
    dataset = SHORT_NAMES.get(dataset, dataset)
    if not name.startswith(OPEN_X) or dataset not in DATASETS:
        raise UsageError(f"there is no preset {name!r}. {_hint(name)}")
    repair = DATASETS[dataset]
    return Template(_read("oxe.template")).substitute(
        name=dataset,
        needs=f", with {repair.summary}" if repair.summary else "",
        sections=f"\n{repair.sections}" if repair.sections else "",
    )


def _hint(name: str) -> str:
    # The prefix is left out, or it would make any two datasets look alike.
    known = {**{name: name for name in POLICIES}, **{name: OPEN_X + name for name in (*DATASETS, *SHORT_NAMES)}}
    wanted = name.lower().removeprefix(OPEN_X)
    begun = [choice for choice in sorted(known, key=len) if len(wanted) > 3 and choice.startswith(wanted)]
    policies = [] if name.startswith(OPEN_X) else difflib.get_close_matches(wanted, POLICIES, n=1)
    if close := policies or begun or difflib.get_close_matches(wanted, known, n=1):
        return f"Did you mean {known[close[0]]!r}?"
    if name.startswith(OPEN_X):
        return "`refold presets oxe` lists them. For a dataset that needs no repair, 'oxe/bridge' does the same."
    return f"Choose from {listing(POLICIES)} and oxe/DATASET, or give the path of a recipe file."
