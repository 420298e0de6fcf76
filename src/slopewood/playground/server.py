"""The lecture's web server: marimo renders the page, and a route of ours fits the trees.

marimo's connection to a page does not survive a restart of the server. The fits therefore travel
as plain HTTP requests, which the page can simply repeat.
"""

import asyncio
import os
import re
import signal
import webbrowser
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from threading import Thread
from typing import NoReturn

import marimo
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from slopewood.playground import notebook
from slopewood.playground.lesson import LineLesson, PlaneLesson
from slopewood.playground.page import LinePage, PlanePage

_ROUTE = "/api/lesson"
# Any port is allowed, because an SSH tunnel may use another.
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_SHUTDOWN_SECONDS = 1
# The page goes on working when marimo's connection closes, so marimo's alarm is hidden.
_HEAD = f"""<meta name="slopewood-route" content="{_ROUTE}">
<style>
.noise, .disconnected-gradient, [data-testid=disconnected-indicator],
div:has(> .font-mono.text-center) {{ display: none }}
</style>"""


def serve(host: str, port: int, open_browser: bool) -> NoReturn:
    """Serve the lecture until it is interrupted or terminated, and then end the process."""
    pages = {
        "plane": PlanePage(PlaneLesson.of(notebook)),
        "line": LinePage(LineLesson.of(notebook)),
    }
    # Two first fits at once would import and compile the engine side by side.
    one_at_a_time = asyncio.Lock()

    async def answer(request: Request) -> Response:
        content = await request.json()
        async with one_at_a_time:
            # On one machine, compressing a reply takes longer than sending it as it is.
            reply = await run_in_threadpool(pages[content["view"]].answer, content, compression=0)
        return Response(reply, media_type="application/octet-stream")

    @asynccontextmanager
    async def announce(_app: Starlette) -> AsyncIterator[None]:
        address = f"http://localhost:{port}"
        print(f"The playground is at {address}. Press Ctrl+C to stop it.", flush=True)
        if open_browser:
            Thread(target=webbrowser.open, args=[address], daemon=True).start()
        yield

    os.environ["MARIMO_DISPLAY_THEME"] = "system"
    lecture = marimo.create_asgi_app(html_head=_HEAD).with_app(path="", root=notebook.__file__)
    routes = [Route(_ROUTE, answer, methods=["POST"]), Mount("", lecture.build())]
    app = _refusing_other_sites(Starlette(routes=routes, lifespan=announce))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        uvicorn.run(
            app,
            host=host,
            port=port,
            log_level="error",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
    # An ordinary exit would wait for ever for marimo's threads, and it has no call to stop them.
    os._exit(0)


def _refusing_other_sites(app: ASGIApp) -> ASGIApp:
    """A token would have to be part of every link, so requests are checked by their origin."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_allowed(scope):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            message = "The playground answers only its own page, at localhost or 127.0.0.1."
            await PlainTextResponse(message, 403)(scope, receive, send)

    return guarded


def _is_allowed(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    # Another site can point its own host name at this machine, and would then count as our origin.
    if not _LOCAL_HOST.fullmatch(host):
        return False
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return False
    # Images, frames and some fetches carry no Origin. Of these, only a followed link is welcome.
    is_link = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
    return is_link or headers.get("sec-fetch-site", "none") in ("same-origin", "none")
