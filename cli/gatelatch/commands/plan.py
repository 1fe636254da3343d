"""`gatelatch plan`."""

import click

from gatelatch.options import json_option
from gatelatch.output import print_items
from gatelatch.project import Project, pass_project
lazy from gatelatch_auth.domain.workspaces import plans


@click.group("plan")
def manage_plans() -> None:
    """Define plans. `workspace set --plan` assigns one to a workspace."""


@manage_plans.command("set")
@click.argument("name")
@click.option("--calls", "monthly_calls", type=int, help="The monthly quota of tool calls. Default: none.")
@click.option("--no-mcp", is_flag=True, help="Reject every MCP request.")
@pass_project
def save_plan(project: Project, name: str, monthly_calls: int | None, no_mcp: bool) -> None:
    """Create a plan, or replace its settings."""
    with project.open_auth_transaction() as operator:
        plans.save_plan(name, operator, mcp=not no_mcp, monthly_calls=monthly_calls)
    click.echo(f"Saved the plan {name}.")


@manage_plans.command("list")
@json_option
@pass_project
def list_plans(project: Project, as_json: bool) -> None:
    """List the plans."""
    with project.open_auth_transaction():
        items = [
            {"name": plan.name, "mcp": plan.mcp, "monthly_calls": plan.monthly_calls}
            for plan in plans.list_plans()
        ]
    print_items(items, ["name", "mcp", "monthly_calls"], as_json)


@manage_plans.command("remove")
@click.argument("name")
@pass_project
def remove_plan(project: Project, name: str) -> None:
    """Remove a plan that no workspace uses."""
    with project.open_auth_transaction() as operator:
        plans.remove_plan(name, operator)
    click.echo(f"Removed the plan {name}.")
