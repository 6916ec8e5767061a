"""Serve ROOT/served as the Hub serves datasets, run refold's commands against it, and print what came of each."""

import contextlib
import hashlib
import io
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

from refold.cli import main

ROOT, COMMIT = Path(sys.argv[1]), "c0ffee" * 6 + "0000"
ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")
downloads = []


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = ROUTE.fullmatch(unquote(urlparse(self.path).path))
        repository, kind, revision, name = route.groups() if route else ("none", None, None, None)
        folder = ROOT / "served" / repository
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if not files or revision not in (None, "main", COMMIT):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound" if files else "RepoNotFound"})
        if kind == "resolve":
            downloads.extend([name] * (self.command == "GET"))
            return self.answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(files[name])}"'})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()]
        info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(tree if kind == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def run(arguments):
    out, err = io.StringIO(), io.StringIO()
    downloads.clear()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(arguments)
        except SystemExit as stop:
            status = stop.code
    return {"status": status, "out": out.getvalue(), "err": err.getvalue(), "downloads": len(downloads)}


server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=str(ROOT / "home"))
print(json.dumps({name: run(arguments) for name, arguments in json.loads(sys.argv[2]).items()}))
