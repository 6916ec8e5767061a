"""Nothing is lost: interruption, resuming, and what may be written where."""

import contextlib
import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import numpy as np
import pytest

import refold
from refold import Field
from refold.engines import tasks
from refold.storage.disk import OnDisk
from tests.formats.rlds import records
from tests.support import contents, recipe, write_rlds

STEP = "resize: {size: 12}"
RECIPE = recipe({"resize": {"size": 12}})
IMAGE = Field("image", "image", "uint8", (24, 32, 3), "png")


@pytest.fixture
def source(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [{"image": rng.integers(0, 255, (3, *IMAGE.shape), np.uint8)} for _ in range(6)]
    return write_rlds(tmp_path / "in", [IMAGE], {"a": episodes[:2], "b": episodes[2:4], "c": episodes[4:]})


@pytest.fixture
def expected(source, tmp_path):
    refold.rewrite(source, tmp_path / "expected", RECIPE)
    return contents(tmp_path / "expected")


def opens(folder):
    try:
        return bool(list(refold.open(folder)))
    except refold.RefoldError:
        assert not (folder / "dataset_info.json").exists()
        return False


# Forks at each call that touches the destination, and lets the child die there by SIGKILL.
KILL_EVERYWHERE = """
import os, signal, sys, shutil, itertools, refold
source, root, earlier = sys.argv[1:]
recipe = refold.Recipe.from_dict([{"resize": {"size": 12}}])
refold.rewrite(source, root + "/warm-up", recipe)
for moment in itertools.count():
    dest = f"{root}/{moment}"
    if earlier:
        shutil.copytree(earlier, dest)
    if not os.fork():
        events = itertools.count()
        def hook(event, arguments):
            writes = event == "open" and arguments[1] != "r"
            changes = writes or event in ("os.mkdir", "os.remove", "os.rename", "os.rmdir")
            if changes and str(arguments[0]).startswith(dest) and next(events) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        refold.rewrite(source, dest, recipe, workers=1, overwrite=bool(earlier))
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        print(moment)
        break
"""


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.slow
def test_killed_at_any_moment_it_resumes_to_the_same_bytes(source, expected, tmp_path, overwrite):
    earlier = tmp_path / "earlier"
    refold.rewrite(refold.open(source, "a+a+b"), earlier)
    command = [sys.executable, "-c", KILL_EVERYWHERE, source, tmp_path / "killed", earlier if overwrite else ""]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    moments = int(subprocess.run(command, check=True, capture_output=True, env=environment).stdout)
    assert moments > 30
    reused = set()
    for moment in range(moments):
        dest = tmp_path / "killed" / str(moment)
        if opens(dest):
            data = {name: content for name, content in contents(dest).items() if not name.startswith(".refold")}
            assert data in (expected, contents(earlier)), moment
        reused.add(refold.rewrite(source, dest, RECIPE, workers=1 + moment % 3, overwrite=overwrite).reused)
        assert contents(dest) == expected, moment
        assert not (dest / ".refold").exists()
    assert reused == {0, 2, 4, 6}


def test_a_disk_that_fills_at_any_write_loses_nothing(source, expected, tmp_path, monkeypatch):
    create = OnDisk.create
    for moment in itertools.count():
        calls = itertools.count()

        @contextlib.contextmanager
        def failing(self, calls=calls, moment=moment):
            with create(self) as file:
                if next(calls) >= moment:
                    file.write(b"part")
                    raise OSError(errno.ENOSPC, "No space left on device")
                yield file

        dest = tmp_path / str(moment)
        with monkeypatch.context() as patch:
            patch.setattr(OnDisk, "create", failing)
            try:
                refold.rewrite(source, dest, RECIPE, workers=1)
                break
            except OSError:
                assert not opens(dest)
        refold.rewrite(source, dest, RECIPE)
        assert contents(dest) == expected, moment
    assert moment > 8


def test_a_real_write_error_gets_one_message(source, expected, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))

    command = [sys.executable, "-B", "-m", "refold", "run", source, tmp_path / "out", "-t", STEP]
    failed = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert failed.returncode == 1 and "run the same command again" in failed.stderr and "Traceback" not in failed.stderr
    subprocess.run(command, check=True, capture_output=True)
    assert contents(tmp_path / "out") == expected


