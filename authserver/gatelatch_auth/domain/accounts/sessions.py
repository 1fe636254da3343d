"""Queries and deletes browser sessions."""

import time

import sqlalchemy as sa

from gatelatch_auth.core.database import db, execute_statement
from gatelatch_auth.domain.accounts.models import BrowserSession, User


def prune_sessions() -> None:
    execute_statement(sa.delete(BrowserSession).where(BrowserSession.expires_at < time.time()))


def list_sessions(user: User) -> list[BrowserSession]:
    query = sa.select(BrowserSession).where(
        BrowserSession.user_id == user.id, BrowserSession.expires_at > time.time()
    )
    return list(db.session.scalars(query.order_by(BrowserSession.created_at.desc())))


def delete_sessions(user: User, *conditions: sa.ColumnElement[bool]) -> int:
    """Delete the user's sessions that match `conditions`, and return their number."""
    return execute_statement(
        sa.delete(BrowserSession).where(BrowserSession.user_id == user.id, *conditions)
    ).rowcount
