"""Token bucket rate limits, shared by all workers."""

from gatelatch_auth.core.app_context import get_app_context
from gatelatch_shared.errors import RateLimitError


def enforce_rate_limit(limit_name: str, key: str, *, per_minute: float, burst: float, cost: int = 1) -> None:
    """Consume `cost` tokens, or raise RateLimitError if the bucket is empty. A `cost` of 0 only checks."""
    rate_limiter = get_app_context().rate_limiter
    if retry_after := rate_limiter.consume_tokens(f"{limit_name} {key}", per_minute / 60, burst, cost):
        raise RateLimitError(limit_name, retry_after)
