"""The operator's view of the OAuth flow log, titled "Connection trace"."""

from flask import Blueprint, render_template, request

from gatelatch_auth.core.database import db
from gatelatch_auth.core.pagination import PAGE_SIZE, Page
from gatelatch_auth.flow_log.models import FlowStep
from gatelatch_auth.flow_log.steps import select_steps
from gatelatch_auth.web import forms
from gatelatch_auth.web.guards import require_operator

blueprint = Blueprint("trace", __name__)


@blueprint.get("/instance/trace", endpoint="index")
@require_operator
def list_steps() -> str:
    outcome_filter = forms.get_choice("show", ("all", "refused"), "all")
    query = select_steps(forms.get_text("q"), rejected_only=outcome_filter == "refused")
    if 0 < (cursor := request.args.get("cursor", 0, int)) < 2**63:
        query = query.where(FlowStep.id <= cursor)
    steps = db.session.scalars(query.limit(PAGE_SIZE + 1)).all()
    page = Page(steps[:PAGE_SIZE], str(steps[-1].id) if steps[PAGE_SIZE:] else None)
    return render_template("console/flow_log.html", page=page, outcome_filter=outcome_filter)
