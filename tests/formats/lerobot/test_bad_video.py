"""A video that is missing, corrupt or a frame short stops whoever reads it, and no frame is ever filled in."""

import json

import av
import pytest

import refold
from tests.numbered import FRONT, assert_holds, number_in, runs, write_numbered, write_video
from tests.support import recipe

LENGTHS = [6, 9, 4, 7]
RESIZE = "resize: {size: [32, 48]}"


def without(number):
    def spoil(video):
        kept = [n for n in range(6, 19) if n != number]
        write_video(video, kept, times=[n - 6 for n in kept], keys=[kept.index(15)])

    return spoil


def zero_a_packet(video, position=11, spare=0):
    with av.open(str(video)) as container:
        packet = list(container.demux(video=0))[position]
        start, size = packet.pos + spare, packet.size - spare
    data = bytearray(video.read_bytes())
    data[start : start + size] = bytes(size)
    video.write_bytes(data)


# Episodes 1 and 2 share the file that is spoilt. Each fault has the episodes that it costs, and the check's code.
FAULTS = {
    "missing": (lambda video: video.unlink(), [1, 2], "unreadable"),
    "empty": (lambda video: video.write_bytes(b""), [1, 2], "undecodable-frame"),
    "cut in half": (lambda video: video.write_bytes(video.read_bytes()[:900]), [1, 2], "undecodable-frame"),
    "one packet zeroed": (zero_a_packet, [2], "undecodable-frame"),
    "short in the middle": (without(9), [1], "video-out-of-step"),
    "short at the end": (without(18), [2], "video-out-of-step"),
}


@pytest.fixture(scope="module", params=FAULTS)
def spoilt(request, tmp_path_factory):
    spoil, lost, code = FAULTS[request.param]
    source = write_numbered(tmp_path_factory.mktemp("spoilt"), LENGTHS, rollovers={FRONT: [1, 3]})
    spoil(source / f"videos/{FRONT}/chunk-000/file-001.mp4")
    return source, lost, code


@pytest.mark.parametrize("flags", [[], ["-t", RESIZE], ["--to", "lerobot-v2.1"]], ids=["copy", "resize", "v2.1"])
def test_a_run_stops_at_the_episode_and_skipping_costs_no_other(cli, spoilt, tmp_path, flags):
    source, lost, _ = spoilt
    result = cli("run", source, tmp_path, "--workers", 1, *flags)
    assert result.status == 1 and f"episode {lost[0]}" in result.err and "file-001.mp4" in result.err
    with pytest.raises(refold.RefoldError):
        refold.open(tmp_path)
    result = cli("run", source, tmp_path, "--skip-bad", *flags)
    assert result.status == 0 and f"{len(lost)} skipped" in result.out
    assert_holds(tmp_path, [numbers for episode, numbers in enumerate(runs(LENGTHS)) if episode not in lost])


def test_the_loader_stops_and_gives_no_wrong_frame_first(spoilt):
    source, lost, _ = spoilt
    with pytest.raises(refold.DataError, match=f"episode {lost[0]}"):
        for batch in refold.Loader(refold.open(source), recipe(), batch_size=1, shuffle=False, workers=1):
            assert number_in(batch[FRONT][0]) == batch["number"][0]


def test_the_check_names_each_episode_that_is_lost(cli, spoilt):
    source, lost, code = spoilt
    result = cli("check", source, "--json", "--full")
    errors = [finding for finding in json.loads(result.out)["findings"] if finding["severity"] == "error"]
    assert result.status == 1
    assert [(finding["code"], finding["episode"]) for finding in errors] == [(code, episode) for episode in lost]


# FFmpeg's HEVC decoder takes these bytes for a valid picture, so nothing can tell there.
@pytest.mark.parametrize("kind", ["av1", "h264", "long"])
def test_a_decoder_does_not_paint_over_damage_inside_a_packet(cli, tmp_path, kind):
    source = write_numbered(tmp_path / "in", LENGTHS[:2], kind, "v2.1")
    video = source / f"videos/chunk-000/{FRONT}/episode_000001.mp4"
    with av.open(str(video)) as container:
        size = next(container.demux(video=0)).size
    zero_a_packet(video, position=0, spare=size - 24)
    result = cli("run", source, tmp_path / "out", "-t", RESIZE)
    assert result.status == 1 and "episode 1" in result.err and "the video is corrupt" in result.err
