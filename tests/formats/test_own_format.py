import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest

import refold
from refold.testing import check_format
from refold.utils.registry import load_plugin
from tests.manual import ROOT
from tests.numbered import write_numbered
from tests.own_data import JOINTS, take, write_session
from tests.support import write_rlds

EXAMPLE = ROOT / "examples/lab_format.py"


@pytest.fixture
def session(tmp_path):
    load_plugin(str(EXAMPLE))
    return write_session(tmp_path / "session.h5", 11)


def test_the_example_is_short_and_keeps_the_contract(session):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    check_format("lab", session)
    dataset = refold.open(session)
    assert (dataset.reader.format, dataset.reader.name, dataset.schema.fps) == ("lab", "session", 10)
    assert dataset.schema["arm/targets"].names == tuple(JOINTS)
    np.testing.assert_equal(dataset[10]["cams/top/rgb"], take(10)["cams/top/rgb"])


def test_options_get_their_types_or_a_message(session, cli):
    assert len(refold.open(session, only_successes="false")) == 11
    assert len(refold.open(session, only_successes="true")) == 6
    assert "are: only_successes" in cli("inspect", session, "--read", "success=1").err
    assert "valid boolean" in cli("inspect", session, "--read", "only_successes=perhaps").err
    assert "can be read but not written" in cli("run", session, session.parent / "out").err
    assert cli("check", session).status == 0


def test_an_output_is_reused_until_the_file_changes(session, tmp_path):
    refold.rewrite(session, tmp_path / "out", to="rlds")
    assert refold.rewrite(session, tmp_path / "out", to="rlds").reused == 11
    write_session(tmp_path / "other.h5", 11).replace(session)
    with pytest.raises(refold.UsageError, match=r"older than its source|another job"):
        refold.rewrite(session, tmp_path / "out", to="rlds")


def test_the_environment_names_plugins(session):
    script = f"import refold; print(refold.open({str(session)!r}).reader.format)"
    environment = {**os.environ, "REFOLD_PLUGINS": f"json, {EXAMPLE}"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "lab\n"


def test_a_plugin_in_the_environment_that_is_missing_is_named(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("REFOLD_PLUGINS", "no_such_plugin")
    assert "REFOLD_PLUGINS: the plugin 'no_such_plugin'" in cli("inspect", tmp_path).err


@refold.register("test_marked")
class Marked(refold.Format):
    def recognises(self, location):
        return location.name.startswith("marked")

    def episodes(self, location):
        return [{"action": np.arange(6.0) + number} for number in range(2)]


def test_a_users_format_comes_before_those_that_go_by_suffixes(tmp_path):
    (tmp_path / "marked.csv").write_text("a\n1\n")
    assert refold.open(tmp_path / "marked.csv").reader.format == "test_marked"
    assert refold.open(tmp_path / "marked.csv", format="csv").reader.format == "csv"


def test_rlds_and_lerobot_keep_the_contract(tmp_path):
    check_format("rlds", write_rlds(tmp_path / "rlds"))
    check_format("lerobot-v2.1", write_numbered(tmp_path / "lerobot", [3, 4]))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("rlds", "rlds-schemas/kitchen_sink"),
        ("lerobot", "lerobot/synth_image_depth_v30"),
        ("coco", "coco/captions.json"),
        ("coco", "coco/instances.json"),
        ("images", "coco/images"),
        ("csv", "tables/penguins.csv"),
    ],
)
def test_our_formats_keep_the_contract_on_real_data(samples, name, path):
    check_format(name, samples / "data" / path)


def test_parquet_keeps_the_contract(tmp_path):
    refold.rewrite(refold.from_episodes([{"a": [1.5, 2.5], "b": "x"}]), tmp_path / "out", to="parquet")
    check_format("parquet", tmp_path / "out")


class Greedy(Marked):
    def recognises(self, location):
        return True


class Scribbling(Marked):
    def episodes(self, location):
        Path(str(location), "index.cache").touch()
        return super().episodes(location)


class Unpicklable(Marked):
    def __init__(self):
        self.lock = threading.Lock()


class Unsteady(Marked):
    openings = itertools.count()

    def episodes(self, location):
        return [{"action": np.full(3, next(self.openings))}]


def altered(change):
    """A format whose reader is changed after it is made."""

    class Altered(Marked):
        def reader(self, location):
            reader = Marked().reader(location)
            change(reader)
            return reader

    return Altered


class InOrder(refold.Column):
    def read(self, frames, reading):
        return np.sort(frames).astype(float)


def serving(column):
    def change(reader):
        episode = reader.episode
        reader.episode = lambda *place: episode(*place).with_columns({"action": column})

    return altered(change)


class Narrow(refold.Column):
    def read(self, frames, reading):
        return frames.astype(np.float32)


class RoundingWriter(refold.Writer):
    manifest = "rounded.json"

    def encode(self, episode):
        return episode["action"].round().tobytes()


@refold.register("test_rounded")
class Rounded(refold.Format):
    def recognises(self, location):
        return (location / "rounded.json").exists()

    def episodes(self, location):
        names = (location / "rounded.json").read_json()["splits"]["train"]
        return [{"action": np.frombuffer((location / name).read())} for name in names]

    def writer(self):
        return RoundingWriter


@refold.register("test_inherited")
class Inherited(Rounded):
    pass


class Unregistered(Rounded):
    pass


@pytest.mark.parametrize(
    ("format", "said"),
    [
        (Greedy, "empty folder"),
        (Scribbling, "changed the source"),
        (Unpicklable(), "cannot be pickled"),
        (Unsteady, "a pickled copy differs"),
        (altered(lambda r: setattr(r, "lengths", lambda span: [5])), "`lengths` is wrong"),
        (altered(lambda r: setattr(r, "seek", lambda split, index: r.episode(split, 0))), "from `seek` differ"),
        (altered(lambda r: setattr(r, "shards", {"train": [refold.Shard(2, ())]})), "names no files"),
        (serving(InOrder()), "out of order differ"),
        (serving(Narrow()), "float32 .* but the schema says"),
        (Rounded, "a copy as test_rounded differs in 'action'"),
        (Inherited, "a copy as test_inherited differs in 'action'"),
        (Unregistered, "register it"),
    ],
)
def test_a_broken_format_fails(tmp_path, format, said):
    (tmp_path / "marked").mkdir()
    (tmp_path / "marked/one").write_bytes(np.array([0.5, 1.25]).tobytes())
    if isinstance(format, type) and issubclass(format, Rounded):
        (tmp_path / "marked/rounded.json").write_text('{"splits": {"train": ["one"]}}')
    with pytest.raises(AssertionError, match=said):
        check_format(format, tmp_path / "marked")


def test_only_the_frames_that_are_asked_for_are_read(session, monkeypatch):
    dataset, asked, read = refold.open(session), [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda array, run: asked.append(run) or read(array, run))
    dataset[2].frame(1)
    assert asked == [slice(1, 2)] * 4


@pytest.mark.parametrize("text", ["3,1", "[3, 1]"])
def test_an_option_may_be_a_list(tmp_path, text):
    class Chosen(Marked):
        def episodes(self, location, lengths: list[int] | None = None):
            return [{"action": np.zeros(length)} for length in lengths]

    reader = Chosen().reader(refold.storage.as_location(tmp_path), lengths=text)
    assert [len(episode) for episode in refold.Dataset(reader)] == [3, 1]
