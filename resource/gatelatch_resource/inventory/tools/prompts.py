"""MCP prompts for common tasks."""

from typing import Annotated

from pydantic import Field

LocationName = Annotated[str, Field(description="The location's name or key.")]


def build_audit_prompt(location: LocationName) -> str:
    """Check what is really at a location, and correct the record."""
    return (
        f"Help me audit {location!r}. Find its key and its holdings with get_inventory_snapshot. Ask about "
        "a few items at a time, stale ones first, and then whether I see anything else. Add new "
        "items with bulk_upsert_inventory. Record what I checked, and only that, with audit_inventory, one "
        "call for each location. Finish with the corrections and what is still unchecked."
    )


def build_restock_prompt() -> str:
    """Make a shopping list of what is below its minimum."""
    return (
        "Make me a shopping list from every page of get_inventory_status, grouped by category, with each "
        "shortfall and its unit. Mark stale counts as worth checking first. Where prices are known, estimate "
        "the cost in each currency. Change nothing until I tell you what I bought; then add that to the "
        "current quantity, since an upsert sets it."
    )


def build_shelf_index_prompt(location: LocationName) -> str:
    """Record a shelf's books or other things from a photo or a list."""
    return (
        f"Help me index {location!r}. I will give you a photo, ISBNs or a list. Look for the location with "
        "get_inventory_snapshot, and for each thing with find_inventory, so that you create nothing twice. "
        "Look up ISBNs with lookup_books_by_isbn, and follow get_attribute_profile. Ask about whatever you "
        "cannot read; do not guess. Show me the list, then save it with bulk_upsert_inventory and say in "
        "provenance where it came from."
    )


def build_insurance_prompt() -> str:
    """List belongings with their value, for an insurer."""
    return (
        "Make a list for my insurer from every page of get_inventory_snapshot: a table for each room, with "
        "item, quantity, unit price, value, any serial number and when it was last seen. Total each currency "
        "by itself. List unpriced items apart, and invent no prices. Use get_inventory_stats to say how much "
        "of the list is priced and how much is stale."
    )
