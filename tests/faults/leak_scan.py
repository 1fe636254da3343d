"""Searches a cluster's databases, its logs and a new backup for secrets."""

import re
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from faults.traffic import SECRET_ARGUMENT
from gatelatch.project import Project
from support.instance import METRICS_TOKEN, PASSWORD

CREDENTIAL_PATTERN = re.compile(
    rb"glk_(live|test)_[0-9a-f]{20}|glr_[0-9a-f]{20}_|eyJ[\w-]{10,}\.eyJ|PRIVATE KEY"
)


def find_leaks(cluster):
    """Return the location and the value of each secret that is stored in plain text."""
    contents = _read_backup(cluster) | _read_files(cluster)
    # A positive control: the scan finds a value that is stored in plain text.
    assert sum(cluster.operator.email.encode() in content for content in contents.values()) >= 2
    secrets, leaks = _collect_secrets(cluster), []
    for location, content in contents.items():
        leaks += [(location, secret) for secret in secrets if secret.encode() in content]
        if match := CREDENTIAL_PATTERN.search(content):
            leaks.append((location, match[0]))
    return leaks


def _collect_secrets(cluster):
    enrolments = Project(cluster.config).resource_database.get_enrolments().values()
    return {
        SECRET_ARGUMENT,
        PASSWORD,
        METRICS_TOKEN,
        *cluster.secrets,
        *(enrolment.credential for enrolment in enrolments),
        *(path.read_text().strip() for path in cluster.directory.glob("data/*.secret")),
    }


def _read_backup(cluster):
    with tempfile.TemporaryDirectory() as directory:
        cluster.run_command("backup", backup_path := Path(directory, "backup.zip"))
        with zipfile.ZipFile(backup_path) as archive:
            return {f"backup: {name}": archive.read(name) for name in archive.namelist()}


def _read_files(cluster):
    paths, contents = [*cluster.directory.glob("*.log"), *cluster.directory.glob("data/*.db*")], {}
    if cluster.postgres:
        paths += [path for path in Path(cluster.postgres.directory).rglob("*") if path.is_file()]
    for path in paths:
        with suppress(FileNotFoundError):
            contents[str(path)] = path.read_bytes()
    return contents
