"""Stores instances of a released storage format, which tests/operations/test_upgrade.py must open.

Usage: python scripts/store_instance.py FORMAT_NUMBER COMMIT

The archive holds a SQLite instance's directory, and a backup from each database. Their secrets protect
nothing but this test data.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from support.instance import Instance  # noqa: E402
from support.seed_credentials import seed_credentials  # noqa: E402
from support.seed_data import seed_instance  # noqa: E402

RETENTION_DAYS = 36_500
LONG_LIFETIMES = {
    "auth": {"audit_days": RETENTION_DAYS},
    "signin": {"session_hours": RETENTION_DAYS * 24},
    "tokens": {"refresh_idle_days": RETENTION_DAYS, "access_seconds": RETENTION_DAYS * 86_400},
}


class ReleasedInstance(Instance):
    """Runs every command in a subprocess, whose PYTHONPATH selects the released code."""

    invoke_command = Instance.run_subprocess


def store_instance(source_directory: Path, output_directory: Path, database: str) -> None:
    packages = [str(source_directory / name) for name in ("authserver", "cli", "resource", "shared")]
    instance_directory = output_directory / "instance"
    instance_directory.mkdir(parents=True)
    env = {"PYTHONPATH": os.pathsep.join(packages)}
    with ReleasedInstance(instance_directory, env, database, **LONG_LIFETIMES) as instance:
        contents = {"data": seed_instance(instance), "credentials": seed_credentials(instance)}
        instance.run_command("backup", output_directory / "backup.zip", "--with-secrets")
    (output_directory / "contents.json").write_text(json.dumps(contents))
    instance.log.unlink()
    if database != "sqlite":
        shutil.rmtree(instance_directory)


def main(format_number: str, commit: str) -> None:
    with tempfile.TemporaryDirectory() as source_directory, tempfile.TemporaryDirectory() as output_directory:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", source_directory], input=archive, check=True)
        for database in ("sqlite", "postgresql"):
            store_instance(Path(source_directory), Path(output_directory, database), database)
        archive_name = str(ROOT / f"tests/operations/stored/format-{format_number}")
        print(shutil.make_archive(archive_name, "zip", output_directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
