"""Seed data of every kind, and the assertion that a copy of the instance contains all of it."""

from support.concurrency import wait_until
from support.instance import HTTP, READ, WRITE, UserAccount
from support.mcp_http import McpClient
from support.oauth import BrowserClient, OAuthClient

INVENTORY_RECORDS = {
    "idempotency_key": "first",
    "locations": [
        {"key": "shed", "name": "Shed"},
        {"key": "rack", "name": "Étagère", "parent_key": "shed"},
    ],
    "items": [{"key": "saw", "name": "Tenon saw \\ 鋸", "attributes": {"teeth": 14}}],
    "holdings": [{"item_key": "saw", "location_key": "rack", "quantity": "2.5"}],
}


def seed_instance(instance):
    """Returns, as JSON, what `assert_seed_data_intact` needs."""
    owner, oauth_client = instance.create_user(), OAuthClient(instance)
    key, revoked = (
        instance.create_key(owner, READ, WRITE, options=("--expires", "10y"))["key"],
        instance.create_key(owner),
    )
    instance.run_command("key", "revoke", revoked["id"])
    tokens = oauth_client.obtain_tokens(owner, READ)
    write_result = McpClient(instance.mcp_url, key).call_tool("bulk_upsert_inventory", **INVENTORY_RECORDS)
    wait_until(lambda: any(record["tool"] for record in instance.get_audit_records(owner.workspace)))
    return {
        "owner": vars(owner),
        "key": key,
        "revoked": revoked["key"],
        "client_id": oauth_client.client_id,
        "refresh_token": tokens["refresh_token"],
        "answer": write_result,
        "audit": [record["id"] for record in instance.get_audit_records(owner.workspace)],
        "signing_key": HTTP.get(f"{instance.auth_url}/oauth/jwks").json()["keys"][0],
    }


def assert_seed_data_intact(instance, contents):
    owner, mcp = UserAccount(**contents["owner"]), McpClient(instance.mcp_url, contents["key"])
    (row,) = mcp.call_tool("find_inventory", query="tenon")["items"]
    assert (row["item_key"], row["location_key"], row["quantity"]) == ("saw", "rack", "2.5")
    assert INVENTORY_RECORDS["items"][0]["name"] in row.values()
    assert mcp.call_tool("bulk_upsert_inventory", **INVENTORY_RECORDS) == contents["answer"]
    mcp.call_tool("bulk_upsert_inventory", idempotency_key="next", items=[{"key": "awl", "name": "Bradawl"}])
    assert mcp.call_tool("find_inventory", query="bradawl")["count"] == 1
    assert McpClient(instance.mcp_url, contents["revoked"]).get_status() == 401
    tokens = OAuthClient(instance, contents["client_id"]).refresh_tokens(contents["refresh_token"]).json()
    assert list(
        McpClient(instance.mcp_url, tokens["access_token"]).call_tool("find_inventory", query="tenon")[
            "items"
        ]
    ) == [row]
    assert {record["id"] for record in instance.get_audit_records(owner.workspace)} >= set(contents["audit"])
    assert contents["signing_key"] in HTTP.get(f"{instance.auth_url}/oauth/jwks").json()["keys"]
    BrowserClient(instance, owner).close()
