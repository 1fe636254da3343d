"""`gatelatch init`."""

import click

from gatelatch.project import Project, pass_project
lazy from gatelatch.init import initialize_project


@click.command("init")
@click.option("--auth-url", metavar="URL", help="The authorization server. Default: http://localhost:8400.")
@click.option("--mcp-url", metavar="URL", help="The MCP endpoint. Default: http://localhost:8401/mcp.")
@pass_project
def initialize_instance(project: Project, auth_url: str | None, mcp_url: str | None) -> None:
    """Create the config, secrets and databases."""
    initialize_project(project, auth_url, mcp_url)
    click.echo(f"Created {project.config_path} and {project.settings.data_directory}. Next: gatelatch serve")
