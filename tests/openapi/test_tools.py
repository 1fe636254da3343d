"""The names and schemas of the tools that are generated from a document."""

import json
import re
from pathlib import Path

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatelatch_resource.pipeline.tool_registry import ToolRegistry
from gatelatch_shared.errors import UserError
from openapi.documents import (
    INTEGER,
    STRING,
    build_document,
    build_object_schema,
    build_operation,
    build_parameter,
    build_ref,
    load_tools,
)

# Third-party documents, which the repository does not include. They are optional, in ../shared/openapi.
SAMPLES_DIRECTORY = Path(__file__).parents[3] / "shared/openapi"
OPERATION_COUNTS = {
    "airflow.yaml": 110,
    "discord.json": 242,
    "gitea.json": 467,
    "harbor.yaml": 203,
    "kratos.yaml": 56,
    "museum.yaml": 8,
    "netbox.yaml": 1124,
    "oai-tictactoe.yaml": 3,
    "petstore.yaml": 19,
    "twilio.json": 197,
}


def assert_valid_tools(loaded):
    for tool in ToolRegistry(loaded.toolset).tools.values():
        schema = tool.definition["inputSchema"]
        assert re.fullmatch("[a-z][a-z0-9_]{0,49}", tool.name)
        assert schema["type"] == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf"}
        assert all(re.fullmatch("[a-zA-Z0-9_.-]{1,64}", key) for key in schema["properties"])
        assert tool.definition["description"]
        jsonschema_rs.Draft202012Validator(schema)


@pytest.mark.skipif(
    not SAMPLES_DIRECTORY.is_dir(), reason=f"no third-party OpenAPI documents in {SAMPLES_DIRECTORY}"
)
@pytest.mark.parametrize("name", OPERATION_COUNTS)
def test_every_operation_of_real_document_is_valid_tool_or_withheld(tmp_path, name):
    loaded = load_tools(tmp_path, openapi=str(SAMPLES_DIRECTORY / name), search=False)
    assert len(loaded.tools.keys() | loaded.withheld.keys()) == OPERATION_COUNTS[name]
    assert not [reason for reason in loaded.withheld.values() if not re.search("expose|permit", reason)]
    assert_valid_tools(loaded)


def test_tool_names_are_snake_case_bounded_and_order_independent(tmp_path):
    routes = {
        "GET /a": build_operation("getHTTPProxyIDs"),
        "GET /api/v3/hosts/{hostId}": {},
        "GET /b": build_operation("list"),
        "GET /c": build_operation("List"),
        "GET /d": build_operation("3dModels"),
        "GET /e": build_operation("一覧"),
        "GET /f": build_operation("searchOperations"),
        "GET /g": build_operation("long" * 20 + "G"),
        "GET /h": build_operation("long" * 20 + "H"),
    }
    names = list(load_tools(tmp_path, build_document(routes)).tools)
    short_names = [
        "get_http_proxy_ids",
        "get_api_v3_hosts_by_host_id",
        "get_b",
        "get_c",
        "get_3d_models",
        "get_e",
    ]
    assert names[:7] == [*short_names, "get_f"]
    assert names[7] != names[8] and len(names[7]) == 50
    assert list(load_tools(tmp_path, build_document(dict(reversed(routes.items())))).tools) == names[::-1]


@pytest.mark.parametrize(
    ("route", "risk", "is_idempotent"),
    [
        ("GET /notes", "read", True),
        ("HEAD /notes", "read", True),
        ("POST /notes", "write", False),
        ("PATCH /notes", "write", False),
        ("PUT /notes", "write", True),
        ("DELETE /notes", "delete", True),
        ("POST /notes/bulk-delete", "delete", False),
    ],
)
def test_risk_and_annotations_depend_on_http_method(tmp_path, route, risk, is_idempotent):
    loaded = load_tools(tmp_path, build_document({route: build_operation("act")}))
    assert loaded.tools["act"].risk == risk
    assert ("idempotency_key" in loaded.get_argument_schemas("act")) == (risk != "read")
    assert loaded.tools["act"].definition["annotations"] == {
        "readOnlyHint": risk == "read",
        "destructiveHint": risk == "delete",
        "idempotentHint": is_idempotent,
        "openWorldHint": True,
    }


CLOSED_OBJECT = {"additionalProperties": False}


@pytest.mark.parametrize(
    ("declared_schema", "expected_schema"),
    [
        (
            {"type": "string", "nullable": True, "enum": ["a"]},
            {"type": ["string", "null"], "enum": ["a", None]},
        ),
        ({"anyOf": [STRING, {"type": "null"}], "title": "T", "example": "x"}, {"type": ["string", "null"]}),
        ({"type": "string", "enum": [], "pattern": "(", "maxLength": "9"}, STRING | {"maxLength": 9}),
        (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, INTEGER | {"exclusiveMinimum": 0}),
        ({"type": "Int", "format": "int32"}, INTEGER),
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"type": "object"}, {"type": "object", "additionalProperties": True}),
        (
            INTEGER | {"oneOf": [{"const": 1, "title": "LOW"}, {"const": 2, "title": "HIGH"}]},
            INTEGER | {"enum": [1, 2], "description": "1=LOW, 2=HIGH"},
        ),
        (
            {
                "allOf": [
                    build_object_schema("a", a=STRING),
                    build_object_schema("a", "id", b=INTEGER, id=STRING | {"readOnly": True}),
                ]
            },
            build_object_schema("a", a=STRING, b=INTEGER) | CLOSED_OBJECT,
        ),
        (
            build_object_schema(a=STRING)
            | {"oneOf": [build_object_schema(b=STRING), build_object_schema(c=STRING)]},
            {
                "anyOf": [
                    build_object_schema(a=STRING, b=STRING) | CLOSED_OBJECT,
                    build_object_schema(a=STRING, c=STRING) | CLOSED_OBJECT,
                ]
            },
        ),
    ],
)
def test_schema_is_repaired_and_compacted(tmp_path, declared_schema, expected_schema):
    assert (
        load_tools(
            tmp_path, build_document({"POST /a": build_operation("a", body=declared_schema)})
        ).get_body_schema("a")
        == expected_schema
    )


