"""`gatelatch management`."""

import click

from gatelatch.options import json_option, parse_duration
from gatelatch.output import print_items, print_json
from gatelatch.project import Project, pass_project
lazy from gatelatch_auth.domain.management_credentials import service


@click.group("management")
def manage_credentials() -> None:
    """Create and revoke credentials for the management API."""


@manage_credentials.command("create")
@click.option("--name", required=True, help="What it is for. Audit records show this name.")
@click.option(
    "--expires",
    "lifetime_seconds",
    type=parse_duration,
    metavar="DURATION",
    help="Such as 90d. Default: never.",
)
@json_option
@pass_project
def create_credential(project: Project, name: str, lifetime_seconds: int | None, as_json: bool) -> None:
    """Create a credential, and show it once. It can manage all of your application's workspaces."""
    with project.open_auth_transaction() as operator:
        credential, secret = service.create_credential(name, operator, lifetime_seconds)
        credential_json = service.serialize_credential(credential)
    if as_json:
        print_json(credential_json | {"credential": secret})
    else:
        click.echo(secret)
        click.echo(f"Management credential {credential_json['id']}. It is not shown again.", err=True)


@manage_credentials.command("list")
@json_option
@pass_project
def list_credentials(project: Project, as_json: bool) -> None:
    """List the credentials."""
    with project.open_auth_transaction():
        items = [service.serialize_credential(credential) for credential in service.list_credentials()]
    print_items(items, ["id", "name", "created_at", "expires_at"], as_json)


@manage_credentials.command("revoke")
@click.argument("credential_id", metavar="ID")
@pass_project
def revoke_credential(project: Project, credential_id: str) -> None:
    """Revoke a credential, with immediate effect."""
    with project.open_auth_transaction() as operator:
        service.revoke_credential(credential_id, operator)
    click.echo(f"Revoked {credential_id}.")
