"""A chat service in front of a turnward gateway. See README.md beside it."""

import asyncio
import json
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse

import turnward

GATEWAY = os.environ.get("GATEWAY_URL", "http://127.0.0.1:8765")
MASTER = os.environ["TURNWARD_TOKEN"]
SESSION = "chat"

reminders: dict[str, list[str]] = {}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.client = None
    app.state.connecting = asyncio.Lock()
    async with AsyncExitStack() as app.state.open:
        yield


app = FastAPI(lifespan=lifespan)


async def gateway() -> turnward.AsyncioClient:
    """One client for everyone. It connects on first use, so the service may start before the gateway."""
    async with app.state.connecting:
        if not app.state.client:
            connecting = turnward.connect_asyncio(GATEWAY, token=MASTER)
            app.state.client = await app.state.open.enter_async_context(connecting)
    return app.state.client


def visitor(request: Request, response: Response) -> str:
    """Stands in for your own login."""
    name = request.cookies.get("visitor") or secrets.token_hex(16)
    response.set_cookie("visitor", name, max_age=30 * 86_400, httponly=True, samesite="strict")
    return name


Gateway = Annotated[turnward.AsyncioClient, Depends(gateway)]
Visitor = Annotated[str, Depends(visitor)]


@app.exception_handler(turnward.TurnwardError)
def refuse(request: Request, error: turnward.TurnwardError) -> Response:
    """The cause is for the log. A visitor gets only its code."""
    logging.warning("%s: %s", error.code, error)
    return JSONResponse({"code": error.code}, error.failure.consequences.status)


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.get("/conversation")
async def conversation(client: Gateway, name: Visitor) -> dict:
    return {"gateway": GATEWAY, "messages": await client.messages(SESSION, tenant=name)}


@app.post("/token")
async def token(client: Gateway, name: Visitor) -> str:
    """The master token stays here. The browser gets one that can only talk to the assistant."""
    return await client.mint(name, session=SESSION, preset="assistant", ttl_s=600)


@app.post("/reminders")
async def remind(
    client: Gateway, name: Visitor, turn: Annotated[str, Body()], id: Annotated[str, Body()]
) -> str:
    """The arguments come from the gateway, which gives out a call once, and only after its approval."""
    call = await client.claim(turn, SESSION, id, tenant=name)
    if call.name != "remind":  # Another tool may need no approval.
        raise HTTPException(404)
    reminders.setdefault(name, []).append(json.loads(call.arguments)["text"])
    return "Saved."