def test_swagger_parameters_keep_their_types(tmp_path):
    ids_parameter = {"name": "ids", "in": "query", "type": "array", "items": INTEGER, "required": True}
    note_parameter = {"name": "note", "in": "body", "schema": {"$ref": "#/definitions/Note"}}
    paths = {
        "/notes/{id}": {
            "parameters": [{"name": "id", "in": "path"} | INTEGER],
            "post": build_operation("a", ids_parameter, note_parameter),
        }
    }
    loaded = load_tools(
        tmp_path,
        {"swagger": "2.0", "paths": paths, "definitions": {"Note": build_object_schema("id", id=STRING)}},
    )
    assert loaded.tools["a"].definition["inputSchema"]["required"] == ["id", "ids", "body"]
    assert loaded.get_argument_schemas("a")["id"] == INTEGER
    assert loaded.get_argument_schemas("a")["ids"] == {"type": "array", "items": INTEGER}
    assert loaded.get_body_schema("a") == build_object_schema("id", id=STRING) | CLOSED_OBJECT


def test_exponential_ref_expansion_is_bounded(tmp_path):
    schemas = {
        f"S{index}": build_object_schema(
            **{f"p{property_index}": build_ref(f"S{index + 1}") for property_index in range(30)}
        )
        for index in range(30)
    }
    union_schemas = {f"E{index}": {"anyOf": [build_ref(f"E{index + 1}")] * 9} for index in range(30)}
    routes = {
        "POST /a": build_operation("a", body=build_ref("S0")),
        "POST /b": build_operation("b", body=build_ref("E0")),
    }
    loaded = load_tools(
        tmp_path, build_document(routes, schemas=schemas | union_schemas | {"S30": STRING, "E30": STRING})
    )
    assert len(json.dumps(loaded.get_body_schema("a"))) < 5000
    assert "too large" in loaded.withheld["b"]


SCHEMA_TOKENS = """
    type properties items required enum const default allOf anyOf oneOf $ref additionalProperties nullable
    format pattern minimum exclusiveMaximum maxItems description readOnly prefixItems name in schema content
    style object array string null query path header application/json multipart/form-data a[] é
"""
TOKENS = st.sampled_from(SCHEMA_TOKENS.split())
ARBITRARY_JSON = st.recursive(
    TOKENS | st.sampled_from([None, True, False, -1, 2.5, "", "#/components/schemas/S", "#/paths"]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(TOKENS, children, max_size=4),
    max_leaves=12,
)


@settings(max_examples=100)
@given(node=ARBITRARY_JSON, component=ARBITRARY_JSON)
def test_arbitrary_operation_is_valid_tool_or_withheld(tmp_path_factory, node, component):
    routes = {
        "GET /valid": build_operation("valid"),
        "POST /body": build_operation("a", body=node, response=node),
        "POST /field": build_operation(
            "b", body=build_object_schema(x=node, y=build_ref("S")), media_type="multipart/form-data"
        ),
        "GET /schema": build_operation("c", build_parameter("q", schema=node)),
        "GET /parameter": build_operation("d", node),
        "PUT /parts": build_operation("e")
        | dict.fromkeys(["requestBody", "security", "tags", "responses"], node),
        "PUT /whole": node,
    }
    loaded = load_tools(tmp_path_factory.getbasetemp(), build_document(routes, schemas={"S": component}))
    assert "valid" in loaded.tools and len(loaded.tools) + len(loaded.withheld) == len(routes)
    assert_valid_tools(loaded)


def test_large_api_is_listed_as_search_tools(tmp_path):
    def get_listed_names(operation_count, **config):
        routes = {f"GET /n{index}": build_operation(f"n{index}") for index in range(operation_count)}
        return [
            name
            for name, tool in load_tools(tmp_path, build_document(routes), **config).tools.items()
            if tool.listed
        ]

    assert len(get_listed_names(100)) == 100
    assert get_listed_names(101) == ["search_operations", "describe_operation", "call_read_operation"]
    assert len(get_listed_names(101, search=False)) == 101


def test_operations_are_selected_by_tag_path_or_name(tmp_path):
    routes = {
        f"GET /{name}/x": build_operation(name, tags=[name.upper()]) for name in ("a", "b", "c", "cc", "d")
    }
    loaded = load_tools(tmp_path, build_document(routes), include=["tag:A", "/b/*", "c*"], exclude=["cc"])
    assert list(loaded.tools) == ["a", "b", "c"]
    assert loaded.withheld == {"cc": "It is in `exclude`.", "d": "It is not in `include`."}


@pytest.mark.parametrize(
    "setting", ["include", "exclude", "expose", "scope_tags", "forbid", "permit", "slashes", "pin"]
)
def test_setting_that_matches_nothing_fails_loading(tmp_path, setting):
    config = {setting: {"tpyo": 1} if setting == "pin" else ["tpyo"]}
    with pytest.raises(UserError, match=rf"resources\.api\.{setting}: .*tpyo"):
        load_tools(tmp_path, build_document({"GET /a": build_operation("a")}), **config)
