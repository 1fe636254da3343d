"""Taskboard's customers and their tasks. They are kept in memory, so a restart resets them."""

from dataclasses import dataclass, field

from werkzeug.security import generate_password_hash

PLANS = {
    "free": {"mcp": False},
    "starter": {"monthly_calls": 3},
    "business": {"monthly_calls": 100_000},
}


@dataclass
class User:
    id: str
    email: str
    password_hash: str = generate_password_hash("taskboard")


@dataclass
class Organization:
    id: str
    name: str
    roles: dict[str, str]
    """Each member's role, by user ID."""
    tasks: list[str] = field(default_factory=list)
    plan: str = "business"


users = {
    user.id: user
    for user in (
        User("u1", "owner@acme.example"),
        User("u2", "owner@globex.example"),
        User("u3", "contractor@example.com"),
    )
}
organizations = {
    organization.id: organization
    for organization in (
        Organization("o1", "Acme", {"u1": "owner", "u3": "member"}, ["Order anvils"]),
        Organization("o2", "Globex", {"u2": "owner", "u3": "viewer"}, ["Book the launch venue"]),
    )
}


def list_organizations(user):
    return [organization for organization in organizations.values() if user.id in organization.roles]
