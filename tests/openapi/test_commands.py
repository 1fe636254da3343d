"""`gatelatch tools`, and the lifecycle of a resource from `add` to `remove`."""

import json

import pytest

from openapi.documents import (
    BOOLEAN,
    STRING,
    build_document,
    build_object_schema,
    build_operation,
    build_parameter,
)
from support.concurrency import wait_until

ROUTES = {
    "GET /notes": build_operation("listNotes"),
    "POST /notes": build_operation("createNote", body=build_object_schema(title=STRING, private=BOOLEAN)),
    "GET /tokens": build_operation("listTokens"),
}


@pytest.fixture
def document_path(tmp_path):
    (path := tmp_path / "api.json").write_text(json.dumps(build_document(ROUTES)))
    return path


def get_names(items):
    return [item["name"] for item in items]


def test_preview_lists_every_operation_as_served_or_withheld(instance, document_path):
    preview = instance.run_command("tools", "--openapi", document_path, "--json")
    assert (get_names(preview["tools"]), get_names(preview["withheld"])) == (
        ["list_notes"],
        ["create_note", "list_tokens"],
    )
    preview = instance.run_command(
        "tools", "--openapi", document_path, "--allow-writes", "--set", "search=true", "--json"
    )
    assert get_names(preview["tools"]) == ["list_notes", "create_note"] and len(preview["search_tools"]) == 4
    assert "1 served, 2 withheld. Listing: " in instance.run_command("tools", "--openapi", document_path)


def test_preview_ignores_server_settings_in_environment(instance, document_path, monkeypatch):
    monkeypatch.setenv("GATELATCH_SIGNIN__HANDOVER__SECRET", "s" * 40)
    assert get_names(instance.run_command("tools", "--openapi", document_path, "--json")["tools"]) == [
        "list_notes"
    ]


def test_running_server_changes_tools_only_after_resource_update(
    instance, client_factory, api, document_path
):
    def build_add_command(*options):
        return ("resource", "add", "added", "--openapi", document_path, "--base-url", api.url, *options)

    snapshot_path = instance.directory / "data/snapshots/added.json"
    assert (
        "missing" in instance.run_failing_command(*build_add_command("--workspace", "missing"))
        and not snapshot_path.exists()
    )
    assert "--allow-writes" in instance.run_command(*build_add_command("--workspace", "acme"))
    client = client_factory("added", "read", "write")
    assert list(client.list_tools()) == ["list_notes"]

    changed_routes = {
        "GET /notes": build_operation("listNotes", build_parameter("q")),
        "GET /admin": build_operation("getAdmin"),
    }
    document_path.write_text(
        json.dumps(build_document(ROUTES | changed_routes | {"GET /tags": build_operation("listTags")}))
    )
    original_contents = snapshot_path.read_bytes(), instance.config.read_bytes()
    lines = instance.run_command(
        "resource", "update", "added", "--expose", "list_tokens", "--dry-run"
    ).splitlines()
    assert lines[0].startswith("! get_admin is withheld")
    assert lines[1:] == ["~ list_notes: argument q changed", "+ list_tags (read)", "+ list_tokens (read)"]
    assert "unknown" in instance.run_failing_command(
        "resource", "update", "added", "--set", "tools.unknown.risk=read"
    )
    assert (snapshot_path.read_bytes(), instance.config.read_bytes()) == original_contents

    instance.run_command("resource", "update", "added")
    wait_until(lambda: "list_tags" in client.list_tools())
    instance.run_command("resource", "update", "added", "--allow-writes", "--set", "pin.body.private=true")
    # Only a worker that has reloaded the config serves create_note, so any request comes from one.
    wait_until(lambda: client.send_tool_call("create_note", body={"title": "a"}) and api.requests)
    assert api.last_request.json == {"title": "a", "private": True}
    instance.run_command("resource", "remove", "added")
    assert not snapshot_path.exists()


def test_all_workspaces_without_caller_identity_is_rejected(instance, api, document_path):
    command = (
        "resource",
        "add",
        "all",
        "--all-workspaces",
        "--openapi",
        document_path,
        "--base-url",
        api.url,
    )
    assert "who is calling" in instance.run_failing_command(*command)
    assert "all" not in get_names(instance.run_command("resource", "list", "--json")["items"])


def test_document_is_fetched_from_url_without_following_refs(instance, api):
    api.set_response(
        build_document(ROUTES | {"PUT /a": build_operation("putA", body={"$ref": f"{api.url}/other.json"})})
    )
    preview = instance.run_command("tools", "--openapi", f"{api.url}/api.json", "--allow-writes", "--json")
    assert get_names(preview["tools"]) == ["list_notes", "create_note"] and len(api.requests) == 1
    api.set_response(b"<!doctype html>", media_type="text/html")
    assert "is a web page" in instance.run_failing_command("tools", "--openapi", f"{api.url}/docs")
    api.set_response({}, 401)
    stderr = instance.run_failing_command("tools", "--openapi", f"{api.url}/api.json?key=s3cret")
    assert "401" in stderr and "s3cret" not in stderr
