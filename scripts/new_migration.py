"""Drafts a migration from the difference between a server's models and its existing migrations.

Usage: python scripts/new_migration.py auth|resource NAME
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import sqlalchemy as sa
from alembic.autogenerate import produce_migrations, render_python_code
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from gatelatch_auth import bootstrap
from gatelatch_auth.domain.tables import METADATA
from gatelatch_resource.core import database
from gatelatch_shared.database import create_engine, migrate_database

SCHEMAS = {
    "auth": (METADATA, bootstrap.MIGRATIONS_DIRECTORY),
    "resource": (database.metadata, database.MIGRATIONS_DIRECTORY),
}


def render_upgrade_body(metadata: sa.MetaData, migrations_directory: Path) -> str:
    """Return the operations that turn a fully migrated database into `metadata`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        engine = create_engine(f"sqlite:///{temporary_directory}/schema.db")
        migrate_database(engine, migrations_directory, "alembic_version")
        with engine.connect() as connection:
            operations = produce_migrations(MigrationContext.configure(connection), metadata).upgrade_ops
        engine.dispose()
    return "\n".join(line for line in render_python_code(operations).splitlines() if "###" not in line)


def write_migration(metadata: sa.MetaData, migrations_directory: Path, name: str) -> Path:
    heads = ScriptDirectory(migrations_directory, version_locations=[migrations_directory]).get_heads()
    body = render_upgrade_body(metadata, migrations_directory)
    path = migrations_directory / f"{name}.py"
    path.write_text(
        f'"""{name.replace("_", " ").capitalize()}."""\n\nimport sqlalchemy as sa\nfrom alembic import op\n\n'
        f"revision = {name!r}\ndown_revision = {tuple(heads) or None!r}\n\n\ndef upgrade() -> None:\n{body}\n"
    )
    subprocess.run([sys.executable, "-m", "ruff", "format", "-q", path], check=True)
    return path


def main() -> None:
    server, name = sys.argv[1:]
    print(write_migration(*SCHEMAS[server], name))


if __name__ == "__main__":
    main()
