"""Operations on plans."""

from contextlib import suppress

from gatelatch_auth.core.actor import Operator
from gatelatch_auth.domain.workspaces import plans
from gatelatch_auth.management.schemas import InputModel, OutputModel
from gatelatch_shared.errors import NotFoundError


class PlanChange(InputModel):
    mcp: bool = True
    """Whether workspaces on this plan may use MCP."""
    monthly_calls: int | None = None
    """Tool calls for each workspace in a calendar month (UTC). Null means unlimited."""


class Plan(OutputModel):
    name: str
    mcp: bool
    monthly_calls: int | None


class Plans(OutputModel):
    items: list[Plan]


def list_plans(actor: Operator) -> Plans:
    """List the plans."""
    return Plans.model_validate({"items": plans.list_plans()})


def put_plan(actor: Operator, name: str, body: PlanChange) -> Plan:
    """Create or replace a plan."""
    return Plan.model_validate(plans.save_plan(name, actor, mcp=body.mcp, monthly_calls=body.monthly_calls))


def remove_plan(actor: Operator, name: str) -> None:
    """Remove a plan that is assigned to no workspace."""
    with suppress(NotFoundError):
        plans.remove_plan(name, actor)
