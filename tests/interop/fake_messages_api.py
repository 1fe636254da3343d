"""A fake of Anthropic's Messages API, so that Claude Code calls tools with no account and no network."""

import json
import threading
from contextlib import contextmanager

from werkzeug import Request, Response
from werkzeug.serving import make_server


def _generate_events(content_block, delta, stop_reason):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [],
        "usage": usage,
    }
    for event_type, fields in [
        ("message_start", {"message": message}),
        ("content_block_start", {"index": 0, "content_block": content_block}),
        ("content_block_delta", {"index": 0, "delta": delta}),
        ("content_block_stop", {"index": 0}),
        ("message_delta", {"delta": {"stop_reason": stop_reason}, "usage": usage}),
        ("message_stop", {}),
    ]:
        yield f"event: {event_type}\ndata: {json.dumps({'type': event_type, **fields})}\n\n"


@contextmanager
def serve_messages_api(tool_name, arguments):
    """Yield the URL of an API whose model calls `tool_name`, then returns the tool's result as text."""

    @Request.application
    def handle_request(request):
        if request.path != "/v1/messages":
            return Response(status=404)
        blocks = [block for message in request.json["messages"] for block in message["content"]]
        tool_results = [
            block for block in blocks if isinstance(block, dict) and block["type"] == "tool_result"
        ]
        if tool_results:
            delta = {"type": "text_delta", "text": json.dumps(tool_results[-1])}
            events = _generate_events({"type": "text", "text": ""}, delta, "end_turn")
        else:
            tool_use = {"type": "tool_use", "id": "toolu_1", "name": tool_name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
            events = _generate_events(tool_use, delta, "tool_use")
        return Response(events, mimetype="text/event-stream")

    with make_server("127.0.0.1", 0, handle_request, threaded=True) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.port}"
        finally:
            server.shutdown()
