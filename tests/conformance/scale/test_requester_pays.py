"""The real clients, against a server that refuses an unpaid request as Amazon and Google do."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

import refold

RECIPE = b'{"transforms": [{"drop": ["x"]}]}'
UNPAID = {"error": {"code": 400, "message": "Bucket is a requester pays bucket but no user project provided."}}


class Bucket(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/storage/" not in self.path:
            status, body = (200, RECIPE) if self.headers["x-amz-request-payer"] == "requester" else (403, b"")
        elif "userProject=my-project" not in self.path:
            status, body = 400, json.dumps(UNPAID).encode()
        elif "alt=media" in self.path:
            status, body = 200, RECIPE
        else:
            file = {"kind": "storage#object", "bucket": "paid", "name": "recipe.json", "size": len(RECIPE)}
            status, body = 200, json.dumps(file if "/o/" in self.path else {"kind": "storage#objects"}).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("scheme", "variable", "value"),
    [("s3", "FSSPEC_S3_REQUESTER_PAYS", "true"), ("gs", "FSSPEC_GS_REQUESTER_PAYS", "my-project")],
)
def test_the_message_names_the_variable_and_setting_it_works(monkeypatch, scheme, variable, value):
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "made-up")
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        with pytest.raises(refold.UsageError, match=f"requester-pays bucket.*{variable}="):
            refold.Recipe.load(f"{scheme}://paid/recipe.json")
        monkeypatch.setenv(variable, value)
        assert refold.Recipe.load(f"{scheme}://paid/recipe.json") == refold.Recipe.from_dict(json.loads(RECIPE))
        server.shutdown()
