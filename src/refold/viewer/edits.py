"""The file of edits. It is the only record: each change reads it anew, so tabs and processes never undo each other."""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import NonNegativeInt

from refold.check.findings import runs
from refold.data.dataset import Dataset
from refold.engines.tasks import episodes_fingerprint
from refold.errors import UsageError, located, redirect_warnings
from refold.recipe.files import as_flow, as_line, as_yaml, parse_yaml, read_file_or_preset
from refold.recipe.recipe import Recipe
from refold.storage import as_location
from refold.storage.disk import OnDisk
from refold.transforms.options import Options, parse_options
from refold.transforms.time.edit_episodes import DECISIONS, EDITS_VERSION, Decisions, Edit, EditEpisodes
from refold.transforms.time.filter import Filter
from refold.utils import limits

_STEP = "edit_episodes"
_SECTIONS = ("prepare", "transforms")
_HEADING = (
    "# Edits from `refold view`. This is an ordinary recipe: give it to `refold run` or `refold link` with --recipe.\n"
)


class Change(Options):
    """Sets decisions of some episodes, where None takes one back. Or it adds a step, or removes one."""

    split: str = "train"
    episodes: tuple[NonNegativeInt, ...] = ()
    set: Mapping[str, Any] = {}
    add: str | None = None
    remove: str | None = None
    section: str = "prepare"
    at: NonNegativeInt | None = None


