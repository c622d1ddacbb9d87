"""A chat service in front of a turnward gateway. See README.md beside it."""

import os
import secrets
from pathlib import Path
from typing import Annotated

import httpx
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse

GATEWAY = os.environ.get("GATEWAY_URL", "http://127.0.0.1:8765")
MASTER = {"authorization": f"Bearer {os.environ['TURNWARD_TOKEN']}"}
SESSION = "chat"

app = FastAPI()
reminders: dict[str, list[str]] = {}


def visitor(request: Request, response: Response) -> str:
    """Stands in for your own login."""
    name = request.cookies.get("visitor") or secrets.token_hex(16)
    response.set_cookie("visitor", name, httponly=True, samesite="strict")
    return name


Visitor = Annotated[str, Depends(visitor)]


async def ask_gateway(method: str, path: str, **options) -> dict:
    async with httpx.AsyncClient(base_url=GATEWAY, headers=MASTER, trust_env=False) as gateway:
        return (await gateway.request(method, path, **options)).raise_for_status().json()


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.get("/conversation")
async def conversation(name: Visitor) -> dict:
    history = await ask_gateway("GET", f"/api/sessions/{SESSION}/messages", params={"tenant": name})
    return {"gateway": GATEWAY, "session": SESSION, **history}


@app.post("/token")
async def token(name: Visitor) -> dict:
    """The master token stays here. The browser gets one for its own session alone."""
    wanted = {"tenant": name, "session": SESSION, "ttl_s": 600, "quota": {"turns": 2, "tokens": 200_000}}
    return await ask_gateway("POST", "/api/tokens", json=wanted)


@app.post("/reminders")
def remind(name: Visitor, reminder: dict[str, str]) -> str:
    reminders.setdefault(name, []).append(reminder["text"])
    return "Saved."
