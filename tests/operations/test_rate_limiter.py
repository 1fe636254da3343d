"""The shared-memory rate limiter."""

import os
import signal

import pytest

from gatelatch_shared.serving.rate_limiter import RateLimiter
from gatelatch_shared.serving.shared_table import SharedTable


# The child only takes the table's locks, which no other thread of this process uses.
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_shared_table_survives_a_worker_killed_while_holding_its_lock():
    table = SharedTable()
    if not (child_pid := os.fork()):
        table.update_entry("counter", lambda value, now: (value + 5, now + 60, None))
        table.update_entry("counter", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    os.waitpid(child_pid, 0)
    assert table.update_entry("counter", lambda value, now: (value, now + 60, value)) == 5


def test_rate_limiter_admits_exactly_its_burst():
    limiter = RateLimiter()
    retry_delays = [limiter.consume_local_tokens("caller", 0.001, 200) for _ in range(201)]
    assert [delay > 0 for delay in retry_delays] == [False] * 200 + [True]
