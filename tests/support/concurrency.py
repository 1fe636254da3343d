"""Polling and concurrent execution."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor


def wait_until(predicate, timeout_seconds=10):
    """Poll `predicate` and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"predicate returned {value!r} after {timeout_seconds} s"
        time.sleep(0.05)
    return value


def run_concurrently(thread_count, function):
    """Call `function` from `thread_count` threads that start at a barrier, and return the results."""
    barrier = threading.Barrier(thread_count)

    def call_after_barrier(_):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(call_after_barrier, range(thread_count)))
