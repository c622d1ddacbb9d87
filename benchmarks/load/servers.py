"""What the gateway is compared with, and the gateway with crashes. Each prints its URL when ready."""

import json
import os
import random
import socket
import sys
import time
from contextlib import suppress


def bare():
    """httpx, msgspec and trio-websocket, with nothing between them."""
    import httpx
    import msgspec
    import trio
    from trio_websocket import ConnectionClosed, serve_websocket

    ssl, url = httpx.create_ssl_context(), os.environ["TURNWARD_BASE_URL"] + "/chat/completions"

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
        ws, scopes = await request.accept(), {}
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


def fastapi():
    import openai
    import uvicorn
    from fastapi import FastAPI, WebSocket, WebSocketDisconnect

    app, client = FastAPI(), openai.AsyncOpenAI(base_url=os.environ["TURNWARD_BASE_URL"], api_key="none")

    @app.websocket("/v1/turns")
    async def turns(ws: WebSocket):
        await ws.accept()
        with suppress(WebSocketDisconnect):
            while command := json.loads(await ws.receive_text()):
                reply = await client.chat.completions.create(
                    model="m", stream=True, messages=command["messages"]
                )
                async for chunk in reply:
                    if text := chunk.choices[0].delta.content:
                        await ws.send_json({"type": "delta", "turn": command["turn"], "text": text})
                await ws.send_json({"type": "ended"})

    listener = socket.create_server(("127.0.0.1", 0), backlog=2_048)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def turnward():
    from turnward.runtime.doors.cli.main import main

    sys.argv[1:] = ["serve", "--port", "0"]
    main()


def crashing():
    """Each actor crashes now and then, but not so often that the supervisor gives up."""
    from turnward.actors.generator.actor import Generator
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
    {"bare": bare, "fastapi": fastapi, "turnward": turnward, "crashing": crashing}[sys.argv[1]]()
