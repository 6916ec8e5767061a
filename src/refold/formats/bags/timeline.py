"""Put a recording's streams on one clock, and refuse times that cannot be trusted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from refold import clock
from refold.clock import SECOND, Align, Placement
from refold.data.values import Frames
from refold.errors import DataError, listing, warn
from refold.formats.bags.streams import Stream
from refold.utils import limits

_MOST_DISAGREEMENT = SECOND
_NOTABLE_PERIODS, _NOTABLE_CUT = 3, 2 * SECOND
_HARMLESS_FRAMES, _LONGEST_HARMLESS = 3, SECOND // 4
_USE_LOG = "Pass `--read clock=log` to go by the times at which the messages were recorded."


class Timeline:
    def __init__(
        self, streams: Sequence[Stream], fps: float, which: Literal["header", "log"], max_gap: float, name: object
    ) -> None:
        self._fps, self._max_gap, self._name = fps, max_gap, name
        timed = [stream for stream in streams if not stream.is_constant] or list(streams)
        # A text, such as an instruction, is sent when it changes, and holds until the next.
        texts = {stream.topic for stream in timed} - {s.topic for s in timed if not isinstance(s.values[0], str)}
        self._bounding = [stream for stream in timed if stream.topic not in texts] or timed
        self._times: dict[Stream, tuple[Frames, Frames]] = {}
        """Each stream's times in order, and the number of the sample at each."""
        by_log = {stream: _times_of(stream, which == "header" and not stream.is_constant) for stream in timed}
        _require_agreement(by_log)
        for stream, (_, times, samples) in by_log.items():
            order = np.argsort(times, kind="stable")
            self._times[stream] = times[order], samples[order]
        first = max(timed, key=lambda stream: self._times[stream][0][0])
        last = min(self._bounding, key=lambda stream: self._times[stream][0][-1])
        self.start, stop = int(self._times[first][0][0]), int(self._times[last][0][-1])
        if stop < self.start:
            raise DataError(
                f"{last.topic} ends {(self.start - stop) / SECOND:.3g} s before {first.topic} begins, so no time has "
                "all the chosen topics. Leave one out."
            )
        self._warn_of_short_span(first, last, stop)
        self.report = {_label(stream): self._gaps(stream, stop) for stream in self._bounding}
        if clock.count_ticks(self.start, stop, fps) > limits.EPISODE_FRAMES:
            raise DataError(
                f"it would have over {limits.EPISODE_FRAMES:,} frames, which is past the limit. Lower `fps`."
            )
        self.ticks = clock.ticks(self.start, stop, fps)
        for stream in self._bounding:
            times = self._times[stream][0]
            ages = (self.ticks - times[Placement.of(times, self.ticks).before]) / 1e6
            self.report[_label(stream)] |= {
                "median_age_ms": round(np.median(ages), 3),
                "most_age_ms": round(ages.max(), 3),
            }

    def _warn_of_short_span(self, first: Stream, last: Stream, stop: int) -> None:
        early = self.start - min(self._times[stream][0][0] for stream in self._bounding)
        late = max(self._times[stream][0][-1] for stream in self._bounding) - stop
        notable = min(_NOTABLE_CUT, max(SECOND // 4, (stop - self.start) // 10))
        for lost, cause in ((early, f"{self._part(first)} begins late"), (late, f"{self._part(last)} ends early")):
            if lost > notable:
                warn(f"{self._name}: {cause}, so {lost / SECOND:.3g} s of the other streams are left out.")

    def _part(self, stream: Stream) -> str:
        """Its topic, or its key if only some of that topic's messages hold it."""
        is_optional = any(own.topic == stream.topic and len(own.log) > len(stream.log) for own in self._times)
        return stream.key if is_optional else stream.topic

    def _gaps(self, stream: Stream, stop: int) -> dict[str, float]:
        times = np.unique(self._times[stream][0])
        steps = np.diff(times)
        within = np.where((times[1:] > self.start) & (times[:-1] < stop), steps, 0)
        if not within.any():
            return {"rate": 0, "longest_gap_ms": 0}
        period, longest = float(np.median(steps)), int(within.max())
        # A fast stream's hiccup between two frames costs nothing.
        is_felt = longest > min(_HARMLESS_FRAMES * SECOND / self._fps, _LONGEST_HARMLESS)
        when = max(0, times[within.argmax()] - self.start)
        told = (
            f"{_label(stream)} has a gap of {longest / SECOND:.3g} s, {when / SECOND:.4g} s into the episode, "
            f"which is {longest / period:.0f} times its usual period"
        )
        if is_felt and longest > self._max_gap * period:
            remedy = f"To hold its last value all the same, pass `--read max_gap={int(longest / period) + 1}`."
            raise DataError(f"{told}. {remedy}", cause="out of step")
        if is_felt and longest > _NOTABLE_PERIODS * period:
            warn(f"{self._name}: {told}.")
        return {"rate": round(SECOND / period, 3), "longest_gap_ms": round(longest / 1e6, 3)}

    def place(self, stream: Stream) -> Placement:
        """Among the stream's samples, as they are numbered in its `values`."""
        if stream not in self._times:
            last = np.full(len(self.ticks), int(np.argmax(stream.log)))
            return Placement(last, last, np.zeros(len(last)))
        times, samples = self._times[stream]
        before, after, share = Placement.of(times, self.ticks)
        return Placement(samples[before], samples[after], share)

    def pick(self, stream: Stream, align: Align) -> Frames:
        """For values with nothing between them. Under `linear`, a picture is the nearest, and all else is held."""
        return self.place(stream).picked(align if stream.picture or align != "linear" else "hold")


def _label(stream: Stream) -> str:
    return f"{stream.topic} ({listing(stream.names or (), 2)})" if stream.is_subset else stream.topic


def _times_of(stream: Stream, by_header: bool) -> tuple[Frames, Frames, Frames]:
    """In the order of the log: its log times, the times that count, and the samples' numbers."""
    samples = np.argsort(stream.log, kind="stable")
    log = np.array(stream.log, np.int64)[samples]
    if not by_header or None in stream.stamps:
        return log, log, samples
    if max(map(abs, stream.stamps)) >> 63:  # type: ignore[arg-type]
        raise DataError(f"the stamps of {stream.topic} are no times. {_USE_LOG}")
    stamps = np.array(stream.stamps, np.int64)[samples]
    if not stamps.any() or (len(stamps) > 2 and np.count_nonzero(stamps == 0) > len(stamps) // 2):
        raise DataError(f"the stamps of {stream.topic} are zero. {_USE_LOG}")
    if len(stamps) > 1 and not np.ptp(stamps):
        raise DataError(f"the stamps of {stream.topic} are all the same. {_USE_LOG}")
    steps = np.diff(stamps) - np.diff(log)
    if (np.diff(stamps) < -_MOST_DISAGREEMENT).any() or (steps > 86_400 * SECOND).any():
        raise DataError(f"the stamps of {stream.topic} jump by {np.abs(steps).max() / SECOND:.3g} s. {_USE_LOG}")
    return log, stamps, samples


def _require_agreement(streams: dict[Stream, tuple[Frames, Frames, Frames]]) -> None:
    """Simulation time may run at any speed, so each stream is compared with the busiest at the same log times."""
    reference = max(streams, key=lambda stream: len(stream.log))
    known, times, _ = streams[reference]
    for stream, (log, own, _) in streams.items():
        within = (log >= known[0]) & (log <= known[-1])
        chosen = within if within.any() else np.ones(len(log), bool)
        lags = np.interp(log[chosen] - known[0], known - known[0], times - known)
        if (apart := abs(float(np.median((own - log)[chosen] - lags)))) > _MOST_DISAGREEMENT:
            headless = [s.topic for s in (stream, reference) if None in s.stamps]
            why = f" {headless[0]} has no header, so it goes by the log's clock." if headless else ""
            raise DataError(
                f"the times of {stream.topic} and {reference.topic} are {apart / SECOND:.4g} s apart, so they are on "
                f"different clocks.{why} {_USE_LOG}"
            )
