"""Decode some of an episode's pictures, or all, and find those that are corrupt, blank or frozen."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from fastcrc import crc32

from refold.check.motion import a_while, moves_among
from refold.check.pieces import Piece
from refold.data.episode import Episode
from refold.data.field import Field, shape_fits
from refold.data.values import Array, Frames, resolve
from refold.media.codecs import IMAGE_FORMATS, EncodedImage, image_size

Effort = Literal["headers", "sample", "all"]
_SAMPLED_FRAMES = 4
_GRID = 32
_JPEG_END, _PNG_END = b"\xff\xd9", b"\x60\x82"
_BLACK, _FLAT, _VIDEO_NOISE = 8, 4, 3
"""In levels of 255. Lossy codecs do not give a flat or repeated picture back exactly."""


class Glance(NamedTuple):
    """What is kept of a decoded picture."""

    blank: str | None
    """Its one colour in words, if it shows nothing else."""
    likeness: Array
    """Equal for equal pictures, and for video nearly so."""


def look_at_cameras(episode: Episode, piece: Piece, effort: Effort) -> None:
    for field in episode.schema.values():
        if field.is_picture and field.is_numeric:
            with piece.guard(field=field.key):
                _look_at_camera(episode, field, piece, effort)


def _is_video(field: Field) -> bool:
    return field.encoding not in (None, "zlib", "bytes", "tiff", *IMAGE_FORMATS)


def _cells(episode: Episode, field: Field, frames: Frames) -> Iterator[tuple[int, Any]]:
    step = len(episode.chunks([field.key])[0])
    for start in range(0, len(frames), step):
        chunk = frames[start : start + step]
        yield from zip(chunk.tolist(), episode.read([field.key], chunk)[field.key], strict=True)


def _look_at_camera(episode: Episode, field: Field, piece: Piece, effort: Effort) -> None:
    length = 1 if field.per_episode and not piece.is_table else len(episode)
    piece.pictures += length
    marks, suspects, absent = _skim(episode, field, length) if field.encoding in IMAGE_FORMATS else ({}, [], [])
    chosen = _frames_to_decode(length, effort, suspects)
    glances = _glance_at(episode, field, chosen, piece, absent)
    if absent:
        extent = f" in {len(set(absent)):,} of {length:,} frames" if length > 1 and not piece.is_table else ""
        piece.found("missing-values", field, f"There is no picture{extent}.", sorted(set(absent)))
    if marks:
        piece.content.update(repr(marks).encode())
    elif 0 in glances and not (_is_video(field) and piece.numbers):  # A clip's pixels depend on its neighbours.
        piece.content.update(glances[0].likeness.tobytes())
    elif not _is_video(field) and field.kind != "mask":
        piece.content.update(repr(piece.span).encode())  # Nothing is known of it, so it equals no other.
    if field.kind == "mask":
        return
    if any(glance.blank for glance in glances.values()):
        _report_blank(field, piece, length, marks, glances)
    elif not piece.is_table and "goal" not in field.key.lower():
        _look_for_freeze(episode, field, piece, marks, glances)


def _frames_to_decode(length: int, effort: Effort, suspects: list[int]) -> Frames:
    if effort == "all":
        return np.arange(length)
    count = min(length, _SAMPLED_FRAMES) if effort == "sample" else 0
    return np.unique(np.array([*np.linspace(0, length - 1, count).round(), *suspects], np.int64))


def _report_blank(field: Field, piece: Piece, length: int, marks: dict[int, int], glances: dict[int, Glance]) -> None:
    blank = [frame for frame, glance in glances.items() if glance.blank]
    look = glances[blank[0]].blank
    # Equal bytes are an equal picture, which tells of the frames that were not decoded.
    twins = {marks[frame] for frame in blank if frame in marks}
    blank = sorted({*blank, *(frame for frame, mark in marks.items() if mark in twins)})
    if length == 1 or piece.is_table:
        extent = "The picture is"
    elif len(blank) == length:
        extent = f"All {length:,} frames are"
    elif marks or len(glances) == length:
        extent = f"{len(blank):,} of {length:,} frames are"
    else:
        extent = f"{len(blank):,} of {len(glances):,} sampled frames are"
    piece.found("black-camera" if look == "black" else "constant-camera", field, f"{extent} {look}.", blank)


def _skim(episode: Episode, field: Field, length: int) -> tuple[dict[int, int], list[int], list[int]]:
    """Without decoding: a checksum of each frame's bytes, the frames that are worth decoding, and the absent ones."""
    suspects: list[int] = []
    marks, sizes, absent = {}, {}, []
    for frame, cell in _cells(episode, field, np.arange(length)):
        if cell is None:
            absent.append(frame)
        elif isinstance(cell, EncodedImage):
            data = memoryview(cell.data)
            marks[frame] = crc32.iscsi(data)
            sizes[frame] = len(data)
            if len(suspects) < _SAMPLED_FRAMES and not _seems_whole(data, field):
                suspects.append(frame)
    smallest = min(sizes, key=sizes.__getitem__, default=None)
    if smallest is not None and sizes[smallest] < 0.8 * np.median([*sizes.values()]):  # Blank pictures are small.
        suspects.append(smallest)
    return marks, suspects, absent


