"""The `[operations]` table."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr
lazy from redis.connection import parse_url

from gatelatch_shared.settings.base import Section


def _validate_valkey_url(url: SecretStr) -> SecretStr:
    try:
        parse_url(url.get_secret_value())  # type: ignore[no-untyped-call]
    except ValueError:
        raise ValueError("must be a URL such as redis://HOST:6379, or rediss:// for TLS") from None
    return url


class Operations(Section):
    """Logging, metrics, shared rate limits and graceful shutdown."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """Minimum log level. `debug` adds exception messages, which may contain tool arguments."""
    log_format: Literal["json", "text"] | None = None
    """The default is `text` on a terminal and `json` otherwise."""
    log_requests: Literal["errors", "refusals", "all"] = "errors"
    """Which requests the access log includes: `errors` is 5xx, and `refusals` is 4xx and 5xx."""
    metrics_token: SecretStr | None = Field(None, min_length=16)
    """Enables the Prometheus endpoint `/metrics`, which requires this bearer token."""
    valkey_url: Annotated[SecretStr, AfterValidator(_validate_valkey_url)] | None = None
    """A `redis://` or `rediss://` URL of the Valkey or Redis server through which nodes share rate limits."""
    drain_seconds: float = Field(0, ge=0, le=60)
    """How long a stopping server fails its health checks while still serving, for load balancer draining."""