class EditsFile:
    def __init__(self, file: OnDisk, dataset: Dataset) -> None:
        self.file, self._dataset = file, dataset
        self._fingerprint: str | None = None
        self._read()

    @property
    def revision(self) -> str:
        try:
            status = self.file.path.stat()
        except OSError:
            return ""
        return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"

    def _read(self) -> tuple[dict[str, Any], Decisions]:
        """The recipe's data without the step of edits, and that step's decisions."""
        if not self.file.exists():
            return {}, {}
        with located(file=self.file):
            data: Any = None if self.file.is_folder() else read_file_or_preset(self.file.path)[0]
            prepare = Recipe.from_dict(data).prepare if isinstance(data, dict) else ()
            if not prepare or not isinstance(step := prepare[0], EditEpisodes):
                raise UsageError(
                    f"it does not begin with `{_STEP}`, so it is not written over. Choose another --edits."
                )
            try:
                step.check(self._dataset)
            except UsageError as error:
                raise UsageError(f"{error.message} To start anew, choose another --edits.") from None
            return {**data, "prepare": data["prepare"][1:]}, step.decisions

    def state(self) -> dict[str, Any]:
        revision, (data, decisions) = self.revision, self._read()
        steps = [{"section": name, "line": as_line(step)} for name in _SECTIONS for step in data.get(name) or ()]
        return {"revision": revision, "edits": [*_grouped(decisions)], "steps": steps}

    def apply(self, changes: Sequence[Any]) -> list[dict[str, Any]]:
        """All or none are saved. Returns the changes that undo them."""
        with self._locked():
            data, decisions = self._read()
            undo: list[dict[str, Any]] = []
            for given in changes:
                for change in self._as_decisions(parse_options(Change, given)):
                    undo[:0] = (
                        _change_step(data, change) if change.add or change.remove else self._decide(decisions, change)
                    )
            self._write(data, decisions)
        return undo

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The file itself is replaced at each save, so the lock is on its folder.
        self.file.path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(self.file.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def _as_decisions(self, change: Change) -> Iterator[Change]:
        """A fix that only leaves episodes out becomes their drops, which can be seen and taken back one by one."""
        step = Recipe.from_dict([parse_yaml(change.add)]).transforms[0] if change.add and change.at is None else None
        if (
            isinstance(step, Filter)
            and isinstance(step.episodes, Mapping)
            and step == Filter(episodes=step.episodes, exclude=True)
        ):
            for split, listed in step.episodes.items():
                yield Change(split=split, episodes=tuple(Edit(episodes=listed).positions()), set={"drop": True})
        else:
            yield change

    def _decide(self, decisions: Decisions, change: Change) -> list[dict[str, Any]]:
        if not change.set.keys() <= set(DECISIONS):
            raise UsageError(f"an edit sets only {', '.join(DECISIONS)}.")
        stated = parse_options(Edit, {"episodes": [], **change.set})
        before: dict[str, list[int]] = {}
        for position in change.episodes:
            own = decisions.setdefault((change.split, position), {})
            before.setdefault(json.dumps({name: own.get(name) for name in change.set}), []).append(position)
            own |= {name: getattr(stated, name) for name in change.set}
            if change.set.keys() & {"first", "last"}:
                self._require_frames(change.split, position, own.get("first") or 0, own.get("last"))
        return [{"split": change.split, "episodes": own, "set": json.loads(old)} for old, own in before.items()]

    def _require_frames(self, split: str, position: int, first: int, last: int | None) -> None:
        whole = Dataset(self._dataset.reader)
        if position < whole.splits.get(split, 0):  # Otherwise the step's own check says so.
            length = whole.reader.stated_length(split, position) or len(whole.episode(split, position))
            if not first <= (length - 1 if last is None else last) < length:
                told = f"from {first} to {'its end' if last is None else last}"
                raise UsageError(f"it has {length} frames, so none lie {told}.", split=split, episode=position)

    def _write(self, data: Mapping[str, Any], decisions: Decisions) -> None:
        self._fingerprint = self._fingerprint or episodes_fingerprint(self._dataset.reader)
        edits = [f"        - {as_flow(edit)}" for edit in _grouped(decisions)]
        own = [f"  - {_STEP}:", f"      version: {EDITS_VERSION}", f"      dataset: {as_flow(self._fingerprint)}"]
        own += [f"      edits:{'' if edits else ' []'}", *edits]
        before = as_yaml({"version": 1, **{name: data[name] for name in data.keys() & {"fields", "targets"}}})
        after = as_yaml(
            {name: own for name, own in data.items() if own and name not in ("version", "fields", "targets", "prepare")}
        )
        fixes = (f"  - {as_line(step)}" for step in data.get("prepare", ()))
        text = _HEADING + before + "\n".join(["prepare:", *own, *fixes, after])
        if len(content := text.encode()) > limits.RECIPE_BYTES:
            raise UsageError(f"the edits would pass the limit of {limits.RECIPE_BYTES >> 20} MiB. Apply these first.")
        recipe = Recipe.from_dict(parse_yaml(content))
        with redirect_warnings():
            Recipe(recipe.fields, recipe.prepare).plan_quietly(self._dataset.schema).check(self._dataset)
        self.file.write(content)


def edits_location(given: str | None, dataset: Dataset) -> OnDisk:
    """By default in the working folder, or beside the dataset if that is the dataset's own."""
    source = dataset.reader.location
    name = re.sub(r"[^\w-]+", "_", dataset.reader.name).strip("_-") or "dataset"
    file = as_location(given or f"{name}.edits.yaml")
    if given is None and source.contains(file):
        file = source.resolve().parent / file.name
    if not isinstance(file, OnDisk) or source.contains(file):
        raise UsageError(
            f"{file} is not on this disk, or lies in the source, which is never written to. Choose another --edits."
        )
    return OnDisk(file.path.resolve()) if file.path.is_symlink() else file


def _change_step(data: dict[str, Any], change: Change) -> list[dict[str, Any]]:
    if change.section not in _SECTIONS:
        raise UsageError(f"a step goes in {' or '.join(_SECTIONS)}.")
    steps = data[change.section] = list(data.get(change.section) or ())
    step = parse_yaml(change.add or change.remove or "")
    if change.add and step not in steps:
        steps.insert(len(steps) if change.at is None else change.at, step)
        return [{"remove": change.add, "section": change.section}]
    if change.remove and step in steps:
        del steps[at := steps.index(step)]
        return [{"add": change.remove, "section": change.section, "at": at}]
    return []


def _grouped(decisions: Decisions) -> Iterator[dict[str, Any]]:
    """Episodes of which the same was decided share a line."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for (split, position), own in sorted(decisions.items()):
        for names in (("drop",), ("success",), ("first", "last"), ("instruction",)):
            stated = tuple((name, own[name]) for name in names if own.get(name) is not None)
            if stated and stated != (("drop", False),):
                groups.setdefault((DECISIONS.index(names[0]), split, stated), []).append(position)
    for (_, split, stated), positions in sorted(groups.items(), key=lambda group: group[0][0]):
        yield {"split": split, "episodes": runs(positions), **dict(stated)}
