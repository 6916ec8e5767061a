"""The variables that give access to storage, and keeping their secrets out of messages."""

from __future__ import annotations

import os
import re

_ACCESS_VARIABLES = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|MAX_ATTEMPTS|RETRY_MODE)"
    r"|AWS_(REQUEST|RESPONSE)_CHECKSUM_\w+|STORAGE_EMULATOR_HOST|AZURE_STORAGE_\w+|FSSPEC_\w+"
)
_SECRET_NAMES = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING")
# A user and a password, which may hold a slash; or a query, where a signed URL has its signature.
_SECRETS_IN_URLS = re.compile(r"(?<=://)[^\s/]*@|(?<=://)[^\s/:]+:(?!\d+/)[^\s@]*@|\?[\w.%-]+=[^\s'\"]*")


def access_environment() -> dict[str, str]:
    """Those that name a file of this machine, such as AWS_PROFILE, are not among them."""
    return {name: value for name, value in sorted(os.environ.items()) if _ACCESS_VARIABLES.fullmatch(name)}


def plain_url(text: str) -> str:
    return _SECRETS_IN_URLS.sub("", text)


def without_secrets(text: str) -> str:
    for name, value in access_environment().items():
        if len(value) >= 8 and _SECRET_NAMES.search(name):  # A shorter one may be any word of the text.
            text = text.replace(value, name)
    return plain_url(text)
