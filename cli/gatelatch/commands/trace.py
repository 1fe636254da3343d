"""`gatelatch trace`."""

import click

from gatelatch.options import json_option
from gatelatch.output import print_items
from gatelatch.project import Project, pass_project
lazy from gatelatch_auth.core.database import db
lazy from gatelatch_auth.flow_log.steps import select_steps, serialize_step


@click.command("trace")
@click.argument("search_query", metavar="[CLIENT]", default="")
@click.option("--refused", "rejected_only", is_flag=True, help="Show only refused steps.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=50, show_default=True)
@json_option
@pass_project
def list_flow_steps(
    project: Project, search_query: str, rejected_only: bool, limit: int, as_json: bool
) -> None:
    """Show the steps of clients' OAuth flows, and why any failed. The latest step comes last.

    CLIENT is part of a client's name or ID, or of a user's email address.
    """
    with project.open_auth_transaction():
        steps = db.session.scalars(select_steps(search_query, rejected_only=rejected_only).limit(limit))
        items = [serialize_step(step) for step in steps]
    rows = items if as_json else [item | {"app": item["app"] or item["client_id"]} for item in items]
    print_items(rows[::-1], ["at", "app", "person", "step", "outcome", "error", "detail"], as_json)
