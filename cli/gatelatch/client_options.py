"""The `--public-key` option, and the output of a client's ID and secret."""

from pathlib import Path

import click

from gatelatch.output import print_json
from gatelatch_shared.json_types import Json


def _read_public_keys(_context: click.Context, _parameter: click.Parameter, source: str | None) -> str:
    """Return a JWKS URL unchanged, or the contents of a file."""
    if source is None or "://" in source:
        return source or ""
    try:
        text = Path(source).expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise click.BadParameter(f"{source} is not UTF-8 text: give the key as PEM or JSON.") from None
    if not text.strip():
        raise click.BadParameter(f"{source} is empty.")
    return text


public_key_option = click.option(
    "--public-key",
    "public_keys",
    callback=_read_public_keys,
    metavar="FILE|URL",
    help="Use private_key_jwt instead of a secret: a PEM or JSON file, or the URL of a JWKS.",
)


def print_client_credentials(client_json: Json, secret: str | None, as_json: bool) -> None:
    if as_json:
        print_json(client_json | ({"client_secret": secret} if secret else {}))
        return
    click.echo(f"Client ID:     {client_json['client_id']}")
    if secret:
        click.echo(f"Client secret: {secret}")
        click.echo("The secret is not shown again.", err=True)
