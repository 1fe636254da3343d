"""The tools that change the inventory.

No handler reads `idempotency_key`: declaring that parameter is what makes Gatelatch replay a retry.
"""

from typing import Annotated

import sqlalchemy as sa
from pydantic import Field

from gatelatch_resource.inventory import tables
from gatelatch_resource.inventory.items import ItemWriter, open_item_writer
from gatelatch_resource.inventory.locations import upsert_locations, upsert_relations
from gatelatch_resource.inventory.schemas import (
    Count,
    Holding,
    IdempotencyKey,
    Item,
    ItemChange,
    ItemId,
    Json,
    Key,
    Location,
    LocationRelation,
    Provenance,
    Quantity,
    Stock,
    Verification,
)
from gatelatch_resource.inventory.serializers import serialize_item_with_holdings, serialize_location
from gatelatch_resource.inventory.unit_of_work import open_unit_of_work
from gatelatch_resource.inventory.validation import build_input_error, dump_within_limits, reject_duplicates

_MAX_UNCHECKED_HOLDINGS = 100

AllowSimilar = Annotated[
    bool, Field(description="True if a category or location that resembles an existing one really is new.")
]


def bulk_upsert_inventory(
    idempotency_key: IdempotencyKey,
    locations: list[Location] | None = None,
    items: list[Item] | None = None,
    holdings: list[Holding] | None = None,
    location_relations: list[LocationRelation] | None = None,
    allow_similar_names: AllowSimilar = False,
    provenance: Provenance | None = None,
) -> Json:
    """Create or update locations, items, holdings and relations by key, all or nothing. A holding's quantity
    is set, never added to. A field that you leave out keeps its value, and null clears it. Search first, so
    that you reuse existing keys."""
    location_records, item_records, holding_records, relation_records = dump_within_limits(
        locations=locations, items=items, holdings=holdings, location_relations=location_relations
    )
    reject_duplicates("items", item_records, "key")
    keys = [record["key"] for record in item_records] + [record["item_key"] for record in holding_records]
    with open_unit_of_work(provenance) as unit_of_work, open_item_writer(unit_of_work, keys) as writer:
        location_rows = upsert_locations(unit_of_work, location_records, allow_similar=allow_similar_names)
        upsert_relations(unit_of_work, relation_records)
        records_by_path = {f"items.{index}": record for index, record in enumerate(item_records)}
        writer.upsert_items(records_by_path, allow_similar=allow_similar_names)
        writer.upsert_holdings(holding_records)
    return {
        "changes": unit_of_work.get_change_counts(),
        "locations": [{"location_id": row["id"], "location_key": row["key"]} for row in location_rows],
        "items": [
            {"item_id": writer.items_by_key[key]["id"], "item_key": key} for key in dict.fromkeys(keys)
        ],
    }


def move_inventory(
    item_key: Key,
    from_location_key: Key,
    to_location_key: Key,
    quantity: Annotated[Quantity, Field(description='How much to move, as a decimal string such as "2".')],
    idempotency_key: IdempotencyKey,
    provenance: Provenance | None = None,
) -> Json:
    """Move some or all of an item from one location to another. The total stays the same."""
    if quantity == "0":
        raise build_input_error("quantity", "The quantity to move must be more than zero.")
    if from_location_key == to_location_key:
        reason = f"from_location_key and to_location_key must differ; both are {to_location_key!r}."
        raise build_input_error("to_location_key", reason)
    with open_unit_of_work(provenance) as unit_of_work, open_item_writer(unit_of_work, [item_key]) as writer:
        writer.move_quantity(item_key, from_location_key, to_location_key, quantity)
    return _serialize_written_item(writer, item_key)


