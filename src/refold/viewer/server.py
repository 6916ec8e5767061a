"""Serve the page to this machine's own browser. Every address is a number or a fixed word, and never a path."""

from __future__ import annotations

import errno
import json
import re
import secrets
import socketserver
import struct
import sys
from collections.abc import Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from refold.errors import RefoldError, UsageError, redirect_warnings
from refold.utils.fingerprint import fingerprint
from refold.viewer.edits import EditsFile
from refold.viewer.page import about, as_json, page_html
from refold.viewer.session import Session
from refold.viewer.templates import legible

USUAL_PORT = 8765
_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_MOST_FRAMES = 32
_MOST_REQUEST_BYTES = 16 << 20
_JSON = "application/json"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        self.status, self.message = status, message


class Viewer(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, session: Session, edits: EditsFile, commands: Mapping[str, str], port: int | None) -> None:
        """Without a `port` it takes the usual one, or else any that is free."""
        self.session, self.edits, self.token = session, edits, secrets.token_urlsafe(18)
        dataset = session.dataset
        self.subject = fingerprint([str(dataset.reader.location.resolve()), dataset.spans, str(edits.file.resolve())])
        """A tab may outlive its viewer, and must not take the next one on this port for its own."""
        shown = {"commands": commands, "editsFile": legible(str(edits.file), 1000), "subject": self.subject}
        self.page = page_html(about(dataset, dataset.reader.name) | shown).encode()
        for tried in (USUAL_PORT, 0) if port is None else (port,):
            try:
                super().__init__(("127.0.0.1", tried), _Handler)
                return
            except OSError as error:
                if port is not None or not tried:
                    cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
                    raise UsageError(f"port {tried} {cause}. Choose another with --port, or leave that out.") from None

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # A browser drops what it no longer needs.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Viewer

    def do_GET(self) -> None:
        self._answer(self._read)

    def do_POST(self) -> None:
        self._answer(self._write)

    def _answer(self, respond: Any) -> None:
        status, problem = HTTPStatus.OK, None
        try:
            self._require_own_page()
            with redirect_warnings():  # The check makes findings of them.
                kind, body = respond(urlsplit(self.path))
        except _Refusal as refusal:
            status, problem = refusal.status, refusal.message
        except RefoldError as error:
            status, problem = HTTPStatus.UNPROCESSABLE_ENTITY, str(error)
        except OSError as error:
            status, problem = HTTPStatus.INSUFFICIENT_STORAGE, str(error)
        if problem is not None:
            kind, body, self.close_connection = _JSON, {"error": legible(problem, 2000)}, True
        content = body if isinstance(body, bytes) else as_json(body).encode()
        self.send_response(status)
        closing = {"Connection": "close"} if self.close_connection else {}
        for name, value in {**_HEADERS, **closing, "Content-Type": kind, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def _require_own_page(self) -> None:
        """Another site can have a browser ask here, even under a name of its own. Any port will do, for a tunnel."""
        host, origin = self.headers.get("Host", ""), self.headers.get("Origin")
        if not _HOST.fullmatch(host) or origin not in (None, f"http://{host}"):
            raise _Refusal(
                HTTPStatus.FORBIDDEN, "Only the viewer's own page may ask. Open the address that it printed."
            )
        if self.headers.get("X-Refold-Subject", self.server.subject) != self.server.subject:
            raise _Refusal(HTTPStatus.CONFLICT, "This port now shows other data. Reload the page to see that.")

    def _read(self, url: Any) -> tuple[str, Any]:
        session, edits = self.server.session, self.server.edits
        name, *numbers = url.path.removeprefix("/").split("/")
        asked = dict(parse_qsl(url.query))
        if not all(number.isdecimal() and len(number) < 12 for number in numbers):
            name = None
        try:
            match name, [int(number) for number in numbers if name]:
                case "", []:
                    return "text/html; charset=utf-8", self.server.page
                case "episodes", []:
                    return _JSON, session.listing.stated()
                case "progress", [rows, flags, revision]:
                    return _JSON, session.progress(rows, flags, revision) | {"edits": edits.revision}
                case "overview", [] if session.has_overview:
                    return _JSON, {"html": session.overview()}
                case "edits", []:
                    return _JSON, edits.state() | {"mayWrite": self._has_token(asked)}
                case "episode", [position]:
                    return _JSON, session.episode(position).describe()
                case "marks", [position]:
                    return _JSON, list(session.listing.marks_of(position))
                case "thumbnail", [position]:
                    return "image/jpeg", session.thumbnail(position) or b""
                case "frames", [position, camera, start, count] if count <= _MOST_FRAMES:
                    return "application/octet-stream", self._frames(position, camera, start, count)
        except LookupError as error:
            if isinstance(error, RefoldError):
                raise
        raise _Refusal(HTTPStatus.NOT_FOUND, "There is nothing at this address.")

    def _frames(self, position: int, camera: int, start: int, count: int) -> bytes:
        """A JSON list's length, the list, and the pictures. Each entry is a picture's size, or why there is none."""
        shown = self.server.session.episode(position)
        pictures = [shown.picture(camera, frame) for frame in range(start, min(start + count, len(shown.episode)))]
        index = as_json([len(own) if isinstance(own, bytes) else own for own in pictures]).encode()
        return b"".join([struct.pack("<I", len(index)), index, *(own for own in pictures if isinstance(own, bytes))])

    def _has_token(self, asked: Mapping[str, str]) -> bool:
        given = self.headers.get("X-Refold-Token") or asked.get("token", "")
        return secrets.compare_digest(given.encode(errors="replace"), self.server.token.encode())

    def _write(self, url: Any) -> tuple[str, Any]:
        if not self._has_token(dict(parse_qsl(url.query))):
            raise _Refusal(
                HTTPStatus.FORBIDDEN, "To edit, open the address that `refold view` printed, with its token."
            )
        length = self.headers.get("Content-Length", "")
        if url.path != "/edits" or not length.isdecimal() or int(length[:20]) > _MOST_REQUEST_BYTES:
            raise _Refusal(HTTPStatus.BAD_REQUEST, "This is no list of changes, or too long a one.")
        try:
            changes = list(json.loads(self.rfile.read(int(length))))
        except (ValueError, TypeError, RecursionError):
            raise _Refusal(HTTPStatus.BAD_REQUEST, "This is no list of changes.") from None
        undo = self.server.edits.apply(changes)
        return _JSON, self.server.edits.state() | {"undo": undo, "mayWrite": True}

    def log_message(self, *_: Any, **__: Any) -> None:
        pass
