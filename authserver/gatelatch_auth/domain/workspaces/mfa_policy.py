"""A workspace's MFA requirement."""

import sqlalchemy as sa

from gatelatch_auth.audit.writer import record_event
from gatelatch_auth.domain.accounts.mfa import HAS_SECOND_FACTOR
from gatelatch_auth.domain.accounts.models import User
from gatelatch_auth.domain.workspaces.authorization import Actor, require_role
from gatelatch_auth.domain.workspaces.models import Member, Workspace


def select_members_without_mfa(workspace: Workspace) -> sa.Select[Member]:
    query = sa.select(Member).join(User).where(Member.workspace_id == workspace.id)
    return query.where(User.login.is_not(None), ~HAS_SECOND_FACTOR).order_by(User.email)


def set_mfa_requirement(workspace: Workspace, required: bool, actor: Actor) -> None:
    require_role(actor, workspace.id, "owner")
    if required != workspace.second_factor:
        workspace.second_factor = required
        record_event(
            workspace.id, actor, "workspace.second_factor", detail="required" if required else "optional"
        )
