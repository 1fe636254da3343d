"""HTTP requests with time and size limits, for a server that may be broken, slow or malicious."""

import json
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, override
from urllib.parse import urljoin, urlsplit

import httpx2

from gatelatch_shared.json_types import Json

# claude.ai's timeout for each OAuth request, and Codex's timeout for server startup.
REQUEST_TIMEOUT_SECONDS = 10.0
MAX_BODY_BYTES = 256 * 1024
MAX_REDIRECTS = 5


@dataclass(frozen=True)
class ProbeResponse:
    url: str
    status: int = 0
    headers: httpx2.Headers = field(default_factory=httpx2.Headers)
    body: bytes = b""
    error: str | None = None
    """The reason that no HTTP response was received."""

    @cached_property
    def json(self) -> Json:
        try:
            value = json.loads(self.body)
        except ValueError, RecursionError:
            return {}
        return value if isinstance(value, dict) else {}

    @property
    def redirect_url(self) -> str | None:
        if self.status in (301, 302, 303, 307, 308) and "location" in self.headers:
            with suppress(ValueError):
                return urljoin(self.url, self.headers["location"])
        return None

    @property
    def is_event_stream(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")

    @override
    def __str__(self) -> str:
        if self.error:
            return self.error
        if self.redirect_url:
            return f"a {self.status} redirect to {self.redirect_url:.200}"
        details = [f"{self.json[key]!s:.200}" for key in ("error", "error_description") if key in self.json]
        return f"HTTP {self.status}" + (f" ({': '.join(details)})" if details else "")


@cache
def resolve_addresses(url: str) -> list[IPv4Address | IPv6Address]:
    try:
        address_info = socket.getaddrinfo(urlsplit(url).hostname or "", None, type=socket.SOCK_STREAM)
    except OSError, ValueError:
        return []
    return [ip_address(socket_address[0]) for *_, socket_address in address_info]


def has_private_address(url: str) -> bool:
    return any(not address.is_global for address in resolve_addresses(url))


class Probe:
    def __init__(self, mcp_url: str) -> None:
        self._allows_private_addresses = has_private_address(mcp_url)
        self._http_client = httpx2.Client(
            timeout=REQUEST_TIMEOUT_SECONDS,
            headers={"Accept-Encoding": "identity", "User-Agent": "gatelatch-doctor"},
        )

    def close(self) -> None:
        self._http_client.close()

    def send_request(self, method: str, url: str, **options: Any) -> ProbeResponse:
        """Send one request and follow no redirect. A transport failure is returned in `error`."""
        # SSRF: the server supplies most URLs, and must not direct requests into the operator's network.
        if not self._allows_private_addresses and has_private_address(url):
            return ProbeResponse(url, error="no response (a public server may not name a private address)")
        deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
        try:
            with self._http_client.stream(method, url, **options) as response:
                head = ProbeResponse(url, response.status_code, response.headers)
                body = bytearray()
                for chunk in () if head.is_event_stream else response.iter_raw():
                    body += chunk
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("")
                    if len(body) > MAX_BODY_BYTES:
                        break
                return ProbeResponse(url, head.status, head.headers, bytes(body))
        except httpx2.TimeoutException:
            return ProbeResponse(url, error=f"no response within {REQUEST_TIMEOUT_SECONDS:g} seconds")
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            return ProbeResponse(url, error=f"no response ({error})")

    def fetch_url(self, url: str, *, stop_prefix: str | None = None) -> ProbeResponse:
        """GET `url` and follow redirects like a browser, except to a URL that starts with `stop_prefix`."""
        response = self.send_request("GET", url)
        for _ in range(MAX_REDIRECTS):
            if not response.redirect_url or (stop_prefix and response.redirect_url.startswith(stop_prefix)):
                break
            response = self.send_request("GET", response.redirect_url)
        return response
