"""Change what an episode's task is called."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import model_validator

from refold.data.dataset import Dataset
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, box
from refold.errors import UsageError, suggest, warn
from refold.transforms.base import Transform, pick, transform
from refold.transforms.ops import Compute, Part
from refold.transforms.options import option
from refold.transforms.per_episode import as_edited


@dataclass(frozen=True, kw_only=True)
class _ReplaceTasks(Compute):
    old: Sequence[str]

    def check(self, dataset: Dataset) -> None:
        """Where the sources list their tasks, a misspelt one can be told before any work."""
        sources = dataset.reader.sources
        if all(source.tasks and self.field.key in _instructions(source.schema) for source in sources):
            known = [text for source in sources for text in source.tasks]
            for text in self.old:
                if text not in known:
                    warn(f"set_task: the source has no task {text!r}. {suggest(text, known)}")


def _instructions(schema: Schema) -> list[str]:
    return [field.key for field in schema.with_role("instruction") if not field.is_numeric]


@transform("set_task")
class SetTask(Transform):
    """Replace the text of the task, everywhere or text by text. It has no inverse.

    Example:
        set_task: {replace: {open the drawer: pull the top drawer open}}
    """

    text: str | None = option(None, "The task of every frame that `replace` does not cover.")
    replace: Mapping[str, str] = option({}, "Old text to new text. Only a whole text matches.")
    key: str | None = option(None, "The field. By default the one whose role is `instruction`.")

    @model_validator(mode="after")
    def _has_a_text(self) -> SetTask:
        if self.text is None and not self.replace:
            raise ValueError("give `text` or `replace`")
        return self

    @property
    def is_idempotent(self) -> bool:
        return not self.replace or (self.text is None and not self.replace.keys() & self.replace.values())

    def bind(self, schema: Schema) -> Iterable[Part]:
        keys = [self.key] if self.key else _instructions(schema)
        if not keys and self.replace:
            keys = [schema.only("instruction", "key: KEY").key]
        if not keys:
            yield Compute(Field("language_instruction", "text", "string", role="instruction"), [], lambda: self.text)
            return
        field = pick(schema, keys, ["text"])[0]
        if field.shape:
            raise UsageError(f"{field.key!r} is {field.describe()}, and the step takes one text for each frame.")
        yield _ReplaceTasks(as_edited(field), [field], self._texts, takes="columns", old=[*self.replace])

    def _texts(self, values: Array) -> Array:
        texts = (self.replace.get(text, text if self.text is None else self.text) for text in values.flat)
        return box(texts, values.shape)
