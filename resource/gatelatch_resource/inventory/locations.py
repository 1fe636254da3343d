"""Writes to locations and their relations."""

from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from gatelatch_resource.inventory.repository import build_not_found_error
from gatelatch_resource.inventory.schemas import Json
from gatelatch_resource.inventory.tables import locations, relations
from gatelatch_resource.inventory.text_matching import FuzzyNameIndex, extract_label
from gatelatch_resource.inventory.unit_of_work import UnitOfWork
from gatelatch_resource.inventory.validation import (
    build_input_error,
    build_similar_name_error,
    reject_duplicates,
)

_RELATION_KEY_FIELDS = ("from_location_key", "relation", "to_location_key")


def upsert_locations(
    unit_of_work: UnitOfWork,
    records: Sequence[Json],
    *,
    allow_similar: bool,
    action: str = "location_updated",
) -> list[Json]:
    """Create or update locations. In `records`, a child may precede its parent."""
    reject_duplicates("locations", records, "key")
    referenced_keys = {record.get(field) for record in records for field in ("key", "parent_key")}
    stored_rows = unit_of_work.fetch_location_tree([key for key in referenced_keys if key])
    if not allow_similar:
        new_records = {
            index: record for index, record in enumerate(records) if record["key"] not in stored_rows
        }
        _reject_similar_names(unit_of_work, new_records)
    tree = dict(stored_rows)
    for record in records:
        old_row = stored_rows.get(record["key"])
        row = unit_of_work.merge_record(old_row or unit_of_work.build_row(parent_key=None), record)
        tree[row["key"]] = row = row | {"name_marks": extract_label(row["name"])}
        if changes := unit_of_work.save_changes(locations, old_row, row):
            unit_of_work.record_event(action if old_row else "location_created", "location", row, changes)
    _validate_tree(tree, [record["key"] for record in records])
    unit_of_work.flush_rows()
    return [tree[record["key"]] for record in records]


def upsert_relations(unit_of_work: UnitOfWork, records: Sequence[Json]) -> None:
    """Create or update relations, and delete those whose record has `remove`."""
    if not records:
        return
    reject_duplicates("location_relations", records, *_RELATION_KEY_FIELDS)
    locations_by_key = require_locations(
        unit_of_work, "location_relations", records, "from_location_key", "to_location_key"
    )
    condition = unit_of_work.match_values(relations.c.from_location_key, locations_by_key)
    stored_rows = {
        tuple(row[field] for field in _RELATION_KEY_FIELDS): row
        for row in unit_of_work.fetch_rows(unit_of_work.build_select(relations, condition))
    }
    for index, record in enumerate(records):
        relation_key = {field: record[field] for field in _RELATION_KEY_FIELDS}
        old_row = stored_rows.get(tuple(relation_key.values()))
        source = locations_by_key[record["from_location_key"]]
        if record["from_location_key"] == record["to_location_key"]:
            reason = f"from_location_key and to_location_key must differ; both are {source['key']!r}."
            raise build_input_error(f"location_relations.{index}.to_location_key", reason)
        if not record.pop("remove", False):
            row = unit_of_work.merge_record(old_row or unit_of_work.build_row(), record)
            if changes := unit_of_work.save_changes(relations, old_row, row):
                unit_of_work.record_event("relation_set", "location", source, relation_key | changes)
        elif old_row:
            unit_of_work.delete_row(relations, old_row)
            unit_of_work.record_event("relation_removed", "location", source, relation_key)


def require_locations(
    unit_of_work: UnitOfWork, collection: str, records: Sequence[Json], *fields: str
) -> dict[str, Json]:
    """Return the locations that `fields` of `records` reference, by key, or raise `not_found`."""
    keys = {record[field] for record in records for field in fields}
    locations_by_key = unit_of_work.fetch_by_key(locations, keys)
    for index, record in enumerate(records):
        for field in fields:
            if record[field] not in locations_by_key:
                field_path = f"{collection}.{index}.{field}" if collection else field
                raise build_not_found_error("location", record[field], field_path)
    return locations_by_key


def _validate_tree(tree: dict[str, Json], changed_keys: list[str]) -> None:
    """Reject a missing parent or a cycle."""
    for index, key in enumerate(changed_keys):
        if (parent_key := tree[key]["parent_key"]) and parent_key not in tree:
            raise build_not_found_error("location", parent_key, f"locations.{index}.parent_key")
    acyclic_keys: set[str] = set()
    for index, key in enumerate(changed_keys):
        visited_keys: set[str] = set()
        while key and key not in acyclic_keys:
            if key in visited_keys:
                reason = f"Location {key!r} would be inside itself."
                raise build_input_error(f"locations.{index}.parent_key", reason)
            visited_keys.add(key)
            key = tree[key]["parent_key"]
        acyclic_keys |= visited_keys


def _reject_similar_names(unit_of_work: UnitOfWork, new_records: dict[int, Json]) -> None:
    """Reject a near match, unless the two have different parents: each room may have a "Top shelf"."""
    if not new_records:
        return
    labels = {extract_label(record["name"]) for record in new_records.values()}
    query = unit_of_work.build_select(locations, unit_of_work.match_values(locations.c.name_marks, labels))
    if all(parent_keys := {record.get("parent_key") for record in new_records.values()}):
        is_sibling = unit_of_work.match_values(locations.c.parent_key, parent_keys)
        query = query.where(sa.or_(is_sibling, locations.c.parent_key.is_(None)))
    # The key None lists every location, and "" the top-level ones.
    rows_by_parent = defaultdict[str | None, list[Json]](list)
    for row in unit_of_work.fetch_rows(query):
        rows_by_parent[None].append(row)
        rows_by_parent[row["parent_key"] or ""].append(row)
    name_indexes = {
        parent_key: FuzzyNameIndex(row["name"] for row in rows) for parent_key, rows in rows_by_parent.items()
    }
    for index, record in new_records.items():
        for parent_key in [record["parent_key"], ""] if record.get("parent_key") else [None]:
            if parent_key in name_indexes and (name := name_indexes[parent_key].find_similar(record["name"])):
                key = next(row["key"] for row in rows_by_parent[parent_key] if row["name"] == name)
                existing_record = f"location {name!r} (key {key!r})"
                raise build_similar_name_error(f"locations.{index}.name", record["name"], existing_record)
