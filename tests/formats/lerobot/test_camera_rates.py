"""Rows at 10 Hz, and videos whose frames are not one for each."""

import pickle
from fractions import Fraction

import pytest

import refold
from tests.formats.lerobot.damage import contents, read_all, sound, video_file, write_recording
from tests.numbered import FRONT, assert_holds, edit_info, number_in, write_video

LENGTHS = [6, 8]


def shown(episodes):
    return [frames for _, frames, _ in episodes]


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (30, [[0, 3, 6, 9, 12, 15], [18, 21, 24, 27, 30, 33, 36, 39]]),
        (15, [[0, 1, 3, 4, 6, 7], [9, 10, 12, 13, 15, 16, 18, 19]]),
        (Fraction(40, 3), [[0, 1, 3, 4, 5, 7], [8, 9, 11, 12, 13, 15, 16, 17]]),
    ],
)
def test_each_row_takes_the_nearest_frame_of_a_faster_camera(tmp_path, rate, expected):
    source = write_recording(tmp_path, LENGTHS)
    write_video(source / video_file(0), range(round(1.4 * rate)), fps=rate)
    assert shown(read_all(source)[1]) == expected


@pytest.mark.parametrize("rate", [5, 30])
def test_a_video_with_a_frame_for_each_row_may_be_stamped_with_any_rate(tmp_path, rate):
    source = write_recording(tmp_path, LENGTHS)
    write_video(source / video_file(0), range(14), fps=rate)
    assert read_all(source)[1] == sound(LENGTHS)


def test_videos_that_are_one_frame_short_are_read_with_either_option(cli, tmp_path):
    source = write_recording(tmp_path / "in", LENGTHS, "v2.1")
    for episode, numbers in enumerate([range(5), range(6, 13)]):
        write_video(source / f"videos/chunk-000/{FRONT}/episode_{episode:06}.mp4", numbers)
    refused = cli("run", source, tmp_path / "out")
    assert refused.status == 1 and "missing_frames=drop" in refused.err and "missing_frames=hold" in refused.err

    assert cli("run", source, tmp_path / "out", "--read", "missing_frames=drop").status == 0
    assert_holds(tmp_path / "out", [range(5), range(6, 13)])
    dropping = pickle.loads(pickle.dumps(refold.open(source, missing_frames="drop")))
    assert dropping.reader.lengths(dropping.spans[0]) == [5, 7] == [len(episode) for episode in dropping]

    assert cli("run", source, tmp_path / "out", "--read", "missing_frames=hold", "--overwrite").status == 0
    assert shown(read_all(tmp_path / "out")[1]) == [[0, 1, 2, 3, 4, 4], [6, 7, 8, 9, 10, 11, 12, 12]]


def test_a_camera_that_is_too_slow_is_held_or_thins_the_rows(tmp_path):
    source = write_recording(tmp_path, LENGTHS)
    write_video(source / video_file(0), range(7), fps=5)
    assert all("missing_frames=hold" in str(error) for error in read_all(source)[1])
    assert shown(read_all(source, missing_frames="hold")[1]) == [[0, 0, 1, 1, 2, 2], [3, 3, 4, 4, 5, 5, 6, 6]]
    dataset, _, said = read_all(source, missing_frames="drop")
    assert contents(dataset[1])[:2] == ([6, 8, 10, 12], [3, 4, 5, 6])
    batches = refold.Loader(dataset, refold.Recipe(), batch_size=1, shuffle=False, workers=1)
    assert [(batch["number"][0], number_in(batch[FRONT][0])) for batch in batches] == [(2 * n, n) for n in range(7)]
    assert dataset.reader.left_out[0].frames == 7 and "not evenly spaced" in said


def test_a_rate_past_the_encoders_limit_is_written(cli, tmp_path):
    source = write_recording(tmp_path / "in", LENGTHS, "v2.1")
    edit_info(source, fps=1000)
    assert cli("run", source, tmp_path / "out", "-t", "encode: {format: av1}", "--to", "lerobot").status == 0
    assert_holds(tmp_path / "out", [range(6), range(6, 14)])


def test_options_are_checked(tmp_path):
    write_recording(tmp_path, [1])
    with pytest.raises(refold.UsageError, match="drop or hold"):
        refold.open(tmp_path, missing_frames="fill")
    with pytest.raises(refold.UsageError, match="Did you mean 'missing_frames'"):
        refold.open(tmp_path, missing_frame="hold")
