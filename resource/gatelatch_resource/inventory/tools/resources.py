"""MCP resources that a client can attach to a chat."""

from pathlib import Path

from mcp.server.mcpserver.exceptions import ResourceNotFoundError

from gatelatch_resource.inventory.repository import open_repository
from gatelatch_resource.inventory.schemas import Json
from gatelatch_resource.inventory.serializers import serialize_item_with_holdings
from gatelatch_resource.inventory.settings import get_settings
from gatelatch_resource.inventory.tools.reads import get_inventory_status
from gatelatch_resource.inventory.tools.stats import get_inventory_stats
from gatelatch_resource.toolkit import ToolFailure

_GUIDE_TEMPLATE = Path(__file__).parent.with_name("guide.md").read_text("utf-8")


def read_guide() -> str:
    """How to search, judge freshness and write safely."""
    return _GUIDE_TEMPLATE.format_map(dict(get_settings()))


def read_stats() -> Json:
    """Counts and values, and how reliable they are."""
    return get_inventory_stats()


def read_status() -> Json:
    """The first page of the items that are below their minimum quantity."""
    return get_inventory_status()


def read_item(item_id: str) -> Json:
    """One item with its holdings."""
    with open_repository() as repository:
        try:
            item = repository.get_item(item_id)
        except ToolFailure as error:
            raise ResourceNotFoundError(error.message) from None
        holdings = repository.fetch_holdings([item])[item["number"]].values()
        return serialize_item_with_holdings(repository, item, holdings)
