"""A web server, as the part of a file system that reading needs.

fsspec's own takes any failed request for a missing file, and leaves names as a URL spells them.
"""

from __future__ import annotations

from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec

_ABSENT = (404, 410)


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


class WebServer:
    """Paths are HOST/FOLDER/NAME. The query of the first URL, which may be its signature, goes with every request."""

    async_impl = True

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._scheme, self._query = parts.scheme, parts.query and f"?{parts.query}"
        self._http = fsspec.filesystem(parts.scheme, encoded=True)
        self.path = parts.netloc + unquote(parts.path)

    def _url(self, path: str) -> str:
        host, _, rest = path.partition("/")
        return f"{self._scheme}://{host}/{quote(rest)}"

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        try:
            details: dict[str, Any] = self._http.info(self._url(path) + self._query, **options)
        except FileNotFoundError as error:
            if error.__cause__ and getattr(error.__cause__, "status", None) not in _ABSENT:
                raise error.__cause__ from None
            raise
        if details.get("mimetype") == "text/html" and not path.lower().endswith((".html", ".htm")):
            return {"name": path, "type": "directory"}
        if details["size"] is None:
            raise ValueError("the server does not tell the file's size")
        return {**details, "name": path}

    def ls(self, path: str, detail: bool) -> list[dict[str, Any]]:
        """What the folder's index page links to directly below it. Such a page gives no sizes."""
        folder, page = self._url(f"{path}/"), _Links()
        page.feed(self.cat_file(f"{path}/").decode(errors="replace"))
        here, entries = urlsplit(folder), {}
        for link in (urlsplit(urljoin(folder, target)) for target in page.targets):
            above, _, name = unquote(link.path).rstrip("/").rpartition("/")
            if link.hostname == here.hostname and name and f"{above}/" == unquote(here.path):
                entries[name] = {"name": f"{path}/{name}", "type": "directory" if link.path[-1] == "/" else "file"}
        return list(entries.values())

    def cat_file(self, path: str, **options: Any) -> Any:
        return self._http.cat_file(self._url(path) + self._query, **options)
