"""The signing key table."""

from sqlalchemy.orm import Mapped, mapped_column

from gatelatch_auth.core.database import CreatedAt, Id, Model


class SigningKey(Model):
    __tablename__ = "signing_keys"

    id: Mapped[Id]
    ciphertext: Mapped[str] = mapped_column("sealed")
    created_at: Mapped[CreatedAt]
