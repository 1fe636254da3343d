"""Converts between external IDs and rows."""

from gatelatch_auth.domain.provisioning import service as provisioning
from gatelatch_auth.domain.workspaces.models import Member, Workspace
from gatelatch_auth.domain.workspaces.service import find_member
from gatelatch_shared.errors import NotFoundError


def get_external_workspace(external_workspace_id: str) -> Workspace:
    if workspace := provisioning.find_external_workspace(external_workspace_id):
        return workspace
    raise NotFoundError(f"There is no workspace with the ID {external_workspace_id!r}.")


def get_external_member(workspace: Workspace, external_user_id: str) -> Member:
    user = provisioning.find_external_user(external_user_id)
    if user and (member := find_member(workspace, user)):
        return member
    raise NotFoundError(
        f"The workspace {workspace.external_id!r} has no member with the ID {external_user_id!r}."
    )


def get_external_user_id(member: Member) -> str | None:
    return member.user.external_id if member.user else None
