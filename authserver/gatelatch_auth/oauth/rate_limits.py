"""The per-IP rate limit of unauthenticated requests that store or fetch data."""

from flask import request

from gatelatch_auth.core.app_context import get_app_context
from gatelatch_auth.core.rate_limits import enforce_rate_limit


def limit_anonymous_requests(limit_name: str) -> None:
    requests_per_minute = get_app_context().settings.clients.registrations_per_minute
    enforce_rate_limit(
        limit_name, str(request.remote_addr), per_minute=requests_per_minute, burst=requests_per_minute
    )
