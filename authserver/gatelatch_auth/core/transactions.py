"""Transaction boundaries. A request, command or cleanup job has one transaction, which no service commits.

A write that must survive the rollback of that transaction uses one of two kinds of named transaction:

- `begin_separate_transaction` commits immediately. It must precede the caller's first write, because a second
  connection would wait for the caller's own locks: on SQLite, for the whole database.
- `defer_transaction` commits after the request's transaction has ended, and before the response is sent.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from flask import current_app, g

from gatelatch_auth.core.database import db

log = logging.getLogger(__name__)


@contextmanager
def begin_separate_transaction(name: str) -> Iterator[None]:
    """Bind `db.session` to a new session for the block, and commit it if the block succeeds.

    The block has its own `g`, and must not use the request or the caller's ORM objects.
    """
    if _has_executed_writes():
        raise RuntimeError(f"The transaction {name!r} must begin before the caller's first write.")
    _end_read_transaction()
    with current_app.app_context():
        yield
        db.session.commit()


def defer_transaction(name: str, write: Callable[[], object]) -> None:
    """Call `write` in its own transaction, whether the request commits or rolls back.

    `write` runs in a new session, so it must refer to rows by ID. Only a request can defer a transaction:
    commands and cleanup jobs do not call `end_transaction`.
    """
    g.setdefault("deferred_transactions", []).append((name, write))


def end_transaction(*, commit: bool) -> None:
    """Commit or roll back the request's transaction, then run the deferred transactions in order."""
    if commit:
        db.session.commit()
    db.session.remove()
    while deferred_transactions := g.get("deferred_transactions"):
        name, write = deferred_transactions.pop(0)
        log.debug("Running the deferred transaction %r", name)
        write()
        db.session.commit()


def release_idle_connection() -> None:
    """Return the session's connection to the pool before a slow operation, unless it has pending writes."""
    if not _has_executed_writes():
        _end_read_transaction()


def _end_read_transaction() -> None:
    if not (db.session.new or db.session.dirty or db.session.deleted):
        db.session.rollback()


def _has_executed_writes() -> bool:
    if not db.session().in_transaction():
        return False
    connection = db.session.connection()
    if connection.dialect.name == "sqlite":  # The driver sends BEGIN only before the first write.
        return bool(connection.connection.in_transaction)
    return connection.scalar(sa.select(sa.func.txid_current_if_assigned())) is not None
