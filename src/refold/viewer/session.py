"""A dataset that is being looked at, while its check runs in the background."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from refold.check.block import BlockResult
from refold.check.check import Check, Watcher
from refold.check.findings import Finding
from refold.data.dataset import Dataset
from refold.errors import RefoldError, RefoldWarning, UsageError, redirect_warnings
from refold.formats.base import FORMATS
from refold.recipe.plan import Plan
from refold.recipe.recipe import Recipe
from refold.viewer.episodes import ShownEpisode
from refold.viewer.listing import Listing
from refold.viewer.overview import overview_html
from refold.viewer.preview import as_jpeg, cameras_in
from refold.viewer.templates import legible

_OPEN_EPISODES = 4
_THUMBNAILS, _THUMBNAIL_SIDE = 2048, 160
_QUIET_SECONDS, _LONGEST_PAUSE = 0.25, 1.0
_FINDINGS_EVERY_SECONDS = 0.5
_ROWS_AT_ONCE = 20_000


class _Stopped(Exception):
    pass


class Session(Watcher):
    def __init__(self, dataset: Dataset, recipe: Recipe, of_opening: Sequence[RefoldWarning] = ()) -> None:
        self.dataset, self.listing, self._recipe = dataset, Listing(dataset), recipe
        self._check, self._of_opening = Check(dataset, recipe), of_opening
        self._findings: list[Finding] = []
        self._revision = self._checked = 0
        self._failure: str | None = None
        self._is_done = self._is_stopped = False
        self._last_use = self._last_listed = time.monotonic()
        self._plan: Plan | None = None
        self._shown = functools.lru_cache(_OPEN_EPISODES)(self._open)
        self.thumbnail = functools.lru_cache(_THUMBNAILS)(self._thumbnail)
        self.overview = functools.cache(functools.partial(overview_html, self._check))
        if not recipe.needs_fitting:  # A wrong recipe is told in the terminal, and at once.
            self._bind()

    def _bind(self) -> None:
        self._check.bind()
        plan = self._check.plan
        if self._check.checkpoint:
            with suppress(UsageError):  # The findings tell why it does not fit.
                plan = self._recipe.plan_quietly(self.dataset.schema)
        self._plan = plan

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True

    def _run(self) -> None:
        try:
            with redirect_warnings():
                if self._plan is None:
                    self._bind()
                workers = None if self.dataset.reader.is_remote else 1
                self._findings = self._check.run(workers, of_opening=self._of_opening, watcher=self).findings
            for finding in self._findings:
                self.listing.mark(finding)
        except _Stopped:
            return
        except (RefoldError, OSError) as error:
            self._failure = legible(str(error), 2000)
        except Exception as error:
            self._failure = legible(f"{error!r}. The terminal has the details.", 2000)
            raise
        finally:
            self._revision += 1
            self._is_done = True

    def before_block(self) -> None:
        """The check gives way to someone who is watching, but never stands still for long."""
        until = time.monotonic() + _LONGEST_PAUSE
        while (left := min(until, self._last_use + _QUIET_SECONDS) - time.monotonic()) > 0:
            time.sleep(left)
        if self._is_stopped:
            raise _Stopped

    def after_block(self, result: BlockResult) -> None:
        self.listing.add(result, self._check.preparation.schema)
        self._checked += result.span.episodes
        if time.monotonic() > self._last_listed + _FINDINGS_EVERY_SECONDS or (result.findings and not self._findings):
            self._findings, self._last_listed = self._check.findings_so_far(), time.monotonic()
            self._revision += 1

    def progress(self, rows: int, flags: int, revision: int) -> dict[str, Any]:
        """What is new to a page that has so many rows and flags, and that revision of the findings."""
        is_done, now, listing = self._is_done, self._revision, self.listing
        new = {"rows": listing.rows[rows : rows + _ROWS_AT_ONCE], "flags": listing.flags[flags : flags + _ROWS_AT_ONCE]}
        return {
            **new,
            **(listing.describe_all(self._findings) if revision != now else {}),
            "revision": now,
            "checked": self._checked,
            "isDone": is_done and max(map(len, new.values())) < _ROWS_AT_ONCE,
            "isFitting": self._plan is None and not is_done,
            "failure": self._failure,
        }

    @property
    def has_checkpoint(self) -> bool:
        return self._check.checkpoint is not None

    @property
    def suits_a_link(self) -> bool:
        """Whether its recipe does, as far as that is known before it is fitted."""
        steps = [step.transform.step_name for step in self._recipe.steps]
        return not any(name in ("to_float", "color_jitter") or name.startswith("random_") for name in steps)

    @property
    def can_be_written(self) -> bool:
        """Whether a rewrite can have the source's own format."""
        try:
            return bool(FORMATS[self.dataset.reader.format]().writer())
        except UsageError:
            return False

    @property
    def has_overview(self) -> bool:
        return self._is_done and not self._failure

    def episode(self, position: int) -> ShownEpisode:
        self._last_use = time.monotonic()
        return self._shown(position, self._plan)

    def _open(self, position: int, plan: Plan | None) -> ShownEpisode:
        return ShownEpisode(self.dataset, *self.listing.place(position), plan)

    def _thumbnail(self, position: int) -> bytes | None:
        self._last_use = time.monotonic()
        return thumbnail_of(self.dataset, *self.listing.place(position))


def thumbnail_of(dataset: Dataset, split: str, index: int) -> bytes | None:
    with suppress(RefoldError, OSError):
        for camera in cameras_in(dataset.schema)[:1]:
            if episode := dataset.episode(split, index):
                return as_jpeg(episode, camera.key, len(episode) // 2, _THUMBNAIL_SIDE, 70)
    return None
