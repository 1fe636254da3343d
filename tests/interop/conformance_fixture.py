"""The tools, resources and prompts that the conformance suite requests by name, as a Python resource."""

import asyncio
import base64
import io
import wave
from typing import Annotated

import mcp_types
import segno
from mcp.server.mcpserver import Audio, Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.prompts.base import UserMessage
from mcp.server.mcpserver.tools import Tool
from mcp.shared.exceptions import MCPError
from pydantic import Field

STRING_SCHEMA = {"type": "string"}

tools = {}


def register_tool(*names):
    """The suite requires a description. Every tool is read-only, so none gets a `confirm` argument."""

    def add_tools(function):
        annotations = mcp_types.ToolAnnotations(read_only_hint=True)
        for name in names:
            tools[name] = Tool.from_function(
                function, name, description=name, annotations=annotations, structured_output=False
            )
        return function

    return add_tools


def build_png():
    segno.make("fixture").save(buffer := io.BytesIO(), kind="png")
    return buffer.getvalue()


def build_embedded_resource(uri):
    return mcp_types.EmbeddedResource(
        resource=mcp_types.TextResourceContents(uri=uri, mime_type="text/plain", text=uri)
    )


def build_elicitation(field_name, field_type="string"):
    schema = {"type": "object", "properties": {field_name: {"type": field_type}}, "required": [field_name]}
    return mcp_types.ElicitRequest(
        params=mcp_types.ElicitRequestFormParams(message=f"{field_name}?", requested_schema=schema)
    )


def build_sampling_request():
    message = mcp_types.SamplingMessage(role="user", content=mcp_types.TextContent(text="Say a word."))
    return mcp_types.CreateMessageRequest(
        params=mcp_types.CreateMessageRequestParams(messages=[message], max_tokens=9)
    )


def require_input(context, request_state=None, **input_requests):
    """Return `input_required` until each of `input_requests` has a response, then echo the responses."""
    responses = context.input_responses or {}
    if input_requests.keys() <= responses.keys() and context.request_state == request_state:
        return f"state-ok: {responses}"
    return mcp_types.InputRequiredResult(input_requests=input_requests, request_state=request_state)


@register_tool("test_simple_text")
def get_text():
    return "Plain text."


@register_tool("test_image_content")
def get_image():
    return Image(data=build_png(), format="png")


@register_tool("test_audio_content")
def get_audio():
    with wave.open(buffer := io.BytesIO(), "wb") as wave_writer:
        wave_writer.setparams((1, 1, 8000, 0, "NONE", ""))
        wave_writer.writeframes(bytes(8))
    return Audio(data=buffer.getvalue(), format="wav")


@register_tool("test_embedded_resource")
def get_embedded_resource():
    return build_embedded_resource("test://embedded-resource")


@register_tool("test_multiple_content_types")
def get_mixed_content():
    return [
        "Three kinds.",
        Image(data=build_png(), format="png"),
        build_embedded_resource("test://mixed-content-resource"),
    ]


@register_tool("test_error_handling")
def raise_tool_error():
    raise ToolError("This tool always fails.")


@register_tool("test_tool_with_progress")
async def report_progress(context: Context):
    for progress in (0, 50, 100):
        await context.report_progress(progress, 100)
        await asyncio.sleep(0.05)
    return "Done."


@register_tool("test_tool_with_logging", "test_logging_tool")
async def log_three_lines(context: Context):
    for line in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        await context.info(line)
        await asyncio.sleep(0.05)
    return "Done."


@register_tool("test_custom_header")
def echo_region(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})] = ""):
    return region


@register_tool("json_schema_2020_12_tool")
def echo_name(name: str = ""):
    return name


tools["json_schema_2020_12_tool"].parameters = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"city": STRING_SCHEMA}}},
    "properties": {
        "name": STRING_SCHEMA,
        "phone": STRING_SCHEMA,
        "email": STRING_SCHEMA,
        "address": {"$ref": "#/$defs/address"},
    },
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}


@register_tool("test_missing_capability")
def require_sampling(context: Context):
    if not (context.client_capabilities and context.client_capabilities.sampling):
        error_data = {"requiredCapabilities": {"sampling": {}}}
        raise MCPError(mcp_types.MISSING_REQUIRED_CLIENT_CAPABILITY, "This tool needs sampling.", error_data)
    return "The client can sample."


@register_tool("test_streaming_elicitation", "test_input_required_result_elicitation")
def elicit_name(context: Context):
    return require_input(context, user_name=build_elicitation("name"))


@register_tool("test_input_required_result_sampling")
def request_sampling(context: Context):
    return require_input(context, capital_question=build_sampling_request())


@register_tool("test_input_required_result_list_roots")
def request_roots(context: Context):
    return require_input(context, client_roots=mcp_types.ListRootsRequest())


@register_tool("test_input_required_result_request_state", "test_input_required_result_tampered_state")
def elicit_confirmation(context: Context):
    return require_input(context, "asked", confirm=build_elicitation("ok", "boolean"))


@register_tool("test_input_required_result_multiple_inputs")
def request_multiple_inputs(context: Context):
    return require_input(
        context,
        "asked",
        user_name=build_elicitation("name"),
        greeting=build_sampling_request(),
        client_roots=mcp_types.ListRootsRequest(),
    )


@register_tool("test_input_required_result_multi_round")
def elicit_in_two_rounds(context: Context):
    if context.request_state is None:
        return require_input(context, "first", step1=build_elicitation("name"))
    return require_input(context, "second", step2=build_elicitation("color"))


@register_tool("test_input_required_result_capabilities")
def request_supported_inputs(context: Context):
    requests = {"sampling": build_sampling_request(), "elicitation": build_elicitation("name")}
    supported_requests = {
        capability: request
        for capability, request in requests.items()
        if getattr(context.client_capabilities, capability)
    }
    return require_input(context, **supported_requests)


async def accept_log_level(context, params):
    return mcp_types.EmptyResult()


server = MCPServer("conformance", version="1", tools=list(tools.values()))
# MCPServer advertises logging to legacy clients only if it has this handler, for which it has no decorator.
server.streamable_http_app()  # Creates `session_manager`, the public reference to the low-level server.
server.session_manager.app.add_request_handler(
    "logging/setLevel", mcp_types.SetLevelRequestParams, accept_log_level
)


def register_prompt(name):
    return server.prompt(name, description=name)


@server.resource("test://static-text", description="Text", mime_type="text/plain")
def read_static_text():
    return "Plain text."


@server.resource("test://static-binary", description="An image", mime_type="image/png")
def read_static_binary():
    return build_png()


@server.resource("test://template/{id}/data", description="One record", mime_type="application/json")
def read_record(id: str):
    return {"id": id}


@register_prompt("test_simple_prompt")
def get_text_prompt():
    return "Plain text."


@register_prompt("test_prompt_with_arguments")
def format_prompt_arguments(arg1: str, arg2: str):
    return f"{arg1} and {arg2}"


@register_prompt("test_prompt_with_embedded_resource")
def get_resource_prompt(resourceUri: str):
    return [UserMessage(build_embedded_resource(resourceUri))]


@register_prompt("test_prompt_with_image")
def get_image_prompt():
    return [
        UserMessage(
            mcp_types.ImageContent(data=base64.b64encode(build_png()).decode(), mime_type="image/png")
        )
    ]


@register_prompt("test_input_required_result_prompt")
def elicit_prompt_context(context: Context):
    return require_input(context, user_context=build_elicitation("context"))


@server.completion()
async def complete_argument(reference, argument, context):
    return mcp_types.Completion(
        values=[word for word in ("paris", "park") if word.startswith(argument.value)]
    )
