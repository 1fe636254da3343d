"""An MCP server on the SDK, for use as an upstream: over HTTP in this process, or as a command."""

import asyncio
import socket
import threading
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp_types import Completion, ToolAnnotations
from pydantic import BaseModel, Field
from starlette.responses import Response

READ_ANNOTATIONS, WRITE_ANNOTATIONS = (
    ToolAnnotations(read_only_hint=True),
    ToolAnnotations(destructive_hint=False),
)


class Colour(BaseModel):
    colour: str


def elicit_colour() -> Elicit[Colour]:
    return Elicit("Which colour?", Colour)


def create_notebook_server(notes):
    server = MCPServer("notebook", instructions="Keep notes short.", log_level="CRITICAL")

    @server.tool(annotations=READ_ANNOTATIONS, name="echo")
    async def echo_text(text: str) -> dict[str, str]:
        return {"text": text}

    @server.tool(annotations=READ_ANNOTATIONS, name="routed")
    async def echo_region(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
        return region

    @server.tool(annotations=READ_ANNOTATIONS, name="seen")
    async def get_request_details(context: Context) -> dict[str, object]:
        request = context.request_context
        return {"headers": dict(request.request.headers), "params": request.params}

    @server.tool(annotations=READ_ANNOTATIONS, name="count")
    async def report_three_steps(context: Context) -> str:
        for step in (1, 2, 3):
            await context.report_progress(step, 3, f"step {step}")
        return "counted"

    @server.tool(annotations=WRITE_ANNOTATIONS)
    async def add_note(text: str, seconds: float = 0) -> dict[str, int]:
        notes.append(text)
        await asyncio.sleep(seconds)
        return {"number": len(notes)}

    @server.tool(annotations=WRITE_ANNOTATIONS, name="paint")
    async def record_elicited_colour(selection: Annotated[Colour, Resolve(elicit_colour)]) -> str:
        notes.append(selection.colour)
        return f"painted {selection.colour}"

    @server.tool(name="burn")
    async def raise_runtime_error() -> str:
        raise RuntimeError("out of matches")

    @server.resource("note://first", name="first")
    def read_first_note() -> str:
        return "the first note"

    @server.resource("note://page/{number}", name="page")
    def read_page(number: str) -> str:
        return f"page {number}"

    @server.prompt(name="summarise")
    def build_summary_prompt(topic: str) -> str:
        return f"Summarise {topic}."

    @server.completion()
    async def complete_argument(ref, argument, context):
        return Completion(values=[argument.value + "ing"])

    return server


class HttpUpstream:
    """With `legacy`, it knows only the revisions before 2026-07-28. Set `status` to have it answer that."""

    def __init__(self, port, legacy=False):
        self.port, self.legacy, self.url = port, legacy, f"http://127.0.0.1:{port}/mcp"
        self.notes, self.status, self.received_headers = [], None, []

    def start(self):
        self.server = create_notebook_server(self.notes)
        mcp_app = self.server.streamable_http_app()

        async def handle_request(scope, receive, send):
            headers = dict(scope.get("headers", ()))
            self.received_headers.append(headers)
            is_unsupported_version = self.legacy and headers.get(b"mcp-protocol-version", b"") >= b"2026"
            status = scope["type"] == "http" and (self.status or (is_unsupported_version and 400))

            async def send_with_cookie(message):
                if message["type"] == "http.response.start" and b"cookie" not in headers:
                    cookie = b"visitor=%d" % id(message) + headers.get(b"x-user", b"").replace(b"@", b"")
                    message["headers"] = [*message["headers"], (b"set-cookie", cookie)]
                await send(message)

            await (Response(status_code=status) if status else mcp_app)(scope, receive, send_with_cookie)

        config = uvicorn.Config(
            handle_request, log_config=None, log_level="critical", timeout_graceful_shutdown=0
        )
        self._uvicorn = uvicorn.Server(config)
        listener = socket.create_server(("127.0.0.1", self.port))
        self._thread = threading.Thread(target=self._uvicorn.run, args=([listener],), daemon=True)
        self._thread.start()
        return self

    def stop(self):
        self._uvicorn.should_exit = True
        self._thread.join()


if __name__ == "__main__":
    create_notebook_server([]).run()