def update_inventory_item(
    item_id: ItemId,
    idempotency_key: IdempotencyKey,
    item: ItemChange | None = None,
    holdings: list[Stock] | None = None,
    allow_similar_names: AllowSimilar = False,
    provenance: Provenance | None = None,
) -> Json:
    """Change one item's fields, or set its quantity at some locations. Whatever you leave out stays as it
    is, and null clears a field."""
    item_records, holding_records = dump_within_limits(item=[item] if item else [], holdings=holdings)
    if not item_records and not holding_records:
        raise build_input_error("item", "At least one of item and holdings is required.")
    with open_unit_of_work(provenance) as unit_of_work:
        key = unit_of_work.get_item(item_id)["key"]
        with open_item_writer(unit_of_work, [key]) as writer:
            for record in item_records:
                writer.upsert_items({"item": record | {"key": key}}, allow_similar=allow_similar_names)
            writer.upsert_holdings([record | {"item_key": key} for record in holding_records])
    return _serialize_written_item(writer, key)


def audit_inventory(
    location_key: Key,
    location_status: Annotated[Verification, Field(description="How well the location itself was checked.")],
    idempotency_key: IdempotencyKey,
    holdings: list[Count] | None = None,
    provenance: Provenance | None = None,
) -> Json:
    """Record that someone looked at a location. List each item that they checked, with its quantity if the
    record was wrong ("0" if it is gone). Holdings that you do not list stay as they were, and come back as
    not_checked."""
    (counts,) = dump_within_limits(holdings=holdings)
    keys = [count["item_key"] for count in counts]
    with open_unit_of_work(provenance) as unit_of_work, open_item_writer(unit_of_work, keys) as writer:
        unit_of_work.get_location(location_key)  # Raises `not_found`.
        record = {"key": location_key, "verification": location_status}
        (location,) = upsert_locations(unit_of_work, [record], allow_similar=True, action="location_audited")
        corrections = writer.audit_holdings(location_key, counts)
        unchecked_rows = unit_of_work.fetch_rows(
            sa.select(tables.items.c.key.label("item_key"), tables.holdings.c.quantity)
            .join_from(tables.holdings, tables.items)
            .where(
                unit_of_work.match_partition(tables.holdings), tables.holdings.c.location_key == location_key
            )
            .where(~tables.items.c.archived, tables.items.c.key.not_in(keys))
            .order_by(tables.holdings.c.item)
            .limit(_MAX_UNCHECKED_HOLDINGS + 1)
        )
    return {
        "location": serialize_location(unit_of_work, location),
        "checked": len(counts),
        "corrections": corrections,
        "not_checked": unchecked_rows[:_MAX_UNCHECKED_HOLDINGS],
        "truncated": len(unchecked_rows) > _MAX_UNCHECKED_HOLDINGS,
    }


def archive_inventory_item(
    item_id: ItemId, idempotency_key: IdempotencyKey, provenance: Provenance | None = None
) -> Json:
    """Hide an item from searches and totals, keeping all that is known about it. restore_inventory_item
    undoes this."""
    return _set_archived(item_id, True, provenance)


def restore_inventory_item(
    item_id: ItemId, idempotency_key: IdempotencyKey, provenance: Provenance | None = None
) -> Json:
    """Bring back an archived item with its holdings. To find one, search with include_archived."""
    return _set_archived(item_id, False, provenance)


def delete_inventory_item(
    item_id: ItemId, idempotency_key: IdempotencyKey, provenance: Provenance | None = None
) -> Json:
    """Delete an item and its holdings permanently. Prefer archive_inventory_item, which can be undone."""
    with open_unit_of_work(provenance) as unit_of_work:
        item = unit_of_work.get_item(item_id)
        unit_of_work.delete_row(tables.items, item)
        changes = {"before": {"name": item["name"], "total": item["total"]}}
        unit_of_work.record_event("item_deleted", "item", item, changes)
    return {"deleted": True, "item_id": item["id"], "item_key": item["key"]}


def _set_archived(item_id: str, archived: bool, provenance: Provenance | None) -> Json:
    with open_unit_of_work(provenance) as unit_of_work:
        key = unit_of_work.get_item(item_id)["key"]
        with open_item_writer(unit_of_work, [key]) as writer:
            action = "item_archived" if archived else "item_restored"
            writer.upsert_item({"key": key, "archived": archived}, "item_id", action)
    return _serialize_written_item(writer, key)


def _serialize_written_item(writer: ItemWriter, key: str) -> Json:
    item = writer.items_by_key[key]
    holdings = writer.holdings_by_item[item["number"]].values()
    return serialize_item_with_holdings(writer.unit_of_work, item, holdings)
