"""The base classes and shared fields of request and response models. Subclass names are public."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from gatelatch_auth.core.pagination import PAGE_SIZE
from gatelatch_auth.domain.provisioning.service import ExternalId
from gatelatch_auth.domain.workspaces.models import Workspace
from gatelatch_auth.management.lookup import get_external_member


class InputModel(BaseModel):
    """Rejects unknown fields, so that a misspelled field is not silently ignored."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True)


class OutputModel(BaseModel):
    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)


WorkspaceId = Annotated[ExternalId, Field(description="The organisation's ID in your app.")]
UserId = Annotated[ExternalId, Field(description="The user's ID in your app.")]


class PageQuery(InputModel):
    cursor: str | None = None
    """The `next` value of the previous page."""
    limit: int = Field(PAGE_SIZE, ge=1, le=500)


class MemberPageQuery(PageQuery):
    person: ExternalId | None = None
    """Filters by a member's user ID in your app."""

    def get_member_filter(self, workspace: Workspace) -> dict[str, str]:
        """Return the keyword arguments of `filter_by` that apply `person`."""
        return {"member_id": get_external_member(workspace, self.person).id} if self.person else {}


class Listing(OutputModel):
    next: str | None
    """The cursor of the next page, if there is one."""


class CredentialOutput(OutputModel):
    id: str
    person: str | None
    resource: str
    scopes: list[str]
    created_at: datetime
    last_used_at: datetime | None
