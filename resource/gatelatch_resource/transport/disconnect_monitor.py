"""Keep-alive pings for long calls, and their cancellation when the client disconnects."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from gatelatch_resource.core.call import Call
from gatelatch_resource.transport.http_request import McpHttpRequest

_WATCH_DELAY_SECONDS = 0.5
_PING_INTERVAL_SECONDS = 15


@dataclass(slots=True, eq=False)
class _RunningCall:
    request: McpHttpRequest
    call: Call
    task: asyncio.Task[Any]
    watcher: asyncio.Task[None] | None = None
    is_abandoned: bool = False


class DisconnectMonitor:
    """One shared timer starts the watcher tasks, so that a fast call pays for none."""

    def __init__(self) -> None:
        self._unwatched_calls: set[_RunningCall] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def monitor_call[T](self, request: McpHttpRequest, call: Call, operation: Awaitable[T]) -> T | None:
        """Await `operation`. Return None if it was cancelled because the client disconnected."""
        task = asyncio.current_task()
        assert task
        self._unwatched_calls.add(running_call := _RunningCall(request, call, task))
        self._timer = self._timer or task.get_loop().call_later(_WATCH_DELAY_SECONDS, self._start_watchers)
        try:
            return await operation
        except asyncio.CancelledError:
            if not running_call.is_abandoned:
                raise
            task.uncancel()
            return None
        finally:
            self._unwatched_calls.discard(running_call)
            if running_call.watcher:
                running_call.watcher.cancel()

    def _start_watchers(self) -> None:
        for running_call in self._unwatched_calls:
            running_call.watcher = asyncio.create_task(_watch_connection(running_call))
        self._unwatched_calls, self._timer = set(), None


async def _watch_connection(running_call: _RunningCall) -> None:
    """Send pings so that proxies keep the connection open, until the client disconnects."""
    while True:
        try:
            async with asyncio.timeout(_PING_INTERVAL_SECONDS):
                await running_call.request.receive()  # After the body, the only event is a disconnect.
            break
        except TimeoutError:
            await running_call.request.send_ping()
    if running_call.call.is_cancellable:
        running_call.is_abandoned = True
        running_call.task.cancel()