def test_the_bytes_do_not_depend_on_the_workers_even_where_shards_and_episodes_are_shared_out(tmp_path, monkeypatch):
    big = IMAGE.replace(shape=(600, 800, 3), encoding="jpeg")
    frames = np.broadcast_to(np.arange(9, dtype=np.uint8)[:, None, None, None] * 20, (9, *big.shape))
    source = write_rlds(tmp_path / "in", [big], [{"image": frames[n:]} for n in range(4)])
    monkeypatch.setattr(tasks, "TASK_BYTES", records.shards(source)[0].stat().st_size // 2 + 1)
    for workers in (1, 2, 8):
        refold.rewrite(source, tmp_path / str(workers), RECIPE, workers)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "8")
    assert len(records.shards(tmp_path / "8")) == 2
    for first, episode in enumerate(refold.open(tmp_path / "8")):
        np.testing.assert_allclose(episode["image"][:, 5, 5, 0], np.arange(first, 9) * 20, atol=2)


def test_after_a_shard_is_repaired_only_its_work_is_redone(source, expected, tmp_path):
    shard = records.shards(source)[2]
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-5])
    with pytest.raises(refold.DataError, match="truncated"):
        refold.rewrite(source, tmp_path / "out", RECIPE, workers=1)
    with pytest.raises(refold.DataError, match="unfinished rewrite"):
        refold.open(tmp_path / "out")
    with pytest.raises(refold.UsageError, match="unfinished output of another job"):
        refold.rewrite(source, tmp_path / "out")
    shard.write_bytes(whole)
    records.shards(tmp_path / "out")[0].write_bytes(b"damaged since")
    assert refold.rewrite(source, tmp_path / "out", RECIPE).reused == 2
    assert contents(tmp_path / "out") == expected


def test_a_finished_job_is_not_redone_unless_something_has_changed(cli, source, tmp_path):
    command = ["run", source, tmp_path / "out", "-t", STEP]
    cli(*command)
    assert "is complete" in cli(*command).out
    records.shards(tmp_path / "out")[0].unlink()
    assert "files have changed" in cli(*command).err
    assert cli(*command, "--overwrite").status == 0
    os.utime(records.shards(source)[0], (2**32, 2**32))
    assert "older than its source" in cli(*command).err


def test_another_source_of_the_same_size_is_another_job(tmp_path):
    for value in (1, 2):
        write_rlds(tmp_path / str(value), [Field("reward")], [{"reward": [value]}])
    refold.rewrite(tmp_path / "1", tmp_path / "out")
    with pytest.raises(refold.UsageError, match="another job"):
        refold.rewrite(tmp_path / "2", tmp_path / "out")


@pytest.mark.parametrize("dest", ["in", "in/sub", ".", "link", "link/sub", "other/../in"])
def test_the_source_is_never_written_to(cli, source, tmp_path, dest):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "other").mkdir()
    before = contents(tmp_path)
    result = cli("run", source, tmp_path / dest, "--overwrite")
    assert result.status == 2 and "the source" in result.err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stranger", ["notes.txt", "sub/notes.txt", "refold.json"])
def test_overwrite_never_takes_a_strangers_folder(cli, source, tmp_path, stranger):
    (tmp_path / "out" / stranger).parent.mkdir(parents=True)
    (tmp_path / "out" / stranger).write_text("{}")
    result = cli("run", source, tmp_path / "out", "--overwrite")
    assert result.status == 2 and "did not write" in result.err
    assert contents(tmp_path / "out") == {stranger: b"{}"}


def test_overwrite_replaces_an_earlier_output_and_spares_what_the_user_added(cli, source, expected, tmp_path):
    dest = tmp_path / "out"
    cli("run", source, dest, "--split", "a+a")
    (dest / "notes.txt").write_text("mine")
    refused = cli("run", source, dest, "-t", STEP)
    assert refused.status == 2 and "another job" in refused.err
    assert "notes.txt" in cli("run", source, dest, "-t", STEP, "--overwrite").err
    assert contents(dest) == {**expected, "notes.txt": b"mine"}


