"""Serve datasets and models as the Hub does, run refold against them, and print what came of each step.

ROOT/served/OWNER/NAME/REVISION holds the files of each revision, with %2F for a slash in its name. Revisions with the
same files are the same commit. As on the Hub, listings come in pages, and large files are behind a redirect to a CDN.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import re
import runpy
import sys
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlparse

from refold.cli import main
from refold.storage.hub import client

ROOT, PAGE = Path(sys.argv[1]), 5
ROUTE = re.compile(
    r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(refs|revision|tree|resolve|cdn))?(?:/([^/]+)/?(.*))?"
)
step, requests, sent, waits = {}, [], {}, []


def digest(data):
    return hashlib.sha1(data).hexdigest()


@functools.cache
def revisions_of(repository):
    """The commit and the files of each."""
    found = {}
    for folder in (ROOT / "served" / repository).glob("*"):
        paths = sorted(filter(Path.is_file, folder.rglob("*")))
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        found[unquote(folder.name)] = digest(b"".join(files.values())), files
    return found


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlparse(self.path)
        repository, kind, revision, name = (unquote(part or "") for part in ROUTE.fullmatch(url.path).groups())
        kind, revision = kind or "revision", revision or "main"
        requests.append(kind)
        if (fault := step.get("fault")) and re.search(fault["at"], f"{self.command} {url.path}") and fault["times"]:
            fault["times"] -= 1
            return self.answer(fault["status"], b"{}", fault.get("headers", {}))
        if not (revisions := revisions_of(repository)):
            return self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if kind == "refs":
            refs = [{"name": n, "ref": n, "targetCommit": digest(n.encode())} for n in revisions if "refs/" not in n]
            tags = [ref for ref in refs if ref["name"].startswith("v")]
            return self.json({"branches": [ref for ref in refs if ref not in tags], "tags": tags, "converts": []})
        commit, files = revisions.get(revision) or (revision, dict(revisions.values()).get(revision))
        if files is None:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return self.json({"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        return self.tree(files, name, url) if kind == "tree" else self.file(files, name, commit, kind)

    do_HEAD = do_GET

    def tree(self, files, folder, url):
        query, entries = parse_qs(url.query), {}
        is_deep, start = query["recursive"][0].lower() == "true", int(query.get("cursor", [0])[0])
        for name, data in files.items():
            entries |= {str(above): {"type": "directory", "oid": "0" * 40} for above in Path(name).parents[:-1]}
            entries[name] = {"type": "file", "size": len(data), "oid": digest(data)}
        listed = [
            {"path": name, **entry}
            for name, entry in entries.items()
            if Path(folder) in Path(name).parents[: None if is_deep else 1]
        ]
        if not listed:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        link = f'<{ENDPOINT}{url.path}?recursive={is_deep}&cursor={start + PAGE}>; rel="next"'
        return self.json(listed[start : start + PAGE], {"Link": link} if start + PAGE < len(listed) else {})

    def file(self, files, name, commit, kind):
        if name not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, status = files[name], 200
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'}
        if kind == "resolve" and name.endswith((".mp4", ".parquet")):
            cdn = f"http://127.0.0.1:{CDN.server_port}{self.path.split('/resolve/')[0]}/cdn/{commit}/{quote(name)}"
            linked = {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
            return self.answer(302, b"", {**headers, **linked, "Location": cdn})
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes {asked[1]}-{asked[2]}/{len(data)}"
            data, status = data[int(asked[1]) : int(asked[2]) + 1], 206
        if self.command == "GET":
            sent[name] = sent.get(name, 0) + len(data)
        return self.answer(status, data, headers)

    def json(self, body, headers=None):
        self.answer(200, json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def run(given):
    """A step has a `command` or a `script`, and perhaps a `fault` of the server."""
    for record in (step, requests, sent, waits):
        record.clear()
    step.update(given)
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(step["command"]) if "command" in step else runpy.run_path(step["script"])
        except SystemExit as stop:
            status = stop.code
    said = {"status": status, "out": out.getvalue(), "err": " ".join(err.getvalue().split())}
    return {**said, "sent": dict(sent), "requests": list(requests), "waits": list(waits)}


HUB, CDN = (ThreadingHTTPServer(("127.0.0.1", 0), Hub) for _ in range(2))
ENDPOINT = f"http://127.0.0.1:{HUB.server_port}"
for server in (HUB, CDN):
    threading.Thread(target=server.serve_forever, daemon=True).start()
for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ.update(HF_ENDPOINT=ENDPOINT, HF_HOME=str(ROOT / "home"), HF_HUB_OFFLINE=str(int("--offline" in sys.argv)))
client.time = types.SimpleNamespace(time=time.time, sleep=waits.append)
print(json.dumps({name: run(given) for name, given in json.loads(sys.argv[2]).items()}))
