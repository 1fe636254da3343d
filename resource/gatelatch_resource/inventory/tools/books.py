"""The book lookup tools. They query Open Library and store nothing."""

import asyncio
from typing import Annotated

from pydantic import Field

from gatelatch_resource.inventory.attributes import get_book_attributes, is_book
from gatelatch_resource.inventory.isbn import normalize_isbn
from gatelatch_resource.inventory.open_library import fetch_books, search_editions
from gatelatch_resource.inventory.repository import open_repository
from gatelatch_resource.inventory.schemas import ItemId, Json
from gatelatch_resource.inventory.search_index import find_item_isbn
from gatelatch_resource.toolkit import ToolFailure

Isbn = Annotated[str, Field(max_length=40, description="An ISBN-10 or ISBN-13, with or without hyphens.")]


async def lookup_book_by_isbn(isbn: Isbn) -> Json:
    """Get a book's title, authors and publishers from Open Library. The status is found or not_found.
    Nothing is stored."""
    return (await _look_up_isbns({"isbn": isbn}))[0]


async def lookup_books_by_isbn(isbns: Annotated[list[Isbn], Field(min_length=1, max_length=100)]) -> Json:
    """Look up as many as 100 ISBNs at once. Each distinct book comes back once, in the order asked, as found
    or not_found. Nothing is stored."""
    results = await _look_up_isbns({f"isbns.{index}": isbn for index, isbn in enumerate(isbns)})
    return {"count": len(results), "items": results}


async def get_book_details(item_id: ItemId) -> Json:
    """Look up an item by its stored ISBN. If it has no known one, the status is candidates: editions
    that match the title, author and publisher. Ask which is right before you save one. Nothing is stored."""
    item = await asyncio.to_thread(_load_item, item_id)  # The query would block the event loop.
    isbn, result = find_item_isbn(item), {"item_id": item["id"], "item_key": item["key"]}
    if isbn and (books := await fetch_books([isbn])):
        return result | {"status": "found", "isbn": isbn, "book": books[isbn]}
    if not isbn and not is_book(item):
        reason = 'This item has no ISBN and is not marked as a book with the attribute "schema": "book".'
        raise ToolFailure("precondition_failed", reason)
    criteria = {"title": item["name"]}
    for field in ("author", "publisher"):
        if is_book(item) and (names := get_book_attributes(item).get(f"{field}s")):
            criteria[field] = names[0]
    candidates = await search_editions(criteria)
    # A book often shows an imprint where Open Library lists the parent publisher, so retry without it.
    if not candidates and criteria.pop("publisher", None):
        candidates = await search_editions(criteria)
    status = "candidates" if candidates else "not_found"
    return result | {"status": status, "isbn": isbn, "searched_by": criteria, "candidates": candidates}


def _load_item(item_id: str) -> Json:
    with open_repository() as repository:
        return repository.get_item(item_id)


async def _look_up_isbns(raw_isbns: dict[str, str]) -> list[Json]:
    """Return one result per distinct ISBN. `raw_isbns` maps each argument path to the submitted value."""
    inputs_by_isbn: dict[str, list[str]] = {}
    field_errors: dict[str, str] = {}
    for field_path, raw_isbn in raw_isbns.items():
        if isbn := normalize_isbn(raw_isbn):
            inputs_by_isbn.setdefault(isbn, []).append(raw_isbn)
        else:
            field_errors[field_path] = f"{raw_isbn!r} is not an ISBN: its length or its check digit is wrong."
    if field_errors:
        raise ToolFailure("invalid_input", next(iter(field_errors.values())), field_errors)
    books = await fetch_books(list(inputs_by_isbn))
    return [
        {
            "isbn": isbn,
            "asked_as": inputs,
            "status": "found" if isbn in books else "not_found",
            "book": books.get(isbn),
        }
        for isbn, inputs in inputs_by_isbn.items()
    ]
