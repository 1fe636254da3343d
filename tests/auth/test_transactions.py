"""Services leave the commit to their caller, and named transactions survive the caller's rollback."""

import time

import pytest
import sqlalchemy as sa

from gatelatch.project import Project
from gatelatch_auth.app import CLEANUP_JOBS, create_app
from gatelatch_auth.backchannel.readiness import check_database
from gatelatch_auth.core.database import Model, db
from gatelatch_auth.core.transactions import begin_separate_transaction, defer_transaction
from gatelatch_auth.domain.clients.models import Client
from gatelatch_auth.domain.tables import MODELS
from gatelatch_auth.domain.workspaces.models import Plan
from gatelatch_auth.oauth.cimd import resolve_client
from gatelatch_auth.oauth.jwt_assertions import consume_jti
from gatelatch_auth.web.request_transaction import RedirectRequiredError
from gatelatch_shared.errors import UserError
from support.instance import Instance

BUILTIN_CLIENT_ID = "https://claude.ai/oauth/claude-code-client-metadata"


@pytest.fixture
def app(tmp_path):
    return create_app(Project(Instance(tmp_path, clients={"fetch": False}).config).settings)


def list_plan_names(app):
    with app.app_context():
        return set(db.session.scalars(sa.select(Plan.name)))


def test_client_lookup_stores_the_client_without_committing_pending_work(app):
    with app.test_request_context():
        db.session.add(Plan(name="pending"))
        assert resolve_client(BUILTIN_CLIENT_ID).name == "Claude Code"
        assert db.session.get(Plan, "pending")
    assert list_plan_names(app) == set()
    with app.app_context():
        assert db.session.get(Client, BUILTIN_CLIENT_ID)


def test_used_jti_survives_rollback_without_committing_pending_work(app):
    claims = {"iss": "issuer", "jti": "1", "exp": time.time() + 60}
    with app.app_context():
        db.session.add(Plan(name="pending"))
        consume_jti(claims)
    assert list_plan_names(app) == set()
    with app.app_context(), pytest.raises(UserError, match="used before"):
        consume_jti(claims)


def test_cleanup_jobs_do_not_commit_pending_work(app):
    with app.app_context():
        db.session.add(Plan(name="pending"))
        for job in CLEANUP_JOBS:
            job()
    assert list_plan_names(app) == set()


def test_separate_transaction_after_a_write_raises_instead_of_blocking(app):
    with app.app_context():
        db.session.add(Plan(name="pending"))
        db.session.flush()
        with pytest.raises(RuntimeError, match="readiness probe"):
            check_database()
    assert list_plan_names(app) == set()


def test_separate_transaction_holds_one_pooled_connection(app):
    with app.app_context():
        db.session.get(Plan, "absent")
        with begin_separate_transaction("test"):
            db.session.get(Plan, "absent")
            assert db.engine.pool.checkedout() == 1


@pytest.mark.parametrize(
    ("outcome", "expected_status", "expected_names"),
    [
        (("", 200), 200, {"request", "deferred"}),
        (("", 303), 303, {"request", "deferred"}),
        (("", 400), 400, {"deferred"}),
        (UserError("Rejected."), 400, {"deferred"}),
        (RedirectRequiredError("/"), 303, {"deferred"}),
    ],
)
def test_request_commits_only_on_success_and_deferred_transaction_always_commits(
    app, outcome, expected_status, expected_names
):
    @app.get("/write")
    def write_plans():
        db.session.add(Plan(name="request"))
        db.session.flush()
        defer_transaction("test", lambda: db.session.add(Plan(name="deferred")))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    assert app.test_client().get("/write").status_code == expected_status
    assert list_plan_names(app) == expected_names


def test_every_model_is_listed():
    assert set(MODELS) == {mapper.class_ for mapper in Model.registry.mappers}
