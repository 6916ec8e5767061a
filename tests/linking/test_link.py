"""What a link holds and refuses. conformance/test_link.py has the real lerobot read them."""

import json
import os
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import refold
from refold import RefoldError
from refold.linking.items import Items
from refold.linking.reader import open_link
from refold.storage import as_location
from tests.numbered import FRONT, number_in, read_json, write_numbered
from tests.recorded import write_demos
from tests.support import contents, recipe

FROZEN = Path(__file__).parents[1] / "frozen"
WINDOW = "window: {keys: [action], future: 4}"


@pytest.fixture
def source(tmp_path):
    return write_numbered(tmp_path / "source", [5, 3, 6])


def link(cli, source, *steps, flags=()):
    result = cli("link", source, source.parent / "link", *(p for step in steps for p in ("-t", step)), *flags)
    assert result.status == 0, result.err
    return source.parent / "link", result


def items_of(folder, **asked):
    _, frames = open_link(as_location(folder))
    tasks = list(dict.fromkeys(text for episode in refold.open(folder) for text in episode["task"]))
    return Items(frames, tasks, asked, True, "mm").read(np.arange(len(frames)))


def test_it_holds_only_metadata_and_prints_a_whole_command(cli, source):
    before = contents(source)
    folder, result = link(cli, source, WINDOW)
    assert contents(source) == before
    assert {name.partition("/")[0] for name in contents(folder)} == {"meta", "refold.link.json"}
    assert shlex.split(result.out.splitlines()[-1]) == [
        "lerobot-train",
        "--dataset.repo_id=refold-link/link",
        f"--dataset.root={folder}",
        "--dataset.discover_packages_path=refold.lerobot",
        "--policy.type=act",
        "--policy.chunk_size=4",
        "--policy.n_action_steps=4",
        "--policy.push_to_hub=false",
    ]


@pytest.mark.parametrize("flags", [[], ["--cache"]])
def test_its_frames_are_the_sources_through_the_recipe(cli, source, flags):
    steps = ["filter: {episodes: [1], exclude: true}", "trim: {start: 1}", "resize: {size: [32, 48]}"]
    items = items_of(link(cli, source, *steps, flags=flags)[0], action=[-1, 0, 1])
    numbers = [1, 2, 3, 4, 9, 10, 11, 12, 13]
    assert [number_in(np.moveaxis(picture, 0, -1)) for picture in items[FRONT]] == items["number"].tolist() == numbers
    assert items["episode_index"].tolist() == [0] * 4 + [1] * 5
    assert items["frame_index"].tolist() == [*range(4), *range(5)]
    assert items["action"][3:5, :, 0].tolist() == [[3, 4, 4], [9, 9, 10]]
    assert items["action_is_pad"][3:5].tolist() == [[False, False, True], [True, False, False]]


def poses(seed, frames):
    rng = np.random.default_rng(seed)
    turns = Rotation.from_rotvec(rng.normal(0, 0.2, (frames, 3)).cumsum(0))
    return np.hstack([rng.normal(0, 0.1, (frames, 3)).cumsum(0), turns.as_quat()]).astype(np.float32)


def test_a_chunk_in_the_tools_frame_is_relative_to_the_present_and_has_the_statistics(cli, tmp_path):
    episodes = [{"action": poses(n, 9), "state": poses(n + 5, 9), "task": "go"} for n in range(2)]
    fields = {key: {"parts": {"tool": {"span": [0, 7], "pose": "quat_xyzw"}}} for key in ("action", "state")}
    refold.rewrite(refold.from_episodes(episodes, fps=10, fields=fields), tmp_path / "source", to="lerobot")
    folder, _ = link(cli, tmp_path / "source", WINDOW, "delta: {keys: [action], frame: tool}")
    chunks = items_of(folder, action=range(4))["action"]
    for item, chunk in enumerate(chunks):
        episode, t = episodes[item // 9], item % 9
        state, targets = episode["state"][t], episode["action"][np.minimum(t + np.arange(4), 8)]
        back = Rotation.from_quat(state[3:]).inv()
        np.testing.assert_allclose(chunk[:, :3], back.apply(targets[:, :3] - state[:3]), atol=1e-5)
        assert (
            Rotation.from_quat(chunk[:, 3:]).inv() * back * Rotation.from_quat(targets[:, 3:])
        ).magnitude().max() < 1e-5
    stated, rows = read_json(folder / "meta/stats.json")["action"], chunks.reshape(-1, 7)
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(stated[name], getattr(rows, name)(axis=0), atol=1e-5)


@pytest.mark.parametrize("asked", [{}, {"action": range(5)}, {"action": range(-1, 3)}])
def test_a_trainer_that_asks_for_another_chunk_is_refused(cli, source, asked):
    with pytest.raises(RefoldError, match="statistics are for the frames 0 to 3.*--policy.chunk_size"):
        items_of(link(cli, source, WINDOW)[0], **asked)


def test_per_frame_deltas_serve_no_chunks(cli, source):
    steps = [{"copy": {"action": "observation.state"}}, {"delta": {"keys": ["action"], "state": "observation.state"}}]
    refold.rewrite(source, source.parent / "deltas", recipe(*steps))
    folder, result = link(cli, source.parent / "deltas")
    assert "--policy.chunk_size=1" in result.out and "relative to its own state" in " ".join(result.err.split())
    with pytest.raises(RefoldError, match="could not undo a chunk"):
        items_of(folder, action=range(4))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["color_jitter: {brightness: 0.2}"], "--dataset.image_transforms.enable=true"),
        (["to_float"], "Remove `to_float`"),
        (["copy: {action: state}", "delta: {keys: [action], state: state}", WINDOW], "Move it after `window`"),
        (["filter: {length: {min: 99}}"], "no frame is left"),
    ],
)
def test_what_no_trainer_can_take_is_refused_and_nothing_is_written(cli, source, steps, message):
    result = cli("link", source, source.parent / "link", *(part for step in steps for part in ("-t", step)))
    assert result.status and message in " ".join(result.err.split())
    assert not (source.parent / "link").exists()


