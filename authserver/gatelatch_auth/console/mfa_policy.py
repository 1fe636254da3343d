"""The page on which an owner requires MFA for a workspace."""

from flask import Blueprint, g, render_template

from gatelatch_auth.core.app_context import get_app_context
from gatelatch_auth.core.database import db
from gatelatch_auth.domain.workspaces.mfa_policy import select_members_without_mfa, set_mfa_requirement
from gatelatch_auth.domain.workspaces.models import Member
from gatelatch_auth.web import forms
from gatelatch_auth.web.guards import WORKSPACE_URL_PREFIX, require_workspace_role
from gatelatch_auth.web.reauthentication import require_recent_sign_in

blueprint = Blueprint("signin_policy", __name__, url_prefix=f"{WORKSPACE_URL_PREFIX}/sign-in")


@blueprint.get("", endpoint="show")
@require_workspace_role("owner")
def show_policy() -> str:
    members = db.session.scalars(select_members_without_mfa(g.workspace)).all()
    return render_template("console/mfa_policy.html", members_without_mfa=members)


@blueprint.post("", endpoint="save")
@require_workspace_role("owner")
@forms.handle_form(".show")
def save_policy() -> str:
    require_recent_sign_in()
    set_mfa_requirement(g.workspace, bool(forms.get_text("required")), g.member)
    return "Saved."


def is_page_visible(member: Member) -> bool:
    return get_app_context().settings.signin.passwords
