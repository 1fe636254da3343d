"""The table of management credentials."""

from sqlalchemy.orm import Mapped, mapped_column

from gatelatch_auth.core.database import CreatedAt, Id, Model


class ManagementCredential(Model):
    """Stored in its own table, so that no agent key or access token can be accepted as one."""

    __tablename__ = "management_credentials"

    id: Mapped[Id]
    digest: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    created_at: Mapped[CreatedAt]
    expires_at: Mapped[float | None]
