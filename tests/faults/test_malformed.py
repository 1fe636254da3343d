"""Fuzzing of both servers: no input causes a 500, a hang or a crash. No input names a non-loopback host."""

import inspect
import json
import re
import socket
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from gatelatch.join_token import parse_join_token
from gatelatch.project import Project
from gatelatch_auth.app import create_app
from gatelatch_auth.core.change_feed import publish_invalidation
from gatelatch_auth.core.instance_state import get_instance_state
from gatelatch_auth.domain.accounts.service import get_user
from gatelatch_shared.backchannel_schema import ALL_SUBJECTS
from support.instance import DELETE, HTTP, READ, WRITE
from support.mcp_http import LEGACY, MODERN, build_request
from support.oauth import REDIRECT, BrowserClient, FormInputs, OAuthClient

EDGE_CASE_STRINGS = [
    *("", " ", "\0", "a\0b", "\r\nX: y", "%", "%ff", "'", '"', "\\", "../..", "{{7*7}}", "\u202e", "𝟗", "²"),
    *("-1", "0", "1", "on", "nan", "inf", "1e999", "9" * 30, "9" * 5000, "x" * 3000),
    *("0000-00-00", "9999-12-31"),
    *("[]", "{}", "null", "[" * 2000, "e30.e30.", "a.b.c", "http://[", "http://localhost:99999", "glr_a_b.c"),
]
HEADER_NAMES = [
    *("Authorization", "Content-Type", "Accept", "Origin", "Cookie", "X-Forwarded-For", "X-Request-Id"),
    *("X-Api-Key", "MCP-Protocol-Version", "Mcp-Method", "Mcp-Name", "Gatelatch-Mode"),
    *("User-Agent", "Referer"),
]
MCP_METHODS = [
    *("initialize", "ping", "server/discover", "tools/list", "resources/list", "resources/read"),
    *("prompts/get", "resources/templates/list", "prompts/list", "completion/complete"),
    *("logging/setLevel", "notifications/cancelled"),
]
MCP_PARAM_NAMES = ["name", "uri", "cursor", "ref", "argument", "arguments", "protocolVersion", "level"]
CHUNKED_HEADER_LINE = b"Transfer-Encoding: chunked"
RAW_HEADER_LINES = [
    *(b"Content-Length: -1", b"Content-Length: 1e3", b"Content-Length: 1\r\nContent-Length: 2"),
    *(b": x", b" folded", CHUNKED_HEADER_LINE, b"Transfer-Encoding: x"),
    *(b"Upgrade: h2c\r\nConnection: Upgrade", b"Host: \xff", b"Expect: 100-continue"),
    *(b"SCRIPT_NAME: /x", b"A\0: b"),
]
RAW_TARGETS = [b"/oauth/token", b"/mcp", b"*", b"/\xff", b"//", b"/%", b"/%00", b"http://[", b"?"]

strings = st.sampled_from(EDGE_CASE_STRINGS) | st.text(
    st.characters(codec="utf-8", exclude_characters=":"), max_size=20
)
json_values = st.recursive(
    strings | st.none() | st.booleans() | st.floats() | st.integers(-(10**30), 10**30) | st.just("\ud800"),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(strings, children, max_size=3),
    max_leaves=5,
)
header_values = st.sampled_from(
    [b"Basic \xff", b"Basic AA==", b"Basic ADpi", b"Bearer", b"Bearer \xe9", b"=?base64?/w==?=", b"http://["]
)
header_values |= st.from_regex(rb"[!-~\x80-\xff]{1,30}", fullmatch=True)
header_dicts = st.dictionaries(st.sampled_from(HEADER_NAMES), header_values, max_size=1)


def limit_examples(count):
    return settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


def mutate_fields(valid_fields, replacement_values):
    """Replace at most three of `valid_fields`, so that a request passes the first validation steps."""
    replacements = st.dictionaries(st.sampled_from(sorted(valid_fields)), replacement_values, max_size=3)
    return replacements.map(lambda replaced_fields: valid_fields | replaced_fields)


@pytest.fixture(autouse=True)
def crash_check(cluster):
    """gunicorn replaces a crashed worker, so a crash shows as a changed process ID."""
    initial_pids = cluster.list_node_pids()
    yield
    assert all(node.is_ready() for node in cluster.nodes)
    assert cluster.list_node_pids() == initial_pids


