"""What the gateway is compared with, and the gateway with crashes. Each prints its URL when ready."""

import json
import os
import random
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

KEY = "sk-only-for-this-benchmark-on-loopback"


def bare():
    """httpx, msgspec and trio-websocket, with nothing between them."""
    import httpx
    import msgspec
    import trio
    from trio_websocket import ConnectionClosed, serve_websocket

    ssl = httpx.create_ssl_context()
    url = os.environ["TURNWARD_BASE_URL"] + "/chat/completions"

    async def relay(ws, command, scope):
        body = {"model": "m", "stream": True, "messages": command["messages"]}
        with suppress(ConnectionClosed):
            with scope:
                async with (
                    httpx.AsyncClient(verify=ssl, timeout=None, trust_env=False) as client,
                    client.stream("POST", url, json=body) as response,
                ):
                    async for line in response.aiter_lines():
                        if line.startswith("data: {"):
                            text = msgspec.json.decode(line[6:])["choices"][0]["delta"].get("content", "")
                            if text.startswith("LOOP"):
                                scope.cancel()
                            elif text:
                                delta = {"type": "delta", "turn": command["turn"], "text": text}
                                await ws.send_message(msgspec.json.encode(delta).decode())
            await ws.send_message('{"type":"ended"}')

    async def connection(request):
        ws = await request.accept()
        scopes = {}
        async with trio.open_nursery() as nursery:
            with suppress(ConnectionClosed):
                while command := msgspec.json.decode(await ws.get_message()):
                    if command["type"] == "cancel":
                        scopes.pop(command["turn"]).cancel()
                    else:
                        nursery.start_soon(
                            relay, ws, command, scopes.setdefault(command["turn"], trio.CancelScope())
                        )
            nursery.cancel_scope.cancel()

    async def main():
        async with trio.open_nursery() as nursery:
            server = await nursery.start(serve_websocket, connection, "127.0.0.1", 0, None)
            print(f"http://127.0.0.1:{server.port}", flush=True)

    trio.run(main)


def relay():
    """The same over HTTP: uvicorn and httpx. It parses the request, and passes on the reply's bytes."""
    import httpx
    import msgspec
    import uvicorn

    client = httpx.AsyncClient(timeout=None, trust_env=False, limits=httpx.Limits(max_connections=None))

    async def app(scope, receive, send):
        body = bytearray()
        more = True
        while more:
            message = await receive()
            body += message["body"]
            more = message.get("more_body")
        url = os.environ["TURNWARD_BASE_URL"] + scope["path"].removeprefix("/v1")
        async with client.stream(
            "POST", url, content=msgspec.json.encode(msgspec.json.decode(body))
        ) as response:
            await send({"type": "http.response.start", "status": response.status_code})
            async for data in response.aiter_bytes():
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", 0), backlog=2_048)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off")).run([listener])


def litellm():
    """Its proxy, in the Python that LITELLM_PYTHON names, with nothing fetched or reported."""
    params = {"model": "openai/m", "api_base": os.environ["TURNWARD_BASE_URL"], "api_key": "none"}
    config = Path(os.environ["TURNWARD_HOME"], "litellm.yaml")
    settings = {
        "model_list": [{"model_name": "m", "litellm_params": params}],
        "litellm_settings": {"telemetry": False},
    }
    config.write_text(json.dumps(settings))
    offline = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
        "AUTOROUTER_PRESETS",
    )
    env = {**os.environ, "CONFIG_FILE_PATH": str(config), "DO_NOT_TRACK": "1", "LITELLM_MASTER_KEY": KEY}
    env |= {f"LITELLM_LOCAL_{name}": "True" for name in offline}
    listener = socket.create_server(("127.0.0.1", 0), backlog=2_048)
    listener.set_inheritable(True)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    os.dup2(2, 1)
    python = os.environ["LITELLM_PYTHON"]
    options = ["--fd", str(listener.fileno()), "--log-level", "error"]
    os.execve(python, [python, "-m", "uvicorn", "litellm.proxy.proxy_server:app", *options], env)


def turnward():
    from turnward.runtime.doors.cli.main import main

    sys.argv[1:2] = ["serve", "--port", "0"]
    main()


def forgetful():
    """It keeps no summaries of turns, in memory or in the journal."""
    from turnward.runtime.core.activity import Activity

    Activity.note = lambda self, notice, summary: None
    turnward()


def crashing():
    """Each actor crashes now and then, but not so often that the supervisor gives up."""
    from turnward.actors.generator import Generator
    from turnward.actors.grader.actor import Grader
    from turnward.actors.guard.actor import StreamGuard
    from turnward.actors.selector.actor import Selector

    def flaky(handle):
        calm_until = time.monotonic() + 5  # The warm-up turn must complete.

        async def maybe(self, message, turn):
            nonlocal calm_until
            if time.monotonic() > calm_until and random.random() < 0.05:
                calm_until = time.monotonic() + 1.5
                raise RuntimeError("injected")
            return await handle(self, message, turn)

        return maybe

    for actor in (Generator, Grader, StreamGuard, Selector):
        actor.handle = flaky(actor.handle)
    turnward()


if __name__ == "__main__":
    {server.__name__: server for server in (bare, relay, litellm, turnward, forgetful, crashing)}[
        sys.argv[1]
    ]()
