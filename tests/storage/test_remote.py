"""Storage behind a URL: what is asked of it, and what happens when it fails."""

import io
import pickle
import shutil
import tempfile
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refold
from refold import Field
from refold.engines import tasks
from refold.formats.rlds import tfrecord
from refold.storage import as_location, fetching, lease
from tests import far
from tests.far import Far
from tests.numbered import write_numbered
from tests.support import assert_same_episodes, contents, recipe, write_rlds

WIDE = Field("x", shape=(1 << 14,))


@pytest.fixture(autouse=True)
def _empty():
    far.empty()


@pytest.fixture
def wide(tmp_path):
    """One shard of 6 episodes of 2.5 MB, here and far."""
    rng = np.random.default_rng(0)
    source = write_rlds(tmp_path / "in", [WIDE], [{"x": rng.random((40, 1 << 14))} for _ in range(6)])
    return source, far.upload(source, "far://bucket/in")


def shard_reads():
    return [size for name, size in Far.reads if "tfrecord" in name]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 1100), st.integers(0, 400)), max_size=30))
def test_any_reads_give_the_files_bytes(reads):
    data = np.random.default_rng(0).bytes(1000)
    Far().pipe_file("bucket/file", data)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"_BLOCK_BYTES": 64, "_LARGE_BYTES": 128, "_PART_BYTES": 100}.items():
            patch.setattr(fetching, name, size)
        file, end = as_location("far://bucket/file").as_source(), 0
        with file.open() as stream:
            for follows, start, length in reads:
                start, buffer = end if follows else start, memoryview(bytearray(length))
                stream.seek(start)
                filled = buffer[: file.ranges().read_into(start, buffer)] if not follows else file.read(start, length)
                assert filled == stream.read(length) == data[start : start + length]
                end = start + length


def test_a_rewrite_reads_each_record_once_and_while_it_works_on_the_one_before(wide, tmp_path):
    source, url = wide
    ahead = []

    def look(done, total):
        deadline = time.monotonic() + 10
        while 0 < done < total and sum(size > 1 << 20 for size in shard_reads()) <= done:
            assert time.monotonic() < deadline, "the next record was not asked for"
            time.sleep(0.001)
        ahead.append(sum(size > 1 << 20 for size in shard_reads()) - done)

    refold.rewrite(url, "far://bucket/out", workers=1, progress=look)
    assert max(ahead) <= 2 and len(shard_reads()) <= 6 + 3  # And the first header, and both ends for its fingerprint.
    refold.rewrite(source, tmp_path / "out")
    assert far.download("far://bucket/out") == contents(tmp_path / "out")


def test_the_loader_asks_for_single_frames_once_it_has_its_index(wide):
    source, url = wide
    loader = refold.Loader(refold.open(url), batch_size=8)
    samples = loader.samples()
    Far.reads.clear()
    assert samples[7]["x"].nbytes == WIDE.nominal_bytes and shard_reads() == [WIDE.nominal_bytes]
    np.testing.assert_equal(list(pickle.loads(pickle.dumps(loader))), list(refold.Loader(refold.open(source), None, 8)))


@pytest.fixture
def many(tmp_path, monkeypatch):
    """One shard of 200 records, each of which holds the likeness of a record."""
    monkeypatch.setattr(tfrecord, "_SCANNED_BYTES", 50)
    decoy = io.BytesIO()
    tfrecord.write_record(decoy, [b"\x0a" + bytes(90)])
    decoy = np.frombuffer(decoy.getvalue() + b"\0", "<f4")
    episodes = [{"x": np.concatenate([np.full(1 + n % 9, n, "f4"), decoy])} for n in range(200)]
    source = write_rlds(tmp_path / "in", [Field("x")], episodes)
    return source, far.upload(source, "far://bucket/in")


def test_a_late_record_is_found_by_several_requests_at_once(many):
    threads = set()
    Far.before_read.append(lambda path: threads.add(threading.get_ident()))
    there, here = refold.open(many[1]), refold.open(many[0])
    assert there[199]["x"][0] == 199 and len(threads) > 2
    assert_same_episodes(list(there), list(here))


def test_a_copy_of_a_charted_dataset_goes_straight_to_any_record(many, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 1000)
    dataset = refold.open(many[1])
    tasks.index_huge_files(dataset, tasks.plan_tasks(dataset))
    copy = pickle.loads(pickle.dumps(dataset))
    Far.reads.clear()
    assert copy[150]["x"][0] == 150 and len(shard_reads()) == 1


@pytest.mark.parametrize("suffix", ["tfrecord-00000-of-00001", "parquet", "mp4"])
def test_a_failing_request_is_never_taken_for_a_bad_episode(cli, tmp_path, suffix):
    source = write_rlds(tmp_path / "in") if "tfrecord" in suffix else write_numbered(tmp_path / "in", [4, 5, 6])
    url = far.upload(source, "far://bucket/in")
    cli("run", source, tmp_path / "expected", "--skip-bad")
    for healthy in range(100):
        left = iter(range(healthy))

        def fail(path, left=left):
            if path.endswith(suffix) and next(left, None) is None:
                raise ValueError("connection reset")

        Far.before_read[:] = [fail]
        result = cli("run", url, tmp_path / "out", "--skip-bad", "--workers", 1)
        if result.status == 0:
            break
        assert result.status == 1 and "the storage fails (connection reset)" in result.err
    assert healthy and contents(tmp_path / "out") == contents(tmp_path / "expected")


