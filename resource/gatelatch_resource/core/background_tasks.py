"""Background tasks and periodic jobs whose lifetime is an `async with` block."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import sqlalchemy as sa

from gatelatch_resource.core.errors import UnavailableError
from gatelatch_shared.errors import UserError

log = logging.getLogger(__name__)

# More than one, because the two servers start concurrently.
_FAILURES_BEFORE_WARNING = 8


@asynccontextmanager
async def open_task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Yield a `TaskGroup` that cancels its tasks on exit, and does not wrap the block's exception.

    Its tasks must handle their own exceptions: an unhandled one cancels the block.
    """
    try:
        async with asyncio.TaskGroup() as task_group:
            yield task_group
            task_group.cancel()
    except ExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        raise group.exceptions[0] from group.exceptions[0].__cause__


async def run_periodically(job: Callable[[], Awaitable[None]], interval_seconds: float) -> None:
    """Run `job` until cancelled, whatever it raises. A persistent outage is logged once."""
    failure_count = 0
    while True:
        await asyncio.sleep(interval_seconds)
        try:
            await job()
            failure_count = 0
        except (UnavailableError, UserError, sa.exc.SQLAlchemyError) as error:
            failure_count += 1
            if failure_count == _FAILURES_BEFORE_WARNING:
                log.warning("%s", getattr(error, "orig", error))
        except Exception:
            log.exception("A periodic job failed")
