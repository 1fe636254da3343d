"""Creates, authenticates and revokes the credentials of the management API."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from gatelatch_auth.audit.writer import record_event
from gatelatch_auth.core.actor import Operator
from gatelatch_auth.core.database import db
from gatelatch_auth.core.timestamps import format_timestamp
from gatelatch_auth.core.validators import validate_label
from gatelatch_auth.domain.management_credentials.models import ManagementCredential
from gatelatch_shared.dates import DAY_SECONDS
from gatelatch_shared.errors import NotFoundError, UserError
from gatelatch_shared.identifiers import generate_secret, hash_secret
from gatelatch_shared.json_types import Json

_MAX_LIFETIME_DAYS = 3650


def create_credential(
    name: str, actor: Operator, lifetime_seconds: float | None = None
) -> tuple[ManagementCredential, str]:
    """Return the credential and its secret, of which only the digest is stored."""
    if lifetime_seconds is not None and not 0 < lifetime_seconds <= _MAX_LIFETIME_DAYS * DAY_SECONDS:
        raise UserError(
            f"A credential's lifetime must be positive and at most {_MAX_LIFETIME_DAYS} days; "
            f"got {lifetime_seconds / DAY_SECONDS:g} days."
        )
    secret = f"glm_{generate_secret()}"
    credential = ManagementCredential(
        name=validate_label(name, "A credential's name"),
        digest=hash_secret(secret),
        expires_at=lifetime_seconds and time.time() + lifetime_seconds,
    )
    db.session.add(credential)
    db.session.flush()
    record_event(None, actor, "management_credential.created", detail=credential.name)
    return credential, secret


def list_credentials() -> Sequence[ManagementCredential]:
    return db.session.scalars(sa.select(ManagementCredential).order_by(ManagementCredential.created_at)).all()


def revoke_credential(credential_id: str, actor: Operator) -> None:
    if not (credential := db.session.get(ManagementCredential, credential_id)):
        raise NotFoundError("There is no such credential. `gatelatch management list` shows their IDs.")
    record_event(None, actor, "management_credential.revoked", detail=credential.name)
    db.session.delete(credential)


def authenticate_operator(secret: str) -> Operator | None:
    """Return the actor that audit records name for `secret`, or None if it is unknown or expired."""
    credential = db.session.scalar(sa.select(ManagementCredential).filter_by(digest=hash_secret(secret)))
    if credential and (credential.expires_at is None or time.time() < credential.expires_at):
        return Operator(f"{credential.name} (management API)")
    return None


def serialize_credential(credential: ManagementCredential) -> Json:
    return {
        "id": credential.id,
        "name": credential.name,
        "created_at": format_timestamp(credential.created_at),
        "expires_at": format_timestamp(credential.expires_at),
    }
