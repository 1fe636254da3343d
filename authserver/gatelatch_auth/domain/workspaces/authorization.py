"""Role checks. Services apply them to `actor`, so the console, CLI and management API share one policy."""

from typing import Any

import sqlalchemy as sa

from gatelatch_auth.core.actor import Operator
from gatelatch_auth.domain.workspaces.models import Member
from gatelatch_shared.errors import ForbiddenError
from gatelatch_shared.scopes import Role, has_minimum_role

Actor = Member | Operator


def require_role(actor: Actor, workspace_id: str, role: Role) -> None:
    if isinstance(actor, Member) and not (
        actor.workspace_id == workspace_id and has_minimum_role(actor.role, role)
    ):
        raise ForbiddenError(f"This needs the {role} role in the workspace.")


def require_self_or_admin(actor: Actor, member: Member) -> None:
    if actor is not member:
        require_role(actor, member.workspace_id, "admin")


def require_role_manager(actor: Actor, workspace_id: str, *roles: Role) -> None:
    """Require an admin, or an owner if `roles` includes "owner": only owners manage owners."""
    require_role(actor, workspace_id, "owner" if "owner" in roles else "admin")


def get_restricted_member_id(actor: Actor) -> str | None:
    """Return the member ID to which the queries of `actor` are restricted: None for an admin or operator."""
    return actor.id if isinstance(actor, Member) and not has_minimum_role(actor.role, "admin") else None


def match_visible_rows(actor: Actor, model: Any) -> sa.ColumnElement[bool]:
    """Match the rows that `actor` may see. `model` must have `workspace_id` and `member_id` columns."""
    if isinstance(actor, Operator):
        return sa.true()
    member_id = get_restricted_member_id(actor)
    return sa.and_(
        model.workspace_id == actor.workspace_id, model.member_id == member_id if member_id else sa.true()
    )
