"""Decode some of an episode's pictures, or all, and find those that are corrupt, blank or frozen."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from fastcrc import crc32

from refold.check.block import BlockResult
from refold.check.motion import moves_among, shortest_standstill
from refold.check.values import channels_last, evenly_spaced
from refold.data.episode import Episode
from refold.data.field import Field, shape_fits
from refold.data.values import Array, Frames, resolve
from refold.media.codecs import IMAGE_FORMATS, EncodedImage, has_end, image_size

Decoding = Literal["headers", "sample", "all"]
_SAMPLED_FRAMES = 4
_GRID = 32
_BLACK, _FLAT, _VIDEO_NOISE = 8, 4, 3
"""In levels of 255. Lossy codecs do not give a flat or repeated picture back exactly."""


class Decoded(NamedTuple):
    """What is kept of a decoded picture."""

    blank: str | None
    """Its one colour in words, if it shows nothing else."""
    signature: Array
    """Equal for equal pictures, and for video nearly so."""


def check_cameras(episode: Episode, result: BlockResult, decoding: Decoding) -> None:
    for field in episode.schema.values():
        if field.is_picture and field.is_numeric:
            with result.catch_damage(field=field.key):
                _check_camera(episode, field, result, decoding)


def _is_video(field: Field) -> bool:
    return field.encoding not in (None, "zlib", "bytes", "tiff", *IMAGE_FORMATS)


def _cells(episode: Episode, field: Field, frames: Frames) -> Iterator[tuple[int, Any]]:
    step = len(episode.chunks([field.key])[0])
    for start in range(0, len(frames), step):
        chunk = frames[start : start + step]
        yield from zip(chunk.tolist(), episode.read([field.key], chunk)[field.key], strict=True)


def _check_camera(episode: Episode, field: Field, result: BlockResult, decoding: Decoding) -> None:
    length = 1 if field.per_episode and not result.is_table else len(episode)
    result.pictures += length
    checksums, suspects, absent = (
        _scan_bytes(episode, field, length) if field.encoding in IMAGE_FORMATS else ({}, [], [])
    )
    count = {"headers": 0, "sample": _SAMPLED_FRAMES, "all": length}[decoding]
    chosen = np.union1d(evenly_spaced(length, count), suspects).astype(np.int64)
    pictures = _decode(episode, field, chosen, result, absent)
    if absent:
        extent = f" in {len(set(absent)):,} of {length:,} frames" if length > 1 and not result.is_table else ""
        result.report("missing-values", field, f"There is no picture{extent}.", sorted(set(absent)))
    if checksums:
        result.content.update(repr(checksums).encode())
    elif 0 in pictures and not (_is_video(field) and result.numbers):  # A clip's pixels depend on its neighbours.
        result.content.update(pictures[0].signature.tobytes())
    elif not _is_video(field) and field.kind != "mask":
        result.content.update(repr(result.span).encode())  # Nothing is known of it, so it equals no other.
    if field.kind == "mask":
        return
    if any(picture.blank for picture in pictures.values()):
        _report_blank(field, result, length, checksums, pictures)
    elif not result.is_table and "goal" not in field.key.lower():
        _check_freeze(episode, field, result, checksums, pictures)


def _report_blank(
    field: Field, result: BlockResult, length: int, checksums: dict[int, int], pictures: dict[int, Decoded]
) -> None:
    blank = [frame for frame, picture in pictures.items() if picture.blank]
    colour = pictures[blank[0]].blank
    # Equal bytes are an equal picture, which tells of the frames that were not decoded.
    blank_checksums = {checksums[frame] for frame in blank if frame in checksums}
    blank = sorted({*blank, *(frame for frame, checksum in checksums.items() if checksum in blank_checksums)})
    if length == 1 or result.is_table:
        extent = "The picture is"
    elif len(blank) == length:
        extent = f"All {length:,} frames are"
    elif checksums or len(pictures) == length:
        extent = f"{len(blank):,} of {length:,} frames are"
    else:
        extent = f"{len(blank):,} of {len(pictures):,} sampled frames are"
    result.report("black-camera" if colour == "black" else "constant-camera", field, f"{extent} {colour}.", blank)


def _scan_bytes(episode: Episode, field: Field, length: int) -> tuple[dict[int, int], list[int], list[int]]:
    """Without decoding: a checksum of each frame's bytes, the frames that are worth decoding, and the absent ones."""
    suspects: list[int] = []
    checksums, sizes, absent = {}, {}, []
    for frame, cell in _cells(episode, field, np.arange(length)):
        if cell is None:
            absent.append(frame)
        elif isinstance(cell, EncodedImage):
            data = memoryview(cell.data)
            checksums[frame] = crc32.iscsi(data)
            sizes[frame] = len(data)
            if len(suspects) < _SAMPLED_FRAMES and not _seems_whole(data, field):
                suspects.append(frame)
    smallest = min(sizes, key=sizes.__getitem__, default=None)
    if smallest is not None and sizes[smallest] < 0.8 * np.median([*sizes.values()]):  # Blank pictures are small.
        suspects.append(smallest)
    return checksums, suspects, absent


