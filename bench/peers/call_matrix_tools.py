"""The same operations as MCP tools and as a REST API, for bench/call_matrix.py."""

from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

server = MCPServer("call-matrix", log_level="WARNING")
READ_ANNOTATIONS = {"readOnlyHint": True}


@server.tool(annotations=READ_ANNOTATIONS)
async def get_text(size: int, unit: str = "x") -> str:
    return unit * size


@server.tool(annotations=READ_ANNOTATIONS)
async def get_rows(count: int) -> list[dict[str, Any]]:
    return [{"id": number, "name": f"Row {number}"} for number in range(count)]


@server.tool(annotations=READ_ANNOTATIONS)
def run_in_thread() -> str:
    return "done"


@server.tool(annotations=READ_ANNOTATIONS)
async def run_with_context(context: Context) -> str:
    return "done"


@server.tool(annotations={"destructiveHint": False})
async def write_notes(idempotency_key: str = "", body: dict[str, list[dict[str, str]]] | None = None) -> str:
    return "done"


def create_mcp_app():
    return server.streamable_http_app(stateless_http=True, json_response=True)


def create_rest_app():
    async def handle_text(request):
        query = request.query_params
        return JSONResponse({"text": await get_text(int(query["size"]), query.get("unit", "x"))})

    async def handle_rows(request):
        return JSONResponse(await get_rows(int(request.query_params["count"])))

    async def handle_write(request):
        return JSONResponse({"bytes": len(await request.body())})

    return Starlette(
        routes=[
            Route("/text", handle_text),
            Route("/rows", handle_rows),
            Route("/write", handle_write, methods=["POST"]),
        ]
    )


if __name__ == "__main__":
    server.run()