def build_valid_fields(cluster, owner):
    oauth_client = OAuthClient(cluster)
    tokens = oauth_client.obtain_tokens(owner)
    return {
        "client_id": oauth_client.client_id,
        "redirect_uri": REDIRECT,
        "response_type": "code",
        "code_challenge": "a" * 43,
        "code_challenge_method": "S256",
        "code_verifier": "a" * 43,
        "code": "a",
        "state": "a",
        "resource": cluster.mcp_url,
        "scope": READ,
        "refresh_token": tokens["refresh_token"],
        "token": tokens["access_token"],
        "workspace": owner.workspace,
        "key_id": cluster.create_key(owner)["id"],
        "email": "someone@example.com",
        "role": "viewer",
    }


def find_field_names(app, rule):
    """Return the route's path parameters, and the string keys that its view's module reads."""
    source = inspect.getsource(inspect.getmodule(app.view_functions[rule.endpoint]))
    keys = re.findall(r'[(\[]"([a-z_]+)"[,)\]]', source)
    return sorted({*keys, *rule.arguments, "redirect_uris", "client_assertion"})


def list_routes(app):
    """Return each rule and method. Destructive routes are last, since the others need what they delete."""
    routes = [
        (rule, method)
        for rule in app.url_map.iter_rules()
        for method in sorted(rule.methods - {"HEAD", "OPTIONS"})
    ]
    return sorted(routes, key=lambda route: bool(re.search("remove|delete|leave|revoke", route[0].rule)))


def test_malformed_requests_cause_no_authorization_server_error(cluster, owner):
    with cluster.open_auth_transaction():
        get_user(owner.email).operator = True
    app, node = create_app(Project(cluster.config).settings), cluster.auth_nodes[0]
    common_fields = build_valid_fields(cluster, owner)
    join_token = parse_join_token(
        cluster.run_command("enrol", "remote", "--url", "http://localhost:9", "--workspace", owner.workspace)
    )
    metadata = HTTP.get(f"{cluster.auth_url}/.well-known/oauth-authorization-server").json()
    management_credential = cluster.run_command("management", "create", "--name", "App", "--json")[
        "credential"
    ]
    cluster.secrets |= {management_credential, join_token.credential}
    failed_request_ids = {}

    def fuzz_route(browser_client, rule, method):
        valid_fields = dict.fromkeys(find_field_names(app, rule), "1") | common_fields
        page = browser_client.get("/account", follow_redirects=True)
        if page.url.path == "/sign-in":  # An earlier route ended the session.
            browser_client.sign_in(owner.email, owner.password)
            page = browser_client.get("/account", follow_redirects=True)
        is_backchannel, is_management = map(rule.endpoint.startswith, ("backchannel", "management"))

        @limit_examples(80 if rule.rule.startswith("/oauth") else 12)
        @given(
            mutate_fields(valid_fields, strings),
            st.sampled_from(metadata["grant_types_supported"]),
            header_dicts,
            st.sampled_from(["form", "form", "form", "json"]),
            st.data(),
        )
        def send_request(fields, grant_type, headers, body_format, data):
            path = re.sub(r"<(?:\w+:)?(\w+)>", lambda match: quote(fields[match[1]], safe=""), rule.rule)
            fields = {"grant_type": grant_type} | fields
            if is_management:
                headers = {"Authorization": f"Bearer {management_credential}"} | headers
            if method == "GET":
                body = {}
            elif body_format == "json" or is_management:
                body = {
                    "content": json.dumps(data.draw(mutate_fields(valid_fields, json_values) | json_values))
                }
                headers = {"Content-Type": "application/json"} | headers
            else:
                body = {"data": FormInputs(page).hidden_fields | fields}
            response = browser_client.request(
                method,
                f"http://localhost:{node.port}{path}",
                params=fields if method == "GET" or "authorize" in path else None,
                headers=headers,
                auth=(join_token.resource_id, join_token.credential) if is_backchannel else None,
                **body,
            )
            if response.status_code >= 500:
                failed_request_ids[f"{method} {rule}"] = response.headers.get("X-Request-Id")

        send_request()

    routes = list_routes(app)
    assert len(routes) > 50
    try:
        with BrowserClient(cluster, owner) as browser_client:
            for rule, method in routes:
                fuzz_route(browser_client, rule, method)
    finally:
        with cluster.open_auth_transaction():
            get_instance_state().mcp_enabled = True
            publish_invalidation(ALL_SUBJECTS)
        cluster.run_command("resource", "remove", "remote")
    assert not failed_request_ids, f"{failed_request_ids}: see {node.log_path}"


