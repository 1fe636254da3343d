"""A database cache of fetched documents, shared by all workers, with stale-if-error semantics."""

import logging
import time
from collections.abc import Callable

import sqlalchemy as sa

from gatelatch_auth.core.database import db, execute_statement
from gatelatch_auth.core.transactions import begin_separate_transaction, release_idle_connection
from gatelatch_auth.domain.clients.models import CachedDocument, Client
from gatelatch_auth.oauth.rate_limits import limit_anonymous_requests
from gatelatch_auth.oauth.safe_http import DocumentGoneError, fetch_document
from gatelatch_shared.database import build_insert
from gatelatch_shared.errors import UserError

log = logging.getLogger(__name__)
_RETRY_SECONDS = 60
_MAX_UNUSED_DOCUMENTS = 1000
_DOCUMENT_QUERY = sa.select(
    CachedDocument.body, CachedDocument.expires_at, CachedDocument.refetch_at.label("refetch_at")
).where(CachedDocument.url == sa.bindparam("url"))


def fetch_cached_document[T](
    url: str,
    parse: Callable[[bytes], T],
    *,
    max_stale_seconds: float,
    fallback: bytes | None = None,
    force_refresh: bool = False,
    trusted: bool = False,
) -> T:
    """Return `parse(body)` for the document at `url`. Only a body that `parse` accepts is cached.

    If the fetch fails, use an entry that expired at most `max_stale_seconds` ago, or else `fallback`.
    `force_refresh` fetches even if the entry is fresh. The cache is written in a separate transaction,
    so call this before the first write.
    """
    now, entry = time.time(), execute_statement(_DOCUMENT_QUERY, {"url": url}).first()
    usable_entry = entry if entry and entry.expires_at + max_stale_seconds > now else None
    is_fetch_due = force_refresh or not entry or entry.refetch_at <= now
    if not is_fetch_due and (body := usable_entry.body if usable_entry else fallback):
        return parse(body)
    release_idle_connection()  # A slow remote host must not hold a pooled connection.
    try:
        limit_anonymous_requests("fetches")
        fetched = fetch_document(url, trusted=trusted)
        parsed_document = parse(fetched.body)
    except UserError as error:
        if isinstance(error, DocumentGoneError) and usable_entry:
            usable_entry = None
            _store_document(url, b"", expires_at=0, refetch_at=0)
        if not (body := usable_entry.body if usable_entry else fallback):
            raise
        log.info("Using a stale or built-in copy of %s: %s", url, error)
        _store_document(
            url,
            body,
            expires_at=usable_entry.expires_at if usable_entry else 0,
            refetch_at=now + _RETRY_SECONDS,
        )
        return parse(body)
    expires_at = now + fetched.lifetime_seconds
    _store_document(url, fetched.body, expires_at=expires_at, refetch_at=expires_at)
    return parsed_document


def _store_document(url: str, body: bytes, *, expires_at: float, refetch_at: float) -> None:
    values = {"body": body, "expires_at": expires_at, "refetch_at": refetch_at, "stored_at": time.time()}
    upsert = build_insert(db.engine, CachedDocument).values(url=url, **values)
    has_used_client = sa.exists().where(Client.id == CachedDocument.url, Client.used)
    excess_urls = (
        sa.select(CachedDocument.url)
        .where(~has_used_client)
        .order_by(CachedDocument.stored_at.desc())
        .offset(_MAX_UNUSED_DOCUMENTS)
    )
    with begin_separate_transaction("document cache"):
        execute_statement(upsert.on_conflict_do_update(index_elements=[CachedDocument.url], set_=values))
        execute_statement(
            sa.delete(CachedDocument).where(CachedDocument.url.in_(excess_urls.correlate(None)))
        )
