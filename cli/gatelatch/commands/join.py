"""`gatelatch join`."""

import sys

import click

from gatelatch.project import Project, pass_project
lazy from gatelatch.join_token import apply_join_token, parse_join_token
lazy from gatelatch.resource_registration import format_workspace_option

_MAX_TOKEN_LENGTH = 65536


@click.command("join")
@pass_project
def join_instance(project: Project) -> None:
    """Make this host a resource server, with a join token from `gatelatch enrol` on standard input."""
    token = parse_join_token(
        click.prompt("Join token", hide_input=True)
        if sys.stdin.isatty()
        else sys.stdin.read(_MAX_TOKEN_LENGTH)
    )
    apply_join_token(project, token)
    click.echo(f"Joined {token.issuer}. {token.name} is at {token.mcp_url}")
    if token.name not in project.settings.resources:
        option = format_workspace_option(token.workspace)
        click.echo(f"To define its toolset: gatelatch resource add {token.name} {option} --openapi …")
    click.echo("To serve it: gatelatch serve resource")