def test_only_a_link_is_written_over(cli, source, tmp_path):
    link(cli, source)
    assert len(refold.open(link(cli, source, "filter: {episodes: [0]}")[0])) == 1
    other = write_numbered(tmp_path / "other", [2])
    before = contents(other)
    assert "no link, and not empty" in cli("link", source, other).err
    assert cli("link", source, source / "link").status and contents(other) == before


def test_a_source_that_changed_or_moved_is_refused_with_the_line_to_link_again(cli, source, tmp_path):
    folder, _ = link(cli, source, WINDOW)
    (source / "README.md").write_text("A note changes no frame.")
    assert len(refold.open(folder)) == 3
    shutil.rmtree(source)
    with pytest.raises(RefoldError, match="has moved, or is gone. Link it again: refold link SOURCE"):
        refold.open(folder)
    write_numbered(source, [5, 3, 6], first=100)
    with pytest.raises(RefoldError, match="has changed") as caught:
        refold.open(folder)
    assert cli(*shlex.split(str(caught.value).partition("Link it again: ")[2])[1:]).status == 0
    assert refold.open(folder)[0]["action"][0, :, 0].tolist() == [100, 101, 102, 103]


def test_a_link_imports_no_code(cli, source):
    folder, _ = link(cli, source)
    record = read_json(folder / "refold.link.json")
    record["history"][-1]["recipe"]["transforms"] = ["own_module.own_step"]
    (folder / "refold.link.json").write_text(json.dumps(record))
    with pytest.raises(RefoldError, match="REFOLD_PLUGINS"):
        refold.open(folder)


@pytest.mark.parametrize(("text", "message"), [('{"version": 2}', "newer refold"), ('{"version": 1}', "damaged")])
def test_a_newer_or_damaged_link_says_so(cli, source, text, message):
    folder, _ = link(cli, source)
    (folder / "refold.link.json").write_text(text)
    with pytest.raises(RefoldError, match=message):
        refold.open(folder)


def test_a_link_of_version_1_still_opens(tmp_path):
    """Its source is the frozen release's, whose files were all dated 10^9."""
    source, folder = (shutil.copytree(FROZEN / name, tmp_path / name) for name in ("release-1/source", "link_v1"))
    for file in source.iterdir():
        os.utime(file, (10**9, 10**9))
    record = read_json(folder / "refold.link.json")
    (folder / "refold.link.json").write_text(json.dumps({**record, "source": str(source)}))
    actions = [episode["action"] for episode in refold.open(source, "train")]
    chunks = np.concatenate([np.stack([own, np.vstack([own[1:], own[-1:]])], 1) for own in actions])
    found = items_of(folder, action=range(2))["action"]
    for dim in range(2):  # They are normalised.
        assert np.corrcoef(found[..., dim].ravel(), chunks[..., dim].ravel())[0, 1] == pytest.approx(1)
    np.testing.assert_allclose(
        found.mean(axis=(0, 1)), read_json(folder / "meta/stats.json")["action"]["mean"], atol=1e-6
    )


def test_the_command_gives_the_policy_no_later_picture_and_several_states_are_told_of(cli, tmp_path):
    with h5py.File(write_demos(tmp_path / "demos.hdf5", 1), "a") as file:
        file["data/demo_0/next_obs/agentview_image"] = file["data/demo_0/obs/agentview_image"][:]
    step = " ".join(link(cli, tmp_path / "demos.hdf5")[1].err.split()).partition("To join them, add -t '")[2]
    line = shlex.split(link(cli, tmp_path / "demos.hdf5", step.partition("'")[0])[1].out.splitlines()[-1])
    inputs = json.loads(next(word for word in line if "input_features" in word).partition("=")[2])
    assert [own["shape"] for own in inputs.values()] == [[3, 64, 96], [7]] and "next" not in str(inputs)


def test_a_link_with_chunks_can_be_checked(cli, source, tmp_path):
    folder, _ = link(cli, source, WINDOW, f"window: {{keys: [{FRONT}], history: 1}}")
    result = cli("check", folder, "--html", tmp_path / "report.html")
    assert result.status == 0 and "in 3 episodes" in result.out
