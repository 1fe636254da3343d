"""The teardown of `session_cluster` repeats this scan after the last test."""

from faults.leak_scan import find_leaks
from faults.traffic import is_tool_success, send_read
from support.oauth import BrowserClient, OAuthClient


def test_databases_logs_and_backup_contain_no_credential_or_argument(cluster, owner):
    oauth_client = OAuthClient(cluster, token_endpoint_auth_method="client_secret_post")
    with BrowserClient(cluster, owner) as browser_client:
        code = oauth_client.obtain_code(browser_client)
    cluster.secrets |= {code, oauth_client.registration["client_secret"]}
    assert oauth_client.redeem_code(code).is_success
    assert is_tool_success(send_read(cluster.create_agent(owner)))
    cluster.wait_for_call_records(owner, "find_inventory")
    assert find_leaks(cluster) == []
