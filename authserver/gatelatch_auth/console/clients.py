"""The operator's pages for pre-registered OAuth clients."""

from flask import Blueprint, g, make_response, render_template
from flask.typing import ResponseReturnValue

from gatelatch_auth.core.database import db
from gatelatch_auth.domain.clients.models import Client
from gatelatch_auth.domain.clients.service import add_client, replace_secret
from gatelatch_auth.web import forms
from gatelatch_auth.web.guards import require_operator

blueprint = Blueprint("by_hand", __name__, url_prefix="/instance/clients")


@blueprint.get("/new", endpoint="new")
@require_operator
def show_client_form() -> str:
    return render_template("console/client_new.html")


@blueprint.post("/new", endpoint="add")
@require_operator
@forms.handle_form(".new")
def create_client() -> ResponseReturnValue:
    is_public = forms.get_choice("kind", ("confidential", "public"), "confidential") == "public"
    redirect_uris = forms.get_text("redirect_uris").split()
    return _render_secret(
        *add_client(
            forms.get_text("name"), redirect_uris, g.operator, public=is_public, keys=forms.get_text("keys")
        )
    )


@blueprint.post("/secret", endpoint="new_secret")
@require_operator
def rotate_secret() -> ResponseReturnValue:
    client_id = forms.get_text("client_id")
    secret = replace_secret(client_id, g.operator)
    return _render_secret(db.session.get_one(Client, client_id), secret)


def _render_secret(client: Client, secret: str | None) -> ResponseReturnValue:
    return make_response(render_template("console/client_created.html", client=client, secret=secret))
