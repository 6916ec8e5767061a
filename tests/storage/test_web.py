"""Datasets on a web server: Python's own, with byte ranges added."""

import re
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

import refold
from tests.numbered import write_numbered
from tests.support import assert_same_episodes, contents, recipe, write_rlds

NAMES = ["a b.png", "[x].png", "ü#1.png", "100%25.png", "what?.png", "it's & more/b.png"]


@pytest.fixture
def server(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def send_head(self):
            if re.search(served.failing, self.path):
                return self.send_error(served.status)
            asked = served.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if not asked:
                return super().send_head()
            data = Path(self.translate_path(self.path)).read_bytes()[int(asked[1]) : int(asked[2]) + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.url = f"http://127.0.0.1:{served.server_port}"
        served.failing, served.status, served.has_ranges = "^$", 503, True
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


@pytest.fixture
def pictures(tmp_path):
    for shade, name in enumerate(NAMES):
        (tmp_path / "my pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (shade,) * 3).save(tmp_path / "my pictures" / name)
    return tmp_path / "my pictures"


@pytest.mark.parametrize("spelling", ["my pictures", "my%20pictures/", "x/../my%20pictures?key=hush"])
def test_names_are_those_on_the_servers_disk(server, pictures, tmp_path, spelling):
    assert refold.rewrite(f"{server.url}/{spelling}", tmp_path / "there").kept == len(NAMES)
    refold.rewrite(pictures, tmp_path / "here")
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_lerobot_and_a_signed_link_to_a_table(server, tmp_path):
    source = write_numbered(tmp_path / "in", [4, 5])
    assert_same_episodes(list(refold.open(f"{server.url}/in")), list(refold.open(source)))
    (tmp_path / "rows.csv").write_text("a,b\n1,x\n2,y\n")
    server.failing, server.status = r"^(?!.*\?token=a%2Fb$)", 403
    assert len(refold.open(f"{server.url}/rows.csv?token=a%2Fb")) == 2


@pytest.mark.parametrize("status", [401, 503])
@pytest.mark.parametrize(
    ("source", "failing"),
    [("my pictures", "a%20b"), ("my pictures", "more/$"), ("fitted", "refold.json"), ("fitted", "tfrecord")],
)
def test_a_failed_request_is_not_a_missing_file(cli, server, pictures, tmp_path, status, source, failing):
    refold.rewrite(write_rlds(tmp_path / "in"), tmp_path / "fitted", recipe({"normalize": ["action"]}))
    server.failing, server.status = failing, status
    result = cli("run", f"{server.url}/{source}", tmp_path / "out", "--skip-bad")
    assert result.status == 1 and str(status) in result.err and not (tmp_path / "out").exists()


def test_what_a_server_cannot_do_is_named(cli, server, tmp_path):
    source = write_rlds(tmp_path / "in")
    assert "only read" in cli("run", source, f"{server.url}/out").err
    assert "Did you mean 'in'" in cli("inspect", f"{server.url}/inn").err
    server.has_ranges = False
    assert "gives no byte ranges. Download" in cli("run", f"{server.url}/in", tmp_path / "out").err
    server.failing, server.status = "", 401
    assert "access is refused" in cli("inspect", f"{server.url}/in").err