def test_malformed_messages_cause_no_resource_server_error(cluster, owner):
    mcp_client = cluster.create_node_clients(cluster.create_key(owner, READ, WRITE, DELETE)["key"])[0]
    tools = mcp_client.list_tools()

    def assert_no_server_error(message, headers):
        headers = {"Content-Type": "application/json"} | mcp_client.headers | headers
        response = HTTP.post(mcp_client.url, content=json.dumps(message), headers=headers)
        assert response.status_code < 500, response.text
        assert b"-32603" not in response.content, response.text  # JSON-RPC's internal error.

    @limit_examples(300)
    @given(
        st.sampled_from(MCP_METHODS),
        mutate_fields(dict.fromkeys(MCP_PARAM_NAMES, "a"), json_values),
        st.sampled_from([MODERN, LEGACY]),
        header_dicts,
        st.data(),
    )
    def fuzz_methods(method, params, version, headers, data):
        message, routing_headers = build_request(method, {"name": "a"}, version)
        message["params"] |= params
        message = data.draw(st.just(message) | mutate_fields(message, json_values))
        assert_no_server_error(message, routing_headers | headers)

    @limit_examples(500)
    @given(st.sampled_from(sorted(tools)), st.data())
    def fuzz_tools(name, data):
        schema = tools[name]["inputSchema"]
        argument_names = st.sampled_from([*schema.get("properties", ()), "other"])
        arguments = dict.fromkeys(schema.get("required", ()), "a")
        arguments |= data.draw(st.dictionaries(argument_names, strings | json_values, max_size=2))
        assert_no_server_error(*build_request("tools/call", {"name": name, "arguments": arguments}))

    @limit_examples(100)
    @given(
        st.sampled_from(["GET", "POST", "OPTIONS", "DELETE"]),
        st.sampled_from(["/", "/.well-known/oauth-protected-resource/"]),
        strings,
        header_dicts,
        st.binary(),
    )
    def fuzz_paths(method, prefix, suffix, headers, body):
        for path in (prefix + quote(suffix, safe=""), prefix + "mcp"):
            url = cluster.resource_nodes[0].url + path
            assert (
                HTTP.request(method, url, headers=mcp_client.headers | headers, content=body).status_code
                < 500
            )

    fuzz_methods()
    fuzz_tools()
    fuzz_paths()
    assert cluster.wait_for_call_records(owner, "find_inventory")  # No record has blocked the outbox.


@pytest.mark.parametrize("server", ["auth", "resource"])
def test_malformed_http_gets_a_response_below_500(cluster, server):
    node = (cluster.auth_nodes if server == "auth" else cluster.resource_nodes)[0]

    @limit_examples(150)
    @given(
        st.sampled_from([b"POST", b"GET", b"CONNECT", b"g\0"]),
        st.sampled_from(RAW_TARGETS),
        st.lists(st.sampled_from(RAW_HEADER_LINES), max_size=3),
        st.binary(),
    )
    def send_request(method, target, header_lines, body):
        if CHUNKED_HEADER_LINE in header_lines:
            body += b"\0"  # An invalid chunk size. The server would wait for the rest of an incomplete one.
        request_line = b"%b %b HTTP/1.1" % (method, target)
        with (
            socket.create_connection(("127.0.0.1", node.port), timeout=10) as connection,
            connection.makefile("rb") as response,
        ):
            connection.sendall(b"\r\n".join([request_line, b"Host: localhost", *header_lines, b"", body]))
            status_line = response.readline()
            while status_line.startswith((b"HTTP/1.1 100 ", b"\r\n")):
                status_line = response.readline()
        assert re.match(rb"HTTP/1.1 [234]\d\d ", status_line)

    send_request()
