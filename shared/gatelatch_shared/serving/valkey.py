"""Cluster-wide rate limits in Valkey, with the same algorithm (GCRA) as each node's own."""

import logging
import time
from datetime import timedelta
from functools import lru_cache
from typing import Any

import throttled
from throttled import asyncio as throttled_async
from throttled.exceptions import StoreUnavailableError

from gatelatch_shared.identifiers import hash_secret
from gatelatch_shared.serving.metrics import metrics

log = logging.getLogger(__name__)

_STORE_OPTIONS = {
    "SOCKET_TIMEOUT": 0.5,
    "SOCKET_CONNECT_TIMEOUT": 0.5,
    "CONNECTION_POOL_KWARGS": {"max_connections": 1000},
}
_RETRY_INTERVAL_SECONDS = 2
_QUOTA_PERIOD = timedelta(days=1)


class ValkeyRateLimiter:
    """See `RateLimiter`. While Valkey is unreachable the result is 0, and only the node's limit applies."""

    def __init__(self, url: str) -> None:
        self._url, self._retry_at = url, 0.0
        self._get_throttle = lru_cache(256)(self._create_throttle)

    def consume_tokens(self, key: str, rate: float, burst: float, cost: int) -> float:
        if not self._acquire_attempt():
            return 0
        throttle, key_hash = self._get_throttle(throttled, rate, burst), hash_secret(key)
        try:
            if cost:
                return self._record_success(throttle.limit(key_hash, int(cost)).state.retry_after)
            return self._record_success(max(0, throttle.peek(key_hash).reset_after - (burst - 1) / rate))
        except StoreUnavailableError as error:
            return self._record_failure(error)

    async def consume_tokens_async(self, key: str, rate: float, burst: float) -> float:
        if not self._acquire_attempt():
            return 0
        try:
            result = await self._get_throttle(throttled_async, rate, burst).limit(hash_secret(key))
            return self._record_success(result.state.retry_after)
        except StoreUnavailableError as error:
            return self._record_failure(error)

    def _create_throttle(self, library: Any, rate: float, burst: float) -> Any:
        limit = max(1, round(rate * _QUOTA_PERIOD.total_seconds()))
        quota = library.per_duration(_QUOTA_PERIOD, limit, int(burst))
        store = library.RedisStore(self._url, _STORE_OPTIONS)
        return library.Throttled(using="gcra", quota=quota, store=store, key_prefix="gatelatch")

    def _acquire_attempt(self) -> bool:
        """A circuit breaker: after a failure, one request per `_RETRY_INTERVAL_SECONDS` tries Valkey."""
        if self._retry_at:
            if (now := time.monotonic()) < self._retry_at:
                return False
            self._retry_at = now + _RETRY_INTERVAL_SECONDS
        return True

    def _record_success(self, retry_after: float) -> float:
        if self._retry_at:
            self._retry_at = 0
            log.info("Valkey is back, and rate limits are shared again.")
        return retry_after

    def _record_failure(self, error: Exception) -> float:
        if not self._retry_at:
            log.warning("Valkey is unreachable, so rate limits are per node: %s", error.__cause__ or error)
            metrics.count_valkey_failure()
        self._retry_at = time.monotonic() + _RETRY_INTERVAL_SECONDS
        return 0
