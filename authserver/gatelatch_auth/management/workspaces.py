"""Operations on workspaces."""

from gatelatch_auth.core.actor import Operator
from gatelatch_auth.core.pagination import fetch_page
from gatelatch_auth.domain.provisioning import service as provisioning
from gatelatch_auth.domain.workspaces import models, plans, service
from gatelatch_auth.management.lookup import get_external_workspace
from gatelatch_auth.management.schemas import InputModel, Listing, OutputModel, PageQuery, WorkspaceId


class WorkspaceChange(InputModel):
    name: str | None = None
    """Unchanged if omitted."""
    plan: str | None = None
    """Unchanged if omitted. Null means no plan: MCP is enabled, with no quota."""


class Workspace(OutputModel):
    id: str
    name: str
    slug: str
    """The workspace's identifier in console URLs and CLI commands."""
    plan: str | None


class Workspaces(Listing):
    items: list[Workspace]


def list_workspaces(actor: Operator, query: PageQuery) -> Workspaces:
    """List your app's workspaces, newest first."""
    statement = service.select_workspaces().where(models.Workspace.external_id.is_not(None))
    page = fetch_page(statement, models.Workspace.created_at, query.cursor, query.limit)
    return Workspaces(items=list(map(_serialize_workspace, page.items)), next=page.next)


def get_workspace(actor: Operator, external_workspace_id: WorkspaceId) -> Workspace:
    """Read a workspace."""
    return _serialize_workspace(get_external_workspace(external_workspace_id))


def put_workspace(actor: Operator, external_workspace_id: WorkspaceId, body: WorkspaceChange) -> Workspace:
    """Create a workspace, rename it or change its plan."""
    existing_workspace = provisioning.find_external_workspace(external_workspace_id)
    name = body.name or (existing_workspace.name if existing_workspace else external_workspace_id)
    workspace = provisioning.put_workspace(external_workspace_id, name, actor)
    if "plan" in body.model_fields_set:
        plans.assign_plan(workspace, body.plan, actor)
    return _serialize_workspace(workspace)


def remove_workspace(actor: Operator, external_workspace_id: WorkspaceId) -> None:
    """Remove a workspace, with its members, keys and connections."""
    provisioning.remove_workspace(external_workspace_id, actor)


def _serialize_workspace(row: models.Workspace) -> Workspace:
    return Workspace(id=str(row.external_id), name=row.name, slug=row.slug, plan=row.plan_name)