def test_a_file_that_shrinks_is_not_taken_for_damage(wide):
    dataset = refold.open(wide[1])
    (shard,) = Far().glob("bucket/in/*.tfrecord*")
    Far().pipe_file(shard, Far().cat_file(shard)[:1000])
    with pytest.raises(OSError, match="changed while it was read"):
        dataset[0]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    for file in (as_location("far://bucket/file"), as_location(tmp_path / "file")):
        file.write(b"old")
        with pytest.raises(ZeroDivisionError), file.create() as opened:
            opened.write(b"part")
            opened.write(1 / 0)
        assert file.read() == b"old" and list(file.parent.files()) == ["file"]


def test_no_secret_reaches_a_message_or_the_output(cli, wide, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-hush-hush")
    source, dest = (f"far://me:hush@host/bucket/{name}" for name in ("in", "out"))
    results = [cli("inspect", source), cli("run", source, dest), cli("inspect", f"{source}x"), cli("run", dest, dest)]

    def fail(path):
        raise RuntimeError("hush-hush-hush is refused at https://host/file?X-Amz-Signature=hush")

    written = far.download(dest)
    Far.before_read.append(fail)
    results.append(cli("inspect", source))
    assert [result.status for result in results] == [0, 0, 2, 2, 1]
    assert all("far://host/bucket/" in r.out + r.err and "hush" not in r.out + r.err for r in results)
    assert "refold.json" in written and not any(b"hush" in data for data in written.values())


@pytest.mark.parametrize("spelling", ["zip://data::{}/in.zip", "file://{}/in", "file://localhost{}/in"])
def test_other_urls_of_fsspec(tmp_path, spelling):
    source = write_numbered(tmp_path / "in", [4, 5])
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        for name, data in contents(source).items():
            archive.writestr(f"data/{name}", data)
    assert_same_episodes(list(refold.open(spelling.format(tmp_path))), list(refold.open(source)))


def test_an_unknown_protocol_is_named(cli):
    result = cli("inspect", "s4://bucket/data")
    assert result.status == 2 and "s4://bucket/data cannot be opened" in result.err


def test_a_lease_keeps_others_out_until_its_holder_is_dead(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)
    file = as_location("far://bucket/lock")
    with file.lock() as first:
        with file.lock() as second:
            assert first.is_held() and not second.is_held()
        left_behind = file.read()
    assert not file.exists()
    file.write(left_behind)
    with file.lock() as heir:
        assert heir.is_held()


def test_a_run_that_has_lost_its_lease_stops_and_removes_nothing(wide):
    def usurp(done, total):
        Far().pipe_file("bucket/out/.refold/lock", b"another")

    with pytest.raises(refold.UsageError, match="another refold is writing"):
        refold.rewrite(wide[1], "far://bucket/out", recipe(), progress=usurp)
    left = far.download("far://bucket/out")
    assert left[".refold/lock"] == b"another" and ".refold/claim.json" in left and "dataset_info.json" not in left


def test_a_stalled_run_cannot_write_into_its_successors_output(wide, tmp_path):
    source, url = wide
    other = recipe({"cast": {"keys": ["x"], "dtype": "float64"}})

    def stall(done, total):
        if done == total:  # Its shard is whole, and not yet uploaded.
            Far().rm_file("bucket/out/.refold/lock")
            refold.rewrite(url, "far://bucket/out", other, overwrite=True)

    with pytest.raises(refold.UsageError, match="has taken over"):
        refold.rewrite(url, "far://bucket/out", progress=stall)
    refold.rewrite(source, tmp_path / "expected", other)
    assert far.download("far://bucket/out") == contents(tmp_path / "expected")


def test_a_copy_of_a_lerobot_dataset_does_not_read_its_episodes_tables_again(tmp_path):
    dataset = refold.open(far.upload(write_numbered(tmp_path / "in", [4, 5]), "far://bucket/in"))
    paths = []
    Far.before_read.append(paths.append)
    assert_same_episodes(list(pickle.loads(pickle.dumps(dataset))), list(refold.open(tmp_path / "in")))
    assert paths and not [path for path in paths if "meta/episodes" in path]


@pytest.mark.parametrize("dest", ["far://bucket/./in/../in/inside", "far://bucket/x/../in/"])
def test_dots_do_not_hide_that_the_destination_is_in_the_source(cli, wide, dest):
    result = cli("run", wide[1], dest)
    assert result.status == 2 and "which is never written to" in result.err
    assert far.download(wide[1]) == contents(wide[0])


def test_a_url_with_one_slash_is_not_taken_for_a_folder(wide, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(refold.UsageError, match="Write s3://"):
        refold.rewrite(wide[0], Path("s3://bucket/out"))
    assert not Path("s3:").exists()


def test_an_archive_is_only_read(cli, wide, tmp_path):
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "in")
    assert f"zip://FOLDER::{archive}" in cli("inspect", archive).err
    result = cli("run", wide[0], f"zip://out::{archive}")
    assert result.status == 2 and "only read" in result.err


def test_a_fit_that_cannot_be_saved_is_kept_elsewhere(cli, wide, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError("Access Denied")

    monkeypatch.setattr(Far, "pipe_file", refuse)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = cli("fit", wide[0], "--split", "train[:1]", "-t", "normalize: [x]", "--out", "far://bucket/fitted.json")
    (spare,) = tmp_path.glob("refold-*/fitted.json")
    assert result.status == 1 and "writing is refused" in result.err and str(spare) in result.err
    assert not refold.Recipe.load(spare).needs_fitting
