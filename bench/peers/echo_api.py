"""The API that echo_api.json describes."""

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route


async def echo_text(request):
    return JSONResponse({"text": request.query_params["text"]})


def create_app():
    return Starlette(routes=[Route("/echo", echo_text)])