def test_a_second_run_cannot_enter_while_the_first_is_writing(source, expected, tmp_path):
    attempts = []

    def intrude(done, total):
        if done == 3:
            command = [sys.executable, "-m", "refold", "run", source, tmp_path / "out", "-t", STEP, "--overwrite"]
            attempts.append(subprocess.run(command, capture_output=True, text=True))

    refold.rewrite(source, tmp_path / "out", RECIPE, progress=intrude)
    assert attempts[0].returncode == 2 and "another refold is writing" in attempts[0].stderr
    assert contents(tmp_path / "out") == expected


def test_a_failed_run_leaves_no_thread(source, tmp_path):
    records.shards(source)[0].write_bytes(b"")
    threads = threading.active_count()
    with pytest.raises(refold.DataError):
        refold.rewrite(source, tmp_path / "out", RECIPE, workers=4)
    assert threading.active_count() == threads


def test_the_output_does_not_depend_on_where_the_source_lies(source, expected, tmp_path):
    refold.rewrite(shutil.copytree(source, tmp_path / "moved"), tmp_path / "out", RECIPE)
    assert contents(tmp_path / "out") == expected
    assert json.loads(expected["refold.json"])["history"][-1]["recipe"] == RECIPE.to_dict()


def test_overwrite_stops_at_a_file_that_it_could_take_for_its_own(source, tmp_path):
    refold.rewrite(source, tmp_path / "out")
    (tmp_path / "out/made_up-mine.tfrecord-0").write_text("mine")
    os.utime(tmp_path / "out/made_up-mine.tfrecord-0", (2**32, 2**32))
    with pytest.raises(refold.UsageError, match="made_up-mine"):
        refold.rewrite(source, tmp_path / "out", RECIPE, overwrite=True)


def test_a_claim_that_a_power_cut_emptied_can_be_overwritten(source, expected, tmp_path):
    (tmp_path / "out/.refold").mkdir(parents=True)
    for name in (".refold/claim.json", records.shards(source)[0].name):
        (tmp_path / "out" / name).touch()
    refold.rewrite(source, tmp_path / "out", RECIPE, overwrite=True)
    assert contents(tmp_path / "out") == expected


def test_racing_runs_and_saves_end_well(source, expected, tmp_path):
    def race(number):
        RECIPE.save(tmp_path / "recipe.json")
        try:
            refold.rewrite(source, tmp_path / f"out{number // 4}", RECIPE, workers=1)
        except refold.UsageError as error:
            assert "another refold is writing" in str(error)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(race, range(24)))
    assert all(contents(tmp_path / f"out{number}") == expected for number in range(6))


def test_an_interruption_at_any_removal_loses_nothing(source, expected, tmp_path, monkeypatch):
    remove = OnDisk.remove
    for moment in itertools.count():
        calls, dest = itertools.count(), tmp_path / str(moment)

        def interrupted(self, calls=calls, moment=moment):
            if next(calls) == moment:
                raise KeyboardInterrupt
            remove(self)

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(OnDisk, "remove", interrupted)
            refold.rewrite(source, dest, RECIPE)
            break
        assert refold.rewrite(source, dest, RECIPE).reused == 6 and contents(dest) == expected
    assert moment > 3


def test_a_file_that_goes_before_its_task_has_ended_is_missed(source, tmp_path, monkeypatch):
    create = OnDisk.create

    @contextlib.contextmanager
    def vanishing(self):
        with create(self) as file:
            yield file
        if "-b.tfrecord" in self.name:
            self.remove()

    monkeypatch.setattr(OnDisk, "create", vanishing)
    with pytest.raises(OSError, match="has gone"):
        refold.rewrite(source, tmp_path / "out")


def test_a_survey_that_is_interrupted_goes_on_where_it_was(source, tmp_path):
    seen = []

    def note(image):
        seen.append(image.shape)
        if len(seen) == 5:
            raise KeyboardInterrupt

    class Noted(refold.Transform):
        step_name: ClassVar[str] = "noted"

        def bind(self, schema):
            yield refold.Keep(lambda episode: note(episode["image"]) or True)

    steps = refold.Recipe(transforms=(Noted(), *recipe({"set_task": {"text": "wave"}}).transforms))
    with pytest.raises(KeyboardInterrupt):
        refold.rewrite(source, tmp_path / "out", steps, workers=1, to="lerobot", fps=5, images=True)
    refold.rewrite(source, tmp_path / "out", steps, to="lerobot", fps=5, images=True)
    assert len(seen) == 5 + 2 + 6  # The last task's survey, and the writing.
