"""Log formatting: request IDs, JSON or text output, and secret redaction."""

import logging
import re
import sys
import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import override

import orjson

from gatelatch_shared.settings.operations import Operations
from gatelatch_shared.text import escape_unprintable

# Defense in depth, for what libraries and users' Python tools log.
_SECRET_PATTERN = re.compile(
    r"\bgl[a-z]_[\w.-]{20,}"  # keys and refresh tokens
    r"|\beyJ[\w-]+\.[\w.-]*"  # JWTs
    r"|\b[0-9a-f]{64}\b"  # other random secrets
    r"|(?<=://)[^/@\s]*:[^/\s]*(?=@)"  # a URL's password
    r"|(?<=\n)(?:DETAIL|CONTEXT):.*"  # where PostgreSQL quotes a row
)
# Below WARNING these quote URLs and message bodies.
_VERBOSE_LOGGERS = ("alembic", "authlib", "httpcore2", "httpx", "httpx2", "mcp", "sqlalchemy", "urllib3")


@dataclass(slots=True)
class RequestInfo:
    id: str
    route: str = "other"
    """An endpoint's or a resource's name. Never the path, which may hold a token."""


current_request: ContextVar[RequestInfo | None] = ContextVar("request", default=None)


def set_route_name(route: str) -> None:
    if request_info := current_request.get():
        request_info.route = route


def configure_logging(server: str, settings: Operations) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(server, settings))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    for name in _VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)


class _Formatter(logging.Formatter):
    def __init__(self, server: str, settings: Operations) -> None:
        super().__init__()
        self._server, self._is_debug = server, settings.log_level == "debug"
        self._is_text_format = settings.log_format == "text" or (
            not settings.log_format and sys.stderr.isatty()
        )

    @override
    def format(self, record: logging.LogRecord) -> str:
        request_info, error = current_request.get(), record.exc_info and record.exc_info[1]
        base_fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "server": self._server,
            "message": _redact_secrets(record.getMessage()),
        }
        fields = getattr(record, "fields", {}) | ({"request_id": request_info.id} if request_info else {})
        stack = ""
        if error:  # During a request, an exception's message may quote the caller's input.
            stack = (
                _format_traceback_without_messages(error)
                if request_info and not self._is_debug
                else "".join(traceback.format_exception(error))
            )
        if self._is_text_format:
            line = " ".join([*base_fields.values(), *(f"{name}={value}" for name, value in fields.items())])
            return f"{escape_unprintable(line)}\n{_redact_secrets(stack)}".rstrip()
        fields |= {"logger": record.name, "pid": record.process}
        return orjson.dumps(
            base_fields | fields | ({"exception": _redact_secrets(stack)} if stack else {})
        ).decode()


def _redact_secrets(text: str) -> str:
    return _SECRET_PATTERN.sub("[hidden]", text.encode(errors="replace").decode())


def _format_traceback_without_messages(error: BaseException) -> str:
    """Format the frames and type of `error` and of its causes."""
    parts, exception = list[str](), traceback.TracebackException.from_exception(error)
    while True:
        parts[:0] = [
            "Traceback (most recent call last):\n",
            *exception.stack.format(),
            f"{exception.exc_type_str}\n",
        ]
        if not (
            cause := exception.__cause__
            or exception.__context__
            or next(iter(exception.exceptions or ()), None)
        ):
            return "".join(parts) + 'Set operations.log_level = "debug" to see its text.'
        exception = cause
