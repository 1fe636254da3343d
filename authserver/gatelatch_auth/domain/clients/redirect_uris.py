"""Validates and compares redirect URIs."""

import re
from urllib.parse import urlsplit

from gatelatch_shared.urls import is_loopback

_LOOPBACK_PORT_PATTERN = re.compile(r"^(http://(?:localhost|127\.0\.0\.1|\[::1\])):\d{1,5}(?=[/?]|\Z)")
# The characters of RFC 3986 except "#". They exclude the backslash, which browsers treat as a slash.
_URI_PATTERN = re.compile(r"[a-zA-Z][\w+.-]*:[\w.~:/?\[\]@!$&'()*+,;=%-]{1,2000}", re.ASCII)
_BROWSER_SCHEMES = frozenset(
    {
        "about",
        "blob",
        "data",
        "file",
        "filesystem",
        "ftp",
        "javascript",
        "vbscript",
        "view-source",
        "ws",
        "wss",
    }
)


def strip_loopback_port(uri: str) -> str:
    """Remove a loopback URI's port, since a native client listens on any free port (RFC 8252 section 7.3)."""
    return _LOOPBACK_PORT_PATTERN.sub(r"\1", uri)


def is_safe_redirect(uri: str) -> bool:
    """Return whether `uri` is HTTPS, HTTP on loopback, or has a private-use scheme such as `cursor://`."""
    try:
        parts = urlsplit(uri)
        _ = parts.port, (parts.hostname or "").encode("idna")  # Either error would break the redirect.
    except ValueError:
        return False
    if not _URI_PATTERN.fullmatch(uri) or parts.username is not None or parts.scheme in _BROWSER_SCHEMES:
        return False
    if parts.scheme == "http":
        return is_loopback(uri)
    return parts.scheme != "https" or bool(parts.hostname)


def describe_destination(uri: str) -> tuple[str, bool]:
    """Return the destination of `uri` for the consent page, and whether it is on the user's device."""
    parts = urlsplit(uri)
    if parts.scheme in ("http", "https"):
        return parts.netloc, is_loopback(uri)
    return f"{parts.scheme}://{parts.netloc}", True