def _seems_whole(data: memoryview, field: Field) -> bool:
    try:
        return shape_fits(image_size(data), field.shape[:2]) and bytes(data[-2:]) in (_JPEG_END, _PNG_END)
    except ValueError:
        return False


def _glance_at(episode: Episode, field: Field, frames: Frames, piece: Piece, absent: list[int]) -> dict[int, Glance]:
    glances: dict[int, Glance] = {}
    earlier, tried, sound, holed = len(piece.findings), 0, 0, []
    for frame, cell in _cells(episode, field, frames):
        if cell is None:
            absent.append(frame)
            continue
        piece.decoded += 1
        tried += 1
        with piece.guard(field=field.key, frame=int(piece.origins[frame])):
            pixels = np.asarray(resolve(cell))
            sound += 1
            if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
                holed.append(frame)
                pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
            if pixels.size and pixels.dtype != object:
                glances[frame] = _glance(pixels, field)
        if sound < tried and _is_video(field):  # The frames that follow depend on this one.
            break
    del piece.findings[earlier + 1 :]  # The first bad frame speaks for all.
    bad = tried - sound
    if bad > 1 and len(piece.findings) > earlier:
        first = piece.findings[earlier]
        piece.findings[earlier] = dataclasses.replace(first, message=f"{first.message} {bad:,} frames fail.")
    if holed:  # Depth sensors mark what they could not measure in this way.
        code = "missing-values" if field.kind == "depth" else "not-finite"
        piece.found(code, field, "Some pixels are NaN or infinite.", holed)
    return glances


def _glance(pixels: Array, field: Field) -> Glance:
    pixels = np.moveaxis(pixels, 0, -1) if field.channels_first else np.atleast_3d(pixels)
    step = max(1, min(pixels.shape[:2]) // _GRID)
    blank = None
    if field.kind != "mask" and pixels.ndim == 3 and _blank(pixels[::step, ::step], field):
        blank = _blank(pixels, field)
    if not _is_video(field):
        return Glance(blank, np.array([crc32.iscsi(pixels.tobytes())]))
    from PIL import Image

    plane = Image.fromarray(pixels[..., pixels.shape[2] // 2].astype(np.float32))
    return Glance(blank, np.asarray(plane.reduce(step), np.float32))


def _blank(pixels: Array, field: Field) -> str | None:
    is_photo = field.kind == "image" and pixels.dtype == np.uint8
    colours = pixels[..., :3]
    if colours.max() <= _BLACK * is_photo and colours.min() >= 0:
        return "black"
    planes = [colours[..., channel] for channel in range(colours.shape[2])]
    if all(float(plane.max()) - float(plane.min()) <= _FLAT * is_photo for plane in planes):
        return f"one flat value, ({', '.join(f'{float(plane[0, 0]):g}' for plane in planes)})"
    return None


def _look_for_freeze(
    episode: Episode, field: Field, piece: Piece, marks: dict[int, int], glances: dict[int, Glance]
) -> None:
    likenesses = {frame: np.array([mark]) for frame, mark in marks.items()} or {
        frame: glance.likeness for frame, glance in glances.items()
    }
    noise = _VIDEO_NOISE if _is_video(field) else 0
    runs: list[list[int]] = []
    for frame, likeness in likenesses.items():
        start = likenesses[runs[-1][0]] if runs else None
        if start is not None and start.shape == likeness.shape and np.abs(start - likeness).max() <= noise:
            runs[-1][1] = frame
        else:
            runs.append([frame, frame])
    least = a_while(episode.schema, len(episode))
    for first, last in runs:
        is_whole = last - first + 1 == len(episode) >= 3
        if is_whole or last - first + 1 >= least:
            moves = moves_among(episode.schema, piece, [frame for frame in likenesses if first <= frame <= last])
            if moves or (is_whole and moves is None):
                extent = "" if len(likenesses) == len(episode) or is_whole else "at least "
                span = f"{extent}from frame {piece.origins[first]} to {piece.origins[last]}"
                message = f"The picture stays the same {span}{', while the robot moves' if moves else ''}."
                piece.found("frozen-camera", field, message, first)
                return