def _seems_whole(data: memoryview, field: Field) -> bool:
    try:
        return shape_fits(image_size(data), field.shape[:2]) and has_end(data)
    except ValueError:
        return False


def _decode(
    episode: Episode, field: Field, frames: Frames, result: BlockResult, absent: list[int]
) -> dict[int, Decoded]:
    pictures: dict[int, Decoded] = {}
    earlier, tried, sound, not_finite = len(result.findings), 0, 0, []
    for frame, cell in _cells(episode, field, frames):
        if cell is None:
            absent.append(frame)
            continue
        result.decoded += 1
        tried += 1
        with result.catch_damage(field=field.key, frame=int(result.source_frames[frame])):
            pixels = np.asarray(resolve(cell))
            sound += 1
            if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
                not_finite.append(frame)
                pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
            if pixels.size and pixels.dtype != object:
                pictures[frame] = _summarise(pixels, field)
        if sound < tried and _is_video(field):  # The frames that follow depend on this one.
            break
    del result.findings[earlier + 1 :]  # The first bad frame speaks for all.
    bad = tried - sound
    if bad > 1 and len(result.findings) > earlier:
        first = result.findings[earlier]
        result.findings[earlier] = dataclasses.replace(first, message=f"{first.message} {bad:,} frames fail.")
    if not_finite:  # Depth sensors flag what they could not measure in this way.
        code = "missing-values" if field.kind == "depth" else "not-finite"
        result.report(code, field, "Some pixels are NaN or infinite.", not_finite)
    return pictures


def _summarise(pixels: Array, field: Field) -> Decoded:
    pixels = channels_last(pixels, field)
    step = max(1, min(pixels.shape[:2]) // _GRID)
    blank = None
    if field.kind != "mask" and pixels.ndim == 3 and _blank(pixels[::step, ::step], field):
        blank = _blank(pixels, field)
    if not _is_video(field):
        return Decoded(blank, np.array([crc32.iscsi(pixels.tobytes())]))
    from PIL import Image

    plane = Image.fromarray(pixels[..., pixels.shape[2] // 2].astype(np.float32))
    return Decoded(blank, np.asarray(plane.reduce(step), np.float32))


def _blank(pixels: Array, field: Field) -> str | None:
    is_photo = field.kind == "image" and pixels.dtype == np.uint8
    colours = pixels[..., :3]
    if colours.max() <= _BLACK * is_photo and colours.min() >= 0:
        return "black"
    planes = [colours[..., channel] for channel in range(colours.shape[2])]
    if all(float(plane.max()) - float(plane.min()) <= _FLAT * is_photo for plane in planes):
        return f"one flat value, ({', '.join(f'{float(plane[0, 0]):g}' for plane in planes)})"
    return None


def _check_freeze(
    episode: Episode, field: Field, result: BlockResult, checksums: dict[int, int], pictures: dict[int, Decoded]
) -> None:
    signatures = {frame: np.array([checksum]) for frame, checksum in checksums.items()} or {
        frame: picture.signature for frame, picture in pictures.items()
    }
    noise = _VIDEO_NOISE if _is_video(field) else 0
    runs: list[list[int]] = []
    for frame, signature in signatures.items():
        start = signatures[runs[-1][0]] if runs else None
        if start is not None and start.shape == signature.shape and np.abs(start - signature).max() <= noise:
            runs[-1][1] = frame
        else:
            runs.append([frame, frame])
    least = shortest_standstill(episode.schema, len(episode))
    for first, last in runs:
        is_whole = last - first + 1 == len(episode) >= 3
        if is_whole or last - first + 1 >= least:
            moves = moves_among(episode.schema, result, [frame for frame in signatures if first <= frame <= last])
            if moves or (is_whole and moves is None):
                extent = "" if len(signatures) == len(episode) or is_whole else "at least "
                span = f"{extent}from frame {result.source_frames[first]} to {result.source_frames[last]}"
                message = f"The picture stays the same {span}{', while the robot moves' if moves else ''}."
                result.report("frozen-camera", field, message, first)
                return
