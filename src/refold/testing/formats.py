"""The contract of a format."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from refold.data.dataset import Dataset
from refold.data.episode import Episode
from refold.data.splits import Span
from refold.data.values import unbox
from refold.errors import RefoldError, redirect_warnings
from refold.formats import opening
from refold.formats.base import FORMATS, Format, Output
from refold.formats.coco import ImageFolder
from refold.media.video import is_video
from refold.rewriting.rewrite import rewrite
from refold.storage import PathLike, as_location
from refold.testing.transforms import check_episode, require, require_same

_EPISODES_CHECKED = 8
_EPISODES_COPIED = 2


def check_format(format: str | type[Format] | Format, path: PathLike, **options: Any) -> None:
    """Raise AssertionError unless the format keeps the contract on the small dataset at `path`.

    `format` is a registered name, a class or an instance, and `options` are those of its reader. It must recognise
    `path` and not an empty folder, state its files, and leave them as they are. Values must fit the schema, and be the
    same in any order of frames, from several threads, and after pickling. Copies as RLDS, as LeRobot and, if the format
    writes, as itself must give the same values again.
    """
    format = FORMATS[format] if isinstance(format, str) else format
    format, location = format() if isinstance(format, type) else format, as_location(path).as_source()
    with redirect_warnings(), tempfile.TemporaryDirectory() as scratch:
        before = location.info(), location.files(deep=True)
        require(format.recognises(location), f"it does not recognise {location}")
        require(not format.recognises(as_location(scratch)), "it takes an empty folder for a dataset")
        with _as_assertion("it cannot be read"):
            dataset = opening.open_as(format, location, None, options)
            require(len(dataset) > 0, "it finds no episodes")
            _check_files(dataset)
            _check_reading(dataset)
        require((location.info(), location.files(deep=True)) == before, "reading changed the source's files")
        split, count = next(iter((name, count) for name, count in dataset.splits.items() if count))
        few = opening.open_as(format, location, f"{split}[:{min(count, _EPISODES_COPIED)}]", options)
        # LeRobot needs its extra, and some field whose shape does not vary.
        fits_lerobot = find_spec("av") and find_spec("pyarrow") and not all(f.is_ragged for f in few.schema.values())
        # A folder of images is written as COCO, which is another layout.
        writes = type(format).writer is not Format.writer and not isinstance(format, ImageFolder)
        require(not writes or format.name in FORMATS, "it has a writer, so register it to have its copy checked")
        targets = {"rlds": True, "lerobot": fits_lerobot, format.name: writes}
        for name in filter(targets.get, targets):
            with _as_assertion(f"it cannot be copied to {name}"):
                _check_copy(few if few.schema.fps else few.at_rate(10), name, f"{scratch}/{name}")


@contextmanager
def _as_assertion(complaint: str) -> Iterator[None]:
    try:
        yield
    except (RefoldError, LookupError, TypeError, AttributeError, ValueError, OSError, pickle.PickleError) as error:
        raise AssertionError(f"{complaint}: {error}") from error


def _check_files(dataset: Dataset) -> None:
    reader = dataset.reader
    dataset.check_files()
    require(all(shard.files for _, shard in dataset.sharded_spans()), "a shard names no files, so no change would show")
    for name, info in reader.files.items():
        require(reader.locate(name).info() == info, f"the file {name!r} is not as the reader states it")


def _values(episode: Episode) -> dict[str, Any]:
    return {key: episode[key] for key, field in episode.schema.items() if field.dtype != "opaque"}


def _check_reading(dataset: Dataset) -> None:
    reader = dataset.reader
    with _as_assertion("it cannot be pickled, as Ray and PyTorch's workers need"):
        unpickled = pickle.loads(pickle.dumps(dataset))
    chosen = np.unique(np.linspace(0, len(dataset) - 1, _EPISODES_CHECKED).astype(int)).tolist()
    expected = [_values(dataset[position]) for position in chosen]
    for position, whole in reversed(list(zip(chosen, expected, strict=True))):
        episode = dataset[position]
        split, index = episode.place["split"], episode.place["episode"]
        require(set(episode.columns) == set(dataset.schema), "an episode's keys are not those of the schema")
        require_same(_values(episode), whole, "a second reading differs in")
        check_episode(episode.with_columns(episode.columns, dataset.schema.without(set(episode) - set(whole))))
        require(list(reader.lengths(Span(split, index, index + 1))) == [len(episode)], "`lengths` is wrong")
        frames = np.random.default_rng(0).integers(max(1, len(episode)), size=min(8, 2 * len(episode)))
        per_frame = [key for key in whole if not dataset.schema[key].per_episode]
        for each, complaint in ((episode, "frames out of order"), (reader.seek(split, index), "frames from `seek`")):
            found = {key: list(unbox(own, dataset.schema[key])) for key, own in each.read(per_frame, frames).items()}
            require_same(found, {key: [whole[key][t] for t in frames] for key in per_frame}, f"{complaint} differ in")
        require_same(_values(unpickled[position]), whole, "a pickled copy differs in")
    with ThreadPoolExecutor(4) as pool:
        for found, whole in zip(pool.map(lambda i: _values(dataset[i]), chosen * 2), expected * 2, strict=True):
            require_same(found, whole, "threads that read at once differ in")


def _check_copy(dataset: Dataset, name: str, dest: str) -> None:
    writer_class = FORMATS[name]().writer()
    options: Mapping[str, Any] = {"images": True} if "images" in writer_class.OPTIONS else {}
    stored = writer_class(Output(dataset, dataset.schema, as_location(dest), [], options, False)).stored
    rewrite(dataset, dest, to=name, allow_loss=True, workers=1, **options)
    copy = opening.open(dest)
    pairs = {key: stored.get(key, None if stored else field) for key, field in dataset.schema.items()}
    sources = [episode for episode in dataset if len(episode)]
    copies = [episode for episode in copy if len(episode)]
    require(list(map(len, copies)) == list(map(len, sources)), f"a copy as {name} has other episodes or lengths")
    for source, copied in zip(sources, copies, strict=True):
        for key, values in _values(source).items():
            old, new = dataset.schema[key], pairs[key]
            require(new is None or new.key in copied, f"a copy as {name} lacks {key!r}")
            # Video that is stored in another way is lossy, and numbered texts may be spelt out or numbered anew.
            if new and not is_video(old) and not dataset.reader.sources[0].conventions.is_numbered_text(old):
                found = copied[new.key]
                found = found[0] if old.per_episode and not new.per_episode else found
                is_reshaped = copy.schema[new.key].shape != old.shape and np.size(found) == np.size(values)
                found = np.reshape(found, np.shape(values)) if is_reshaped else found
                if old.encoding == "jpeg":  # Each format decodes the same bytes as its own library does.
                    found = values if _differ_slightly(found, values) else found
                require_same({key: found}, {key: values}, f"a copy as {name} differs in")


def _differ_slightly(found: Any, expected: Any) -> bool:
    pairs = ((a, b) for a, b in zip(found, expected, strict=True) if a is not None or b is not None)
    return all(np.shape(a) == np.shape(b) and np.abs(np.asarray(a, int) - b).mean() < 3 for a, b in pairs)
