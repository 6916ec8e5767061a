"""A tokenizer as plain data: where it comes from, and the copy of it that a saved recipe carries."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from refold.errors import UsageError, located, require
from refold.storage import Location, as_location
from refold.tokens import clip
from refold.utils import limits
from refold.utils.fingerprint import fingerprint

Side = Literal["left", "right"]

PACKED_VERSION = 1
_TOKENIZER_FILE = "tokenizer.json"
_CONFIG_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_SETTINGS = ("pad_token", "padding_side", "truncation_side", "model_max_length")
# transformers writes 1e30 for a model that has no limit.
_NO_LIMIT = 10**9
_TOO_LARGE = f"the tokenizer is past the limit of {limits.METADATA_BYTES >> 20} MiB."


class Definition(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: Literal["tokenizers", "clip"]
    text: str
    """A `tokenizer.json` without padding or truncation, or the merges that CLIP uses."""
    pad_token: str | None = None
    padding_side: Side = "right"
    truncation_side: Side = "right"
    max_length: PositiveInt | None = None

    def __repr__(self) -> str:
        return f"<Tokenizer {self.digest}>"

    @cached_property
    def digest(self) -> str:
        return fingerprint([hashlib.sha256(self.text.encode()).hexdigest(), self._settings()])

    def pack(self) -> dict[str, Any]:
        return {"version": PACKED_VERSION, **self._settings(), "zlib": self._compressed}

    @classmethod
    def unpack(cls, packed: Any) -> Definition:
        version = packed.get("version") if isinstance(packed, Mapping) else None
        if isinstance(version, int) and version > PACKED_VERSION:
            raise UsageError(f"the saved tokenizer has version {version}, which needs a newer refold. Upgrade it.")
        try:
            stream = zlib.decompressobj()
            text = stream.decompress(base64.b64decode(packed["zlib"]), limits.METADATA_BYTES)
            if not stream.eof:
                raise ValueError(_TOO_LARGE if stream.unconsumed_tail else "it is cut short")
            return cls.model_validate({**packed, "text": text.decode()})
        except (KeyError, TypeError, ValueError, zlib.error) as error:
            cause = str(error).splitlines()[0]
            raise UsageError(
                f"the saved tokenizer is damaged ({cause}). Restore the recipe, or remove its section 'assets'."
            ) from None

    def _settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={"text"}, exclude_defaults=True)

    @cached_property
    def _compressed(self) -> str:
        return base64.b64encode(zlib.compress(self.text.encode())).decode()


def from_object(tokenizer: Any) -> Definition | None:
    """A snapshot of a tokenizer of `tokenizers` or `transformers`. None for anything else."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    config = {} if backend is tokenizer else {name: getattr(tokenizer, name, None) for name in _SETTINGS}
    if type(backend).__name__ == "CompiledTokenizer":  # It gives up its JSON only for pickling.
        return _from_json(backend.__reduce__()[1][0], config)
    return _from_json(backend.to_str(), config) if hasattr(backend, "to_str") else None


def from_name(name: str) -> Definition:
    """Read a folder, a `tokenizer.json` or a CLIP merge list, or else download a model's tokenizer."""
    place = as_location(name)
    if place.is_folder():
        return _from_files(partial(_local_file, place), _TOKENIZER_FILE, name)
    if place.exists() and name.endswith(".json"):
        return _from_files(partial(_local_file, place.parent), place.name, name)
    if place.exists():
        with located(file=place):
            return Definition(format="clip", text=clip.used_merges(_read(place)), pad_token=clip.PAD)
    if name.startswith((".", "/", "~")) or name.endswith((".json", ".txt", ".gz")) or name.count("/") > 1:
        raise UsageError(f"no tokenizer at {place}. A relative path starts from the current folder.")
    return _from_files(partial(_hub_file, name), _TOKENIZER_FILE, name)


def _local_file(folder: Location, name: str) -> Location | None:
    return folder / name if (folder / name).exists() else None


def _hub_file(model: str, name: str) -> Location | None:
    hub = require("huggingface_hub", "text")
    repository, _, revision = model.partition("@")
    try:
        return as_location(hub.hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # Its errors share no base, since some are those of its HTTP client.
        if name in _CONFIG_FILES and isinstance(error, hub.utils.EntryNotFoundError):
            return None
        cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
        raise UsageError(
            f"{model!r} is no file or folder, and Hugging Face did not give its {name} ({cause}) "
            "Check the name and the network. A gated model needs its licence accepted and `hf auth login`. "
            "To use another, set this step's `tokenizer`, or for a preset run: refold presets NAME --tokenizer OTHER"
        ) from error


def _from_files(find: Callable[[str], Location | None], main: str, name: str) -> Definition:
    file = find(main)
    if file is None:
        raise UsageError(
            f"{name} holds no {main}. Write one with transformers' `save_pretrained`, or name CLIP's merge list itself."
        )
    config: dict[str, Any] = {}
    for settings in filter(None, map(find, _CONFIG_FILES)):
        with located(file=settings):
            config.update((key, value) for key, value in read_json(settings).items() if value is not None)
    with located(file=file):
        return _from_json(_read(file), config)


def read_json(file: Location) -> dict[str, Any]:
    return _parse(_read(file))


def _read(file: Location) -> str:
    try:
        with file.open() as raw:
            data = (gzip.GzipFile(fileobj=raw) if file.name.endswith(".gz") else raw).read(limits.METADATA_BYTES + 1)
        if len(data) > limits.METADATA_BYTES:
            raise UsageError(_TOO_LARGE)
        return data.decode("utf-8-sig")
    except (UnicodeDecodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"it cannot be read as text ({error}). Name a tokenizer.json or CLIP's merge list.") from None


def _parse(text: str | bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(data := json.loads(text), dict):
            return data
    raise UsageError("it is not a JSON object. Download or save the tokenizer again.")


def _from_json(text: str | bytes, config: Mapping[str, Any]) -> Definition:
    """What `config` says wins, as it does in transformers."""
    data = _parse(text)
    if not isinstance(data.get("model"), dict):
        raise UsageError("it has no model, so it is not a tokenizer.json. Name that file, or its folder.")
    padding, truncation = data.get("padding") or {}, data.get("truncation") or {}
    pad_token = config.get("pad_token") or padding.get("pad_token")
    limit = config.get("model_max_length") or truncation.get("max_length")
    try:
        return Definition(
            format="tokenizers",
            text=json.dumps({**data, "padding": None, "truncation": None}, ensure_ascii=False, separators=(",", ":")),
            pad_token=pad_token.get("content") if isinstance(pad_token, dict) else pad_token,
            padding_side=config.get("padding_side") or padding.get("direction", "right").lower(),
            truncation_side=config.get("truncation_side") or truncation.get("direction", "right").lower(),
            max_length=None if isinstance(limit, int | float) and limit >= _NO_LIMIT else limit,
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(f"the tokenizer's {problem['loc'][0]} is {problem['input']!r}. Fix its settings.") from None
