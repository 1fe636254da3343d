"""Item search by text, category and location, in a stable order for keyset pagination."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import TSQUERY

from gatelatch_resource.inventory.repository import InventoryRepository
from gatelatch_resource.inventory.schemas import Json
from gatelatch_resource.inventory.search_index import TermQuery, build_ranked_queries
from gatelatch_resource.inventory.tables import holdings, items
from gatelatch_resource.inventory.text_matching import tokenize_text

# A location filter prefetches item numbers up to this many holdings. Above it, a subquery tests each item.
_MAX_PREFETCHED_HOLDINGS = 2000
_SCAN_WINDOW_ROWS = 4000
_MIN_MATCHES_PER_WINDOW = 20

_fts_table = sa.table("inventory_search", sa.column("rowid"), sa.column("inventory_search"))


@dataclass(frozen=True)
class Filters:
    """The search arguments. Cursors are signed with this class's repr, so a rename invalidates them."""

    query: str
    category: str | None
    location_key: str | None
    include_descendants: bool
    include_archived: bool


class ItemSearch:
    def __init__(self, repository: InventoryRepository, filters: Filters) -> None:
        self.repository, self.filters = repository, filters
        self.category = filters.category and resolve_category(filters.category, repository.list_categories())
        self.location_keys: set[str] | None = None
        if key := filters.location_key:
            repository.get_location(key)  # Raises `not_found`.
            self.location_keys = repository.fetch_subtree_keys(key) if filters.include_descendants else {key}

    def find_items(self, start_rank: int, start_number: int, limit: int) -> list[Json]:
        """Return up to `limit` matches from (`start_rank`, `start_number`) on, each with its `rank`."""
        repository, text = self.repository, self.filters.query.strip()
        start_number = max(start_number, repository.first_number)
        query = self._build_base_query(uses_fts5=bool(text) and repository.is_sqlite)
        if not text:
            if self.category:
                query = query.where(repository.match_partition(items), items.c.category == self.category)
            return [
                row | {"rank": 0} for row in self._fetch_ordered(query, items.c.number, start_number, limit)
            ]
        matches: list[Json] = []
        ranked_queries = build_ranked_queries(repository.partition_id, text, self.category)
        search_rank = self._search_sqlite if repository.is_sqlite else self._search_postgresql
        for rank in range(start_rank, len(ranked_queries)):
            # From rank 1 on, each query matches a superset of the previous one. Excluding rank 0 and the
            # previous rank therefore excludes all better ranks.
            excluded_queries = [ranked_queries[0], ranked_queries[rank - 1]][:rank]
            term_queries = [ranked_queries[rank], *excluded_queries]
            rows = search_rank(query, term_queries, start_number, limit - len(matches))
            matches += [row | {"rank": rank} for row in rows]
            start_number = repository.first_number
        return matches

    def fetch_holdings(self, item_rows: list[Json]) -> dict[int, list[Json]]:
        """Return the holdings that pass the location filter, by item number, sorted by location key."""
        holdings_by_item, keys = self.repository.fetch_holdings(item_rows), self.location_keys
        return {
            number: [row for key, row in holdings_by_item[number].items() if keys is None or key in keys]
            for number in (item["number"] for item in item_rows)
        }

    def _build_base_query(self, *, uses_fts5: bool) -> sa.Select[Any]:
        # FTS5 would repeat the whole search for each rowid in an IN list. `+ 0` hides the list from it.
        number_column = _fts_table.c.rowid + 0 if uses_fts5 else items.c.number
        query = sa.select(items).where(self._build_location_condition(number_column))
        return query if self.filters.include_archived else query.where(~items.c.archived)

    def _fetch_ordered(
        self, query: sa.Select[Any], number_column: sa.ColumnElement[int], start_number: int, limit: int
    ) -> list[Json]:
        if not limit:
            return []
        query = query.where(number_column.between(start_number, self.repository.last_number))
        return self.repository.fetch_rows(query.order_by(number_column).limit(limit))

    def _search_sqlite(
        self, query: sa.Select[Any], term_queries: list[TermQuery], start_number: int, limit: int
    ) -> list[Json]:
        expression = _format_match_expression(term_queries, '"', " OR ", " AND ", " NOT ")
        query = query.join_from(_fts_table, items, items.c.number == _fts_table.c.rowid)
        query = query.where(_fts_table.c.inventory_search.match(expression))
        return self._fetch_ordered(query, _fts_table.c.rowid, start_number, limit)

    def _search_postgresql(
        self, query: sa.Select[Any], term_queries: list[TermQuery], start_number: int, limit: int
    ) -> list[Json]:
        """Scan the primary key in windows while matches are dense, then use the GIN index for the rest.

        A GIN index returns matches unordered, so for a common word an ordered scan fills a page sooner.
        """
        tsquery = sa.cast(_format_match_expression(term_queries, "'", " | ", " & ", " & !"), TSQUERY)
        query = query.where(sa.column("search").bool_op("@@")(tsquery))
        matches: list[Json] = []
        is_dense = len(term_queries) > 1  # Rank 0, the exact match, is always sparse.
        while is_dense:
            end_number = start_number + _SCAN_WINDOW_ROWS
            window_query = query.where(items.c.number < end_number)
            rows = self._fetch_ordered(window_query, items.c.number, start_number, limit - len(matches))
            matches += rows
            start_number, is_dense = end_number, len(rows) >= _MIN_MATCHES_PER_WINDOW
        # `+ 0` keeps the planner from scanning the primary key.
        return matches + self._fetch_ordered(query, items.c.number + 0, start_number, limit - len(matches))

    def _build_location_condition(self, number_column: sa.ColumnElement[int]) -> sa.ColumnElement[bool]:
        repository = self.repository
        if self.location_keys is None:
            return sa.true()
        condition = repository.match_values(holdings.c.location_key, self.location_keys)
        query = repository.build_select(holdings, condition).with_only_columns(holdings.c.item)
        item_numbers = repository.connection.scalars(query.limit(_MAX_PREFETCHED_HOLDINGS + 1)).all()
        if len(item_numbers) <= _MAX_PREFETCHED_HOLDINGS:
            return repository.match_values(number_column, item_numbers)
        # `+ ""` keeps the planner from probing the index once per location.
        condition = repository.match_values(holdings.c.location_key + "", self.location_keys)
        return (
            sa.select(sa.true()).where(holdings.c.item == number_column, condition).limit(1).scalar_subquery()
        )


def resolve_category(category: str, stored_names: list[str]) -> str:
    """Return the stored spelling of `category`, ignoring case and accents, or `category` if there is none."""
    if category in stored_names:
        return category
    return next(
        (name for name in stored_names if tokenize_text(name) == tokenize_text(category) != []), category
    )


def _format_match_expression(
    term_queries: list[TermQuery], quote: str, or_operator: str, and_operator: str, not_operator: str
) -> str:
    """Format "the first query AND NOT the others". Terms are alphanumeric, so they cannot inject syntax."""

    def format_alternatives(terms: list[str]) -> str:
        return f"({or_operator.join(quote + term + quote for term in terms)})"

    return not_operator.join(
        f"({and_operator.join(map(format_alternatives, query))})" for query in term_queries
    )
