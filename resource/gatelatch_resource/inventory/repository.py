"""Queries scoped to one partition: one workspace's inventory in one mode.

Every query is built through `InventoryRepository`, which is what isolates workspaces and modes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import orjson
import sqlalchemy as sa

from gatelatch_resource.inventory.schemas import Json, get_utc_date
from gatelatch_resource.inventory.settings import get_settings
from gatelatch_resource.inventory.tables import categories, holdings, items, locations, partitions
from gatelatch_resource.toolkit import ToolFailure, caller, database

# Each partition numbers its items and events within its own range, so no database sequence is needed.
_NUMBERS_PER_PARTITION = 1 << 36
# Never allocated. A caller without a partition reads this one, so a read creates no row.
_EMPTY_PARTITION_ID = 0

_SELECT_PARTITION_ID = sa.select(partitions.c.number).where(
    partitions.c.workspace_id == sa.bindparam("workspace_id"), partitions.c.mode == sa.bindparam("mode")
)


class InventoryRepository:
    def __init__(self, connection: sa.Connection, partition_id: int) -> None:
        self.connection, self.partition_id = connection, partition_id
        self.is_sqlite = connection.dialect.name == "sqlite"
        self.first_number = partition_id * _NUMBERS_PER_PARTITION
        self.last_number = self.first_number + _NUMBERS_PER_PARTITION - 1
        self.stale_after_days = get_settings().stale_after_days
        self.stale_before = str(get_utc_date() - timedelta(days=self.stale_after_days))

    def match_partition(self, table: sa.FromClause) -> sa.ColumnElement[bool]:
        return table.c.space == self.partition_id

    def match_number_range(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """Like `match_partition` for items and events, but on the primary key, for ordered scans."""
        return table.c.number.between(self.first_number, self.last_number)

    def match_values(self, column: sa.ColumnElement[Any], values: Iterable[Any]) -> sa.ColumnElement[bool]:
        """Build `column IN values` with a single bound parameter, for any number of values."""
        if self.is_sqlite:
            value_table = sa.func.json_each(orjson.dumps(list(values)).decode()).table_valued("value")
            return column.in_(sa.select(value_table.c.value))
        return column == sa.any_(sa.literal(list(values), sa.ARRAY(column.type)))

    def build_select(self, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> sa.Select[Any]:
        return sa.select(table).where(self.match_partition(table), *conditions)

    def fetch_rows(self, query: sa.Select[Any]) -> list[Json]:
        result = self.connection.execute(query)
        column_names = [str(name) for name in result.keys()]  # noqa: SIM118
        return [dict(zip(column_names, row, strict=True)) for row in result.all()]

    def fetch_by_key(self, table: sa.Table, keys: Iterable[str | None]) -> dict[str, Json]:
        """Return the items or locations that have one of `keys`, by key."""
        query = self.build_select(table, self.match_values(table.c.key, keys))
        return {row["key"]: row for row in self.fetch_rows(query)}

    def get_item(self, item_id: str) -> Json:
        if rows := self.fetch_rows(self.build_select(items, items.c.id == item_id.lower())):
            return rows[0]
        raise build_not_found_error("item", item_id, "item_id")

    def get_location(self, key: str) -> Json:
        if rows := self.fetch_rows(self.build_select(locations, locations.c.key == key)):
            return rows[0]
        raise build_not_found_error("location", key, "location_key")

    def fetch_holdings(self, item_rows: Collection[Json]) -> defaultdict[int, dict[str, Json]]:
        """Return the holdings of `item_rows`, by item number and then by location key."""
        holdings_by_item = defaultdict[int, dict[str, Json]](dict)
        item_numbers = (item["number"] for item in item_rows)
        query = sa.select(holdings).where(self.match_values(holdings.c.item, item_numbers))
        for row in sorted(self.fetch_rows(query), key=lambda row: row["location_key"]):
            holdings_by_item[row["item"]][row["location_key"]] = row
        return holdings_by_item

    def fetch_location_tree(
        self, keys: Collection[str], preloaded: dict[str, Json] | None = None
    ) -> dict[str, Json]:
        """Return the locations with `keys`, the `preloaded` ones and all of their ancestors, by key."""
        tree = dict(preloaded or {})
        pending_keys = {*keys, *(row["parent_key"] for row in tree.values())}
        while pending_keys := pending_keys - tree.keys() - {None}:
            level = self.fetch_by_key(locations, pending_keys)
            tree |= level
            pending_keys = {row["parent_key"] for row in level.values()}
        return tree

    def fetch_subtree_keys(self, key: str) -> set[str]:
        """Return the keys of the location `key` and all of its descendants."""
        subtree_keys, level_keys = set[str](), {key}
        while level_keys:
            subtree_keys |= level_keys
            query = sa.select(locations.c.key).where(self.match_values(locations.c.parent_key, level_keys))
            level_keys = set(self.connection.scalars(query.where(self.match_partition(locations))).all())
        return subtree_keys

    def list_categories(self) -> list[str]:
        """Return the sorted names of the categories that at least one item uses."""
        is_used = sa.exists().where(self.match_partition(items), items.c.category == categories.c.name)
        query = sa.select(categories.c.name).where(self.match_partition(categories), is_used)
        return sorted(self.connection.scalars(query))


def build_not_found_error(record_type: str, identifier: str, field_path: str) -> ToolFailure:
    """Build the one error for both a record that does not exist and a record of another partition."""
    message = f"There is no {record_type} {identifier!r}."
    return ToolFailure("not_found", message, {field_path: f"No such {record_type}."})


def get_partition_key() -> Json:
    return {"workspace_id": caller().workspace_id, "mode": caller().mode}


@contextmanager
def open_repository() -> Iterator[InventoryRepository]:
    """Open the caller's partition in a read transaction, so that all queries see the same snapshot."""
    with database().connect() as connection:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
            # The best query plan depends on the selectivity of the search terms and locations.
            connection.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan")
        partition_id = connection.scalar(_SELECT_PARTITION_ID, get_partition_key())
        yield InventoryRepository(connection, partition_id or _EMPTY_PARTITION_ID)
