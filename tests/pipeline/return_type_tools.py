"""Tools that return their argument under each return type, on a server for each call path."""

import traceback
from typing import Annotated, Any, TypedDict

from mcp.server import Extension, MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.exceptions import MCPError
from pydantic import AfterValidator, BaseModel, Field, RootModel

from gatelatch_resource.toolkit import ToolFailure

READ_ANNOTATIONS = {"readOnlyHint": True}


class Part(BaseModel):
    name: str = Field("bolt", alias="partName")
    count: int | None = None


class PartWithCustomDump(Part):
    def model_dump(self, **options):
        return super().model_dump(exclude={"count"}, **options)


class Row(TypedDict, total=False):
    name: str


RETURN_TYPES = {
    "unannotated": None,
    "any": Any,
    "string": str,
    "float": float,
    "optional": int | None,
    "mapping": dict[str, Any],
    "strings": list[str],
    "mappings": list[dict[str, Any]],
    "model": Part,
    "custom_dump": PartWithCustomDump,
    "models": list[Part],
    "root_model": RootModel[list[Any]],
    "typed_dict": Row,
}


def build_server(**options):
    server = MCPServer("return-types", **options)
    for name, return_type in RETURN_TYPES.items():

        async def unwrap_value(wrapped: list[Any]):
            return wrapped[0]

        unwrap_value.__annotations__ |= {"return": return_type} if return_type else {}
        server.tool(name=name, annotations=READ_ANNOTATIONS)(unwrap_value)

    @server.tool(annotations=READ_ANNOTATIONS)
    async def remove_self() -> str:
        server.remove_tool("remove_self")
        return "last result"

    @server.tool(annotations=READ_ANNOTATIONS)
    def raise_exception(name: str) -> None:
        raise {
            "ToolFailure": ToolFailure("conflict", "Stale.", {"name": "Changed."}, outcome_unknown=True),
            "ToolError": ToolError("Locked."),
            "MCPError": MCPError(-32602, "Rejected."),
            "RuntimeError": RuntimeError("a secret"),
        }[name]

    @server.resource("note://broken")
    def read_broken_note() -> str:
        raise RuntimeError("a secret")

    @server.tool(annotations=READ_ANNOTATIONS)
    async def read_nested_resource(context: Context) -> None:
        await context.read_resource("note://broken")

    @server.tool(annotations=READ_ANNOTATIONS)
    def validate_name(name: Annotated[str, AfterValidator(int)]) -> None:
        pass

    @server.tool(annotations=READ_ANNOTATIONS)
    async def get_stack() -> list[str]:
        return [frame.name for frame in traceback.extract_stack()]

    return server


async def forward_request(context, call_next):
    return await call_next(context)


class ForwardingExtension(Extension):
    identifier = "com.example/forwarding"

    async def intercept_tool_call(self, params, ctx, call_next):
        return await call_next(ctx)


direct = build_server()
middleware = build_server(middleware=[forward_request])
extension = build_server(extensions=[ForwardingExtension()])
