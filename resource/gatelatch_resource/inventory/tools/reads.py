"""The tools that search and list the inventory."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import Field

from gatelatch_resource.inventory.attributes import (
    BOOK_EXAMPLE,
    BOOK_IMPLIED_FIELDS,
    flatten_attributes,
    is_book,
)
from gatelatch_resource.inventory.repository import InventoryRepository, open_repository
from gatelatch_resource.inventory.schemas import Cursor, Json, Key, Limit, format_decimal
from gatelatch_resource.inventory.search import Filters, ItemSearch, resolve_category
from gatelatch_resource.inventory.serializers import (
    build_page,
    format_location_path,
    serialize_item,
    serialize_item_fields,
    serialize_item_with_holdings,
    serialize_location,
    serialize_observation,
    serialize_relation,
)
from gatelatch_resource.inventory.tables import items, locations, relations
from gatelatch_resource.inventory.text_matching import FuzzyNameIndex, stem_word, tokenize_text
from gatelatch_resource.toolkit import read_cursor

_MAX_UNPAGINATED_ROWS = 500  # For a list that has no cursor of its own.
_MAX_PROFILED_ATTRIBUTES = 50

SearchQuery = Annotated[
    str,
    Field(max_length=300, description="Words in any order, a key or a barcode. Empty matches everything."),
]
CategoryFilter = Annotated[Key | None, Field(description="Only items of this category.")]
LocationFilter = Annotated[Key | None, Field(description="Only what is at this location.")]
IncludeDescendants = Annotated[bool, Field(description="Also look inside the locations within location_key.")]
IncludeArchived = Annotated[bool, Field(description="Also show archived items.")]


def find_inventory(
    query: SearchQuery,
    category: CategoryFilter = None,
    location_key: LocationFilter = None,
    include_descendants: IncludeDescendants = True,
    include_archived: IncludeArchived = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Json:
    """Find where things are and how many there are. Searches names, aliases, keys, barcodes, categories and
    attributes, whatever the case or accents, best match first. Gives one row for each location where an item
    is kept; an item that is kept nowhere has a null location_key."""
    filters = Filters(query, category, location_key, include_descendants, include_archived)
    start_position: list[Any] = read_cursor(cursor, ("find", filters)) if cursor else [0, 0, ""]
    with open_repository() as repository:
        search = ItemSearch(repository, filters)
        # One extra item detects a next page. Another covers a first item with no rows left after the cursor.
        item_rows = search.find_items(start_position[0], start_position[1], limit + 2)
        rows = (
            (position, row)
            for position, row in _build_search_rows(search, item_rows)
            if position >= start_position
        )
        return _add_no_match_message(build_page(rows, limit, ("find", filters)), search)


def get_inventory_snapshot(
    query: SearchQuery = "",
    category: CategoryFilter = None,
    location_key: LocationFilter = None,
    include_descendants: IncludeDescendants = True,
    include_archived: IncludeArchived = False,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Json:
    """See how the inventory, or one part of it, is laid out: locations, their relations, a page of items,
    and those items' holdings. truncated_collections names each list that has more. Follow next_cursor for
    items and holdings; for more locations, raise limit or narrow by location_key."""
    filters = Filters(query, category, location_key, include_descendants, include_archived)
    start_rank, start_number = read_cursor(cursor, ("snapshot", filters)) if cursor else [0, 0]
    with open_repository() as repository:
        search = ItemSearch(repository, filters)
        item_rows = search.find_items(start_rank, start_number, limit + 1)
        holdings_by_item = search.fetch_holdings(item_rows)
        rows = (
            (
                [item["rank"], item["number"]],
                serialize_item_with_holdings(
                    repository, item, holdings_by_item[item["number"]][:_MAX_UNPAGINATED_ROWS]
                ),
            )
            for item in item_rows
        )
        page = build_page(rows, limit, ("snapshot", filters))
        holdings = [*row["holdings"] for row in page["items"]]
        used_keys = {holding["location_key"] for holding in holdings}
        location_tree, has_more_locations = _fetch_snapshot_locations(search, used_keys, max(limit, 100))
        relation_rows = _fetch_relations(repository, location_tree)
        is_truncated = {
            "items": page["truncated"],
            "holdings": any(
                len(holdings_by_item[item["number"]]) > _MAX_UNPAGINATED_ROWS
                for item in item_rows[: page["count"]]
            ),
            "locations": has_more_locations,
            "location_relations": len(relation_rows) > _MAX_UNPAGINATED_ROWS,
        }
        return _add_no_match_message(page, search) | {
            "items": [row["item"] for row in page["items"]],
            "holdings": holdings,
            "locations": [
                serialize_location(repository, location_tree[key]) for key in sorted(location_tree)
            ],
            "location_relations": [
                serialize_relation(repository, row) for row in relation_rows[:_MAX_UNPAGINATED_ROWS]
            ],
            "truncated_collections": [name for name in is_truncated if is_truncated[name]],
        }


def get_inventory_status(limit: Limit = 100, cursor: Cursor = None) -> Json:
    """List the items whose total is below their minimum_quantity, and by how much."""
    start_number = read_cursor(cursor, "status") if cursor else 0
    with open_repository() as repository:
        query = repository.build_select(items, items.c.short, items.c.number >= start_number)
        item_rows = repository.fetch_rows(query.order_by(items.c.number).limit(limit + 1))
        holdings_by_item = repository.fetch_holdings(item_rows)
        rows = (
            (item["number"], _serialize_shortage(repository, item, holdings_by_item[item["number"]]))
            for item in item_rows
        )
        return build_page(rows, limit, "status")


def get_attribute_profile(category: Key) -> Json:
    """See which attributes and units a category's newest items use, so that you describe the next one the
    same way. For "books" it also gives the book schema."""
    with open_repository() as repository:
        stored_names = repository.list_categories()
        name = resolve_category(category, stored_names)
        query = repository.build_select(items, items.c.category == name, ~items.c.archived)
        sample = repository.fetch_rows(query.order_by(items.c.number.desc()).limit(_MAX_UNPAGINATED_ROWS))
    values_by_path = defaultdict[str, list[Any]](list)
    for item in sample:
        for path, value in flatten_attributes(item["attributes"]):
            values_by_path[path].append(value)
    paths_by_frequency = sorted(values_by_path, key=lambda path: -len(values_by_path[path]))
    profile: Json = {
        "category": name,
        "items_sampled": len(sample),
        "units": dict(Counter(item["unit"] for item in sample if item["unit"])),
        "attributes": [
            {"path": path, "items": len(values_by_path[path]), "example": values_by_path[path][0]}
            for path in paths_by_frequency[:_MAX_PROFILED_ATTRIBUTES]
        ],
    }
    if "book" in map(stem_word, tokenize_text(name)) or any(map(is_book, sample)):
        profile["book_schema"] = {"attributes": BOOK_EXAMPLE, "implies": BOOK_IMPLIED_FIELDS}
    if name not in stored_names:
        profile["message"] = _format_unknown_category(name, stored_names)
    return profile


def _serialize_shortage(repository: InventoryRepository, item: Json, holdings: dict[str, Json]) -> Json:
    """Serialize an item below its minimum. The freshness of its total is that of its oldest holding."""
    oldest_row = min(holdings.values(), key=lambda holding: holding["observed_on"], default=item)
    shortfall = format_decimal(Decimal(item["minimum_quantity"]) - Decimal(item["total"]))
    shortage = {"shortfall": shortfall, "location_keys": list(holdings)}
    return serialize_item(repository, item) | shortage | serialize_observation(repository, oldest_row)


def _fetch_snapshot_locations(
    search: ItemSearch, used_keys: set[str], limit: int
) -> tuple[dict[str, Json], bool]:
    """Return the locations with `used_keys` and their ancestors, and whether the list is truncated.

    Without a query or a category filter, up to `limit` locations are included even if they are empty.
    """
    repository, rows = search.repository, []
    if not search.filters.query.strip() and not search.category:
        query = repository.build_select(locations)
        if search.location_keys is not None:
            query = query.where(repository.match_values(locations.c.key, search.location_keys))
        rows = repository.fetch_rows(query.order_by(locations.c.key).limit(limit + 1))
    preloaded = {row["key"]: row for row in rows[:limit]}
    return repository.fetch_location_tree(used_keys, preloaded), len(rows) > limit


def _fetch_relations(repository: InventoryRepository, location_tree: dict[str, Json]) -> list[Json]:
    """Return the relations from or to these locations, with one extra row to detect truncation."""
    key_columns = (relations.c.from_location_key, relations.c.to_location_key)
    condition = sa.or_(*(repository.match_values(column, location_tree) for column in key_columns))
    query = repository.build_select(relations, condition).order_by(*relations.primary_key)
    return repository.fetch_rows(query.limit(_MAX_UNPAGINATED_ROWS + 1))


def _format_unknown_category(name: str, stored_names: list[str]) -> str:
    similar_name = FuzzyNameIndex(stored_names).find_similar(name)
    return f"There is no category {name!r}." + (f" Did you mean {similar_name!r}?" if similar_name else "")


def _build_search_rows(search: ItemSearch, item_rows: list[Json]) -> Iterator[tuple[Any, Json]]:
    """Yield a (cursor position, row) pair for each holding, and one for each item that has no holding."""
    repository, holdings_by_item = search.repository, search.fetch_holdings(item_rows)
    location_tree = repository.fetch_location_tree(
        {holding["location_key"] for holdings in holdings_by_item.values() for holding in holdings}
    )
    for item in item_rows:
        item_fields = serialize_item_fields(item) | {"total_quantity": item["total"]}
        for holding in holdings_by_item[item["number"]] or [item | {"location_key": None, "quantity": "0"}]:
            key = holding["location_key"]
            holding_fields = {
                "location_key": key,
                "location": key and format_location_path(key, location_tree),
                "quantity": holding["quantity"],
            }
            row = item_fields | holding_fields | serialize_observation(repository, holding)
            yield [item["rank"], item["number"], key or ""], row


def _add_no_match_message(page: Json, search: ItemSearch) -> Json:
    if page["count"]:
        return page
    message = "Nothing matches. Every word must match, so try fewer, or drop a filter."
    if search.category and search.category not in (stored_names := search.repository.list_categories()):
        message = _format_unknown_category(search.category, stored_names)
    return page | {"message": message}
