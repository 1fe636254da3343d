"""The table that orders provisioning writes."""

from sqlalchemy.orm import Mapped, mapped_column

from gatelatch_auth.core.database import Model


class SyncTimestamp(Model):
    """The time of the last provisioning write for a membership, a user or a workspace.

    An SSO token that may have been signed before `at` does not update that entity.
    """

    __tablename__ = "directory_words"

    external_user_id: Mapped[str] = mapped_column("person", primary_key=True)
    external_workspace_id: Mapped[str] = mapped_column("organization", primary_key=True)
    at: Mapped[float]
