"""Durations, and the UTC dates of Unix timestamps."""

import time
from functools import lru_cache

DAY_SECONDS = 86_400


def format_month(timestamp: float) -> str:
    """Return `YYYY-MM`, which identifies a quota period."""
    return format_day(timestamp)[:7]


def format_day(timestamp: float) -> str:
    """Return `YYYY-MM-DD`."""
    return _format_epoch_day(timestamp // DAY_SECONDS)


@lru_cache(8)
def _format_epoch_day(epoch_day: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(epoch_day * DAY_SECONDS))
