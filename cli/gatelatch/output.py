"""Prints JSON and tables."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import click

from gatelatch_shared.text import escape_unprintable


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def print_items(items: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool) -> None:
    """Print `{"items": […]}` with every field, or a table of `columns`."""
    if as_json:
        print_json({"items": items})
    else:
        print_table(items, columns)


def print_table(items: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    rows = [[column.replace("_", " ").upper() for column in columns]]
    rows += [[format_cell(item[column]) for column in columns] for item in items]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    click.echo("\n".join(lines) if items else "None.")


def format_cell(value: Any) -> str:
    """Escape control characters, since `value` may be untrusted and hold terminal escape sequences."""
    text = " ".join(value) if isinstance(value, list | tuple) else "" if value is None else str(value)
    return escape_unprintable(text)
