"""Errors that end a request without a result. The transport layer writes them to the response."""

from collections.abc import Iterable
from typing import Any

lazy from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS

from gatelatch_shared.errors import RateLimitError
lazy from gatelatch_shared.serving.asgi import Header


class HttpError(Exception):
    """An HTTP error with an OAuth error body. `error` is also the audit record's reason."""

    def __init__(self, status: int, error: str, description: str, headers: Iterable[Header] = ()) -> None:
        self.status, self.error, self.description, self.headers = status, error, description, headers


class TooManyRequestsError(HttpError):
    def __init__(self, subject: str, retry_after_seconds: float) -> None:
        error = RateLimitError(subject, retry_after_seconds)
        super().__init__(429, "rate_limited", str(error), [(b"retry-after", b"%d" % error.retry_after)])


class JsonRpcError(HttpError):
    """`status` defaults to the HTTP status that MCP assigns to `code`."""

    def __init__(self, code: int, message: str, data: Any = None, status: int | None = None) -> None:
        super().__init__(status or ERROR_CODE_HTTP_STATUS.get(code, 200), f"jsonrpc {code}", message)
        self.code, self.data = code, data


class UnavailableError(Exception):
    """A dependency is unavailable. It becomes 503 and never 401, so that clients keep their tokens."""

    def to_http_error(self) -> HttpError:
        return HttpError(503, "temporarily_unavailable", str(self), [(b"retry-after", b"2")])
