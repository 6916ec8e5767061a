"""The viewer's server, on this machine's loopback, and the file of edits that it keeps."""

import http.client
import json
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import refold
from refold import RefoldError
from refold.viewer.edits import EditsFile, edits_location
from refold.viewer.server import Viewer
from refold.viewer.session import Session
from tests.manual import ROOT
from tests.numbered import assert_holds, write_numbered
from tests.support import contents

DROP = [{"episodes": [1], "set": {"drop": True}}]


@pytest.fixture
def source(tmp_path):
    return write_numbered(tmp_path / "source", [4, 5, 6, 3])


def edits_of(source):
    dataset = refold.open(source)
    return EditsFile(edits_location(str(source.parent / "edits.yaml"), dataset), dataset)


def edited(source):
    refold.rewrite(source, source.parent / "out", refold.Recipe.load(source.parent / "edits.yaml"), overwrite=True)
    return source.parent / "out"


@pytest.fixture
def viewer(source):
    with Viewer(Session(refold.open(source), refold.Recipe()), edits_of(source), {}, 0) as viewer:
        threading.Thread(target=viewer.serve_forever, args=[0.01]).start()
        yield viewer
        viewer.shutdown()


def ask(viewer, path, body=None, **headers):
    connection = http.client.HTTPConnection(*viewer.server_address)
    connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def test_only_its_own_page_may_ask_and_only_with_the_token_write(viewer):
    host, port = viewer.server_address
    write = f"/edits?token={viewer.token}"
    assert host == "127.0.0.1" and viewer.token.encode() not in ask(viewer, "/")[1]
    for headers in ({"Host": f"example.org:{port}"}, {"Origin": "http://example.org"}, {"Origin": "null"}):
        assert ask(viewer, "/episodes", **headers)[0] == ask(viewer, write, DROP, **headers)[0] == 403
    assert ask(viewer, "/edits", DROP)[0] == ask(viewer, "/edits?token=wrong", DROP)[0] == 403
    assert ask(viewer, write, DROP, **{"X-Refold-Subject": "of an earlier viewer on this port"})[0] == 409
    assert not viewer.edits.file.exists()
    assert ask(viewer, write, DROP, Origin=f"http://{host}:{port}")[0] == 200 and viewer.edits.file.exists()


@pytest.mark.parametrize(
    "path",
    [
        "/meta/info.json",
        "/../edits.yaml",
        "/assets/app.js",
        "/episode/4",
        "/episode/-1",
        "/frames/0/7/0/1",
        "/frames/0/0/0/999",
    ],
)
def test_no_file_is_served_by_its_path(viewer, path):
    assert ask(viewer, path)[0] == 404


@pytest.mark.parametrize(
    "change",
    [
        {"episodes": [9], "set": {"drop": True}},
        {"episodes": [0], "set": {"last": 4}},
        {"episodes": [0], "set": {"first": 3, "last": 2}},
        {"episodes": [0], "set": {"split": "val"}},
        {"add": "no_such_step"},
        "text",
    ],
)
def test_a_wrong_change_saves_none_of_its_request(viewer, change):
    status, answer = ask(viewer, f"/edits?token={viewer.token}", [*DROP, change])
    assert status == 422 and json.loads(answer)["error"] and not viewer.edits.file.exists()


def test_a_busy_port_is_named(cli, source, monkeypatch):
    monkeypatch.chdir(source.parent)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("view", source, "--no-browser", "--port", taken.getsockname()[1])
    assert result.status and "is in use. Choose another with --port" in result.err


def test_edits_are_a_recipe_and_each_can_be_undone(source):
    before, file = contents(source), edits_of(source)
    file.apply([*DROP, {"episodes": [0, 2], "set": {"first": 1, "last": 3, "success": True}}])
    saved = file.file.read()
    undo = file.apply([{"episodes": [1, 2], "set": {"drop": None, "last": 4}}, {"add": "subsample: {every: 2}"}])
    assert_holds(edited(source), [[1, 3], [4, 6, 8], [10, 12], [15, 17]])
    edits_of(source).apply(undo)
    assert file.file.read() == saved and contents(source) == before
    assert_holds(edited(source), [[1, 2, 3], [10, 11, 12], [15, 16, 17]])
    marks = [(bool(e["episode/success"]), bool(e["episode/success_mask"])) for e in refold.open(source.parent / "out")]
    assert marks == [(True, True), (True, True), (False, False)]


@pytest.mark.parametrize(
    "text", ["no", "1e3", "a: b # c", "}]\n  - drop: [action]", "!!python/name:os.system", "杯\u2028\x85\x00😀"]
)
def test_an_instruction_stays_text(source, text):
    edits_of(source).apply([{"episodes": [1], "set": {"instruction": text}}])
    assert [episode["task"][0] for episode in refold.open(edited(source))] == ["task 0", text, "task 0", "task 1"]


def test_edits_are_never_applied_twice(cli, source):
    (file := edits_of(source)).apply(DROP)
    assert (
        "has edits already"
        in cli("run", source, source.parent / "out", "--recipe", file.file, "--edits", file.file).err
    )


def test_two_viewers_lose_none_of_each_others_edits(source):
    files = [edits_of(source) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: files[n].apply([{"episodes": [n], "set": {"instruction": f"take {n}"}}]), range(4)))
    assert len(edits_of(source).state()["edits"]) == 4


def test_a_save_that_fails_leaves_the_file_whole(viewer, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    viewer.edits.apply(DROP)
    saved = viewer.edits.file.read()
    monkeypatch.setattr("pathlib.Path.replace", full)
    status, answer = ask(viewer, f"/edits?token={viewer.token}", [{"episodes": [0], "set": {"drop": True}}])
    assert (status, viewer.edits.file.read()) == (507, saved) and b"No space" in answer


def test_edits_are_refused_once_the_episodes_have_changed(source):
    edits_of(source).apply(DROP)
    moved = source.rename(source.parent / "moved")
    assert len(refold.open(edited(moved))) == 3
    write_numbered(source, [4, 5, 6, 3], first=50)
    for use in (edits_of, edited):
        with pytest.raises(RefoldError, match="not those that these edits were made for"):
            use(source)


def test_neither_the_source_nor_another_recipe_is_written_to(source, monkeypatch):
    monkeypatch.chdir(source)
    assert edits_location(None, refold.open(".")).path.parent == source.parent
    with pytest.raises(RefoldError, match="never written to"):
        edits_location("edits.yaml", refold.open("."))
    (source.parent / "edits.yaml").write_text("transforms: [to_float]")
    with pytest.raises(RefoldError, match="not written over"):
        edits_of(source)


def test_edits_of_version_1_still_apply(tmp_path):
    source = shutil.copytree(ROOT / "tests/frozen/release-1/source", tmp_path / "source")
    shutil.copy(ROOT / "tests/frozen/edits_v1.yaml", tmp_path / "edits.yaml")
    assert len(edits_of(source).state()["edits"]) == 4
    (first, second, *_), original = refold.open(edited(source), "train"), refold.open(source, "train")
    assert first["action"].tolist() == original[0]["action"][1:3].tolist() and first["episode/success"]
    assert second["action"].tolist() == original[2]["action"].tolist()
    assert second[second.schema.with_role("instruction")[0].key][0] == "wave"


@pytest.mark.slow
def test_the_report_is_written_though_the_reader_of_the_output_stops(source):
    command = [sys.executable, "-m", "refold", "check", source, "--html", source.parent / "r.html"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert "</html>" in (source.parent / "r.html").read_text("utf-8")
