"""One run of bench/openapi_documents.py for fastmcp: load the document `sys.argv[1]`, and print JSON.

Standard input is a JSON array of the routes to serve, each as "METHOD PATH".
"""

import asyncio
import json
import sys
import time
from pathlib import Path

import httpx2
import yaml
from fastmcp import FastMCP
from fastmcp.server.providers.openapi import MCPType


async def measure_loading(document_path, routes):
    def classify_route(route, _default_type):
        return MCPType.TOOL if f"{route.method} {route.path}" in routes else MCPType.EXCLUDE

    client, started_at = httpx2.AsyncClient(base_url="http://127.0.0.1:9"), time.process_time()
    text = document_path.read_text("utf-8")
    document = json.loads(text) if document_path.suffix == ".json" else yaml.load(text, yaml.CSafeLoader)
    parse_seconds = time.process_time() - started_at
    server = FastMCP.from_openapi(document, client=client, route_map_fn=classify_route)
    tools = [
        tool.to_mcp_tool().model_dump(mode="json", by_alias=True, exclude_none=True)
        for tool in await server.list_tools()
    ]
    listing = json.dumps(tools, separators=(",", ":"), ensure_ascii=False).encode()
    seconds = time.process_time() - started_at
    return {"seconds": seconds, "parse_seconds": parse_seconds, "bytes": len(listing), "tools": len(tools)}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure_loading(Path(sys.argv[1]), set(json.load(sys.stdin))))))
