"""The request and keep-alive timeouts of the HTTP protocol, on an in-process server with short values."""

import asyncio
import socket
from contextlib import closing

import pytest
import uvicorn

from gatelatch_shared.serving import http_protocol

pytestmark = pytest.mark.anyio

KEEP_ALIVE_SECONDS, REQUEST_TIMEOUT_SECONDS = 1, 3
GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
INCOMPLETE_POST = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\n"


async def respond_without_reading(scope, receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.fixture
async def port(monkeypatch):
    monkeypatch.setattr(http_protocol, "_REQUEST_TIMEOUT_SECONDS", REQUEST_TIMEOUT_SECONDS)
    config = uvicorn.Config(
        respond_without_reading,
        http=http_protocol.LimitedHttpProtocol,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        lifespan="off",
        ws="none",
        log_config=None,
    )
    server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
    task = asyncio.create_task(server.serve([listener]))
    yield listener.getsockname()[1]
    server.should_exit = True
    await task


async def exchange_messages(port, first_data, second_data):
    """Send `second_data` between the two timeouts, and return all statuses up to the close."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(first_data)
        if second_data:
            await asyncio.sleep((KEEP_ALIVE_SECONDS + REQUEST_TIMEOUT_SECONDS) / 2)
            writer.write(second_data)
        async with asyncio.timeout(10):
            return [int(response[:3]) for response in (await reader.read()).split(b"HTTP/1.1 ")[1:]]


async def test_request_timeout_and_keep_alive_timeout_apply_to_separate_states(port):
    cases = {
        "silent connection": (b"", b"", []),
        "incomplete headers": (GET[:-2], b"", [400]),
        "idle connection": (GET, b"", [204]),
        "blank line after a request": (GET + b"\r\n", b"", [204]),
        "slow pipelined request": (GET + GET[:-2], b"\r\n", [204, 204]),
        "early response, then the body and a request": (INCOMPLETE_POST, b"x" + GET, [204, 204]),
        "early response, then the body": (INCOMPLETE_POST, b"x", [204]),
        "early response, and no body": (INCOMPLETE_POST, b"", [204]),
    }
    statuses = await asyncio.gather(*(exchange_messages(port, *case[:2]) for case in cases.values()))
    assert dict(zip(cases, statuses, strict=True)) == {name: case[2] for name, case in cases.items()}
