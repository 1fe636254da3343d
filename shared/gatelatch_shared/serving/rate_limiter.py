"""Token-bucket rate limits (GCRA) that all workers of one server share.

Rate-limit libraries share state between processes only through a server or a database, which would cost
more than the rest of a call. A cluster-wide limit is checked in shared memory first, and then in Valkey.
"""

from pydantic import SecretStr

from gatelatch_shared.serving.shared_table import SharedTable
lazy from gatelatch_shared.serving.valkey import ValkeyRateLimiter


class RateLimiter:
    """Create it before the workers fork.

    Each method takes `cost` tokens from the bucket `key`, which holds `burst` tokens and gains `rate` per
    second. It returns 0 if the bucket had a token, and otherwise the seconds until it has one.
    """

    def __init__(self, valkey_url: SecretStr | None = None) -> None:
        self._table = SharedTable()
        self._valkey = ValkeyRateLimiter(valkey_url.get_secret_value()) if valkey_url else None

    def consume_tokens(self, key: str, rate: float, burst: float, cost: int = 1) -> float:
        """Use a bucket that all nodes share."""
        retry_after = self.consume_local_tokens(key, rate, burst, cost)
        if retry_after or not self._valkey:
            return retry_after
        return self._valkey.consume_tokens(key, rate, burst, cost)

    async def consume_tokens_async(self, key: str, rate: float, burst: float) -> float:
        """Use a bucket that all nodes share, without blocking the event loop."""
        retry_after = self.consume_local_tokens(key, rate, burst)
        if retry_after or not self._valkey:
            return retry_after
        return await self._valkey.consume_tokens_async(key, rate, burst)

    def consume_local_tokens(self, key: str, rate: float, burst: float, cost: int = 1) -> float:
        """Use a bucket of this node."""

        def advance_bucket(full_at: float, now: float) -> tuple[float, float, float]:
            full_at = max(full_at, now)
            retry_after = full_at - now - (burst - 1) / rate
            if retry_after > 1e-6:
                return full_at, full_at, retry_after
            return full_at + cost / rate, full_at + cost / rate, 0.0

        return self._table.update_entry(key, advance_bucket)
