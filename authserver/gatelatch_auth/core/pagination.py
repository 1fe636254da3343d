"""Keyset pagination, whose cost does not grow with the page number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import InstrumentedAttribute

from gatelatch_auth.core.database import db
from gatelatch_shared.errors import UserError

PAGE_SIZE = 50


@dataclass(frozen=True)
class Page[T]:
    items: Sequence[T]
    next: str | None
    """The cursor of the next page, if there is one."""


def fetch_page[T](
    query: sa.Select[T],
    timestamp_column: InstrumentedAttribute[float],
    cursor: str | None,
    page_size: int = PAGE_SIZE,
) -> Page[T]:
    """Return the rows after `cursor`, in descending order of `timestamp_column`."""
    page_query = order_newest_first(query, timestamp_column, cursor).limit(page_size + 1)
    rows = db.session.scalars(page_query).all()
    next_cursor = build_cursor(rows[page_size - 1], timestamp_column) if len(rows) > page_size else None
    return Page(rows[:page_size], next_cursor)


def order_newest_first[T](
    query: sa.Select[T], timestamp_column: InstrumentedAttribute[float], cursor: str | None
) -> sa.Select[T]:
    return (
        apply_cursor(query, timestamp_column, cursor)
        .order_by(None)
        .order_by(timestamp_column.desc(), timestamp_column.parent.entity.id.desc())
    )


def build_cursor(item: Any, timestamp_column: InstrumentedAttribute[float]) -> str:
    return f"{getattr(item, timestamp_column.key)!r}_{item.id}"


def apply_cursor[T](
    query: sa.Select[T], timestamp_column: InstrumentedAttribute[float], cursor: str | None
) -> sa.Select[T]:
    """`cursor` is `TIMESTAMP_ID`. Without an ID, it skips every row that has that timestamp."""
    if not cursor:
        return query
    timestamp_text, _, last_id = cursor.partition("_")
    try:
        timestamp = float(timestamp_text)
    except ValueError:
        raise UserError(
            f"The cursor {cursor[:60]!r} is not valid. Start again from the first page."
        ) from None
    id_column = timestamp_column.parent.entity.id
    return query.where(timestamp_column <= timestamp, (timestamp_column < timestamp) | (id_column < last_id))


def match_search_query(search_query: str, *columns: InstrumentedAttribute[Any]) -> sa.ColumnElement[bool]:
    """Return a case-insensitive substring condition on `columns`. `%` and `_` are not wildcards."""
    if not (search_query := search_query.strip()[:254]):
        return sa.true()
    return sa.or_(*(column.icontains(search_query, autoescape=True) for column in columns))
